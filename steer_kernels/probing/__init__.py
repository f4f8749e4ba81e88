"""From pairs to a vector or its scores: `train`, `optimize` and `evaluate`."""

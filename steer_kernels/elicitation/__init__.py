"""Pairs that the model generates itself: `elicit` and guided decoding."""

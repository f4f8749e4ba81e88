"""The causal inner product."""

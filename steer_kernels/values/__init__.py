"""Immutable value types: pairs, activations and steering vectors."""

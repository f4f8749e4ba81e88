"""Saving and loading vectors and activations, the atomic writer, and the overwrite policy."""

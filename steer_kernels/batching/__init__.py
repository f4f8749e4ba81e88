"""Batches of token sequences, and the forward passes that run them."""

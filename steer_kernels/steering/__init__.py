"""Edits of hidden states, and the hooks that apply them."""

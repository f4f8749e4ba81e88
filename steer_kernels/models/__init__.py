"""Hugging Face causal language models: loading, structure, hooks and identity."""

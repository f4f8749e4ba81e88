"""Metrics of steered models: scores of generated answers, token-level metrics and `assess`."""

"""Vectors that are trained on a frozen model, and judged on what it then writes."""

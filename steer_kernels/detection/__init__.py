"""Detecting a trait: scores for texts and their tokens, and the tokens that a vector promotes."""

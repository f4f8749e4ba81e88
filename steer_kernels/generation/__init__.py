"""Answers to prompts, plain or steered."""

"""Activation capture: the block outputs of a model for pairs, labelled texts or prompts."""

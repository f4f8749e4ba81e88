"""Choosing a layer and a strength by what steering does."""

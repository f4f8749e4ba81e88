"""The effect of steering at each layer and strength, from forward passes alone."""

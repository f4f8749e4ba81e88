"""The recipes, the solver that is common to all backends, scoring and selection."""

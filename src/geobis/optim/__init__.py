"""The optimizers: which direction to follow, and the step that follows it."""

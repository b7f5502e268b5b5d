"""Supervised tasks: their data, models, optimizers and training loop."""

"""From a user's tensor and options to matrices on a manifold."""

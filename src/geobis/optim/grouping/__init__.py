"""`param_groups`: from a model and some patterns to groups whose weights are on their manifolds."""

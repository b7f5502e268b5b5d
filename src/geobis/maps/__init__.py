"""Distances, geodesics and means: the differentiable geometry that a loss may use."""

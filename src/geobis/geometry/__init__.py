"""Geometries: what the tangent blocks are, their norms, and how to move along some of them."""

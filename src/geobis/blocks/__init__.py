"""Blocks: the pieces of a tangent vector that a design draws among, and how to move along them."""

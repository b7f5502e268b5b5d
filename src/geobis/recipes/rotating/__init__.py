"""Rotations that make a transformer easier to quantise."""

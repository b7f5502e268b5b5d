"""Sampling designs: which blocks are drawn, and the true probability of drawing each."""

from geobis.designs.partitions import slides_cell_size

__all__ = ["slides_cell_size"]

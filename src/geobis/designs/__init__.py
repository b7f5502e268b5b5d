"""Sampling designs: which blocks are drawn, and with what probability each really was."""

from geobis.designs.partitions import slides_cell_size

__all__ = ["slides_cell_size"]

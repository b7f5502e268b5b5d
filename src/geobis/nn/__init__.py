"""Layers whose orthogonality no single weight can express, and a fast pass for an RNN."""

from geobis.nn.activations import MaxMin
from geobis.nn.convolutions import OrthogonalConv1d, OrthogonalConv2d, OrthogonalConvTranspose2d
from geobis.nn.recurrence import recur

__all__ = ["MaxMin", "OrthogonalConv1d", "OrthogonalConv2d", "OrthogonalConvTranspose2d", "recur"]

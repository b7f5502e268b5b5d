"""Layers whose orthogonality no single weight can express."""

from geobis.nn.activations import MaxMin
from geobis.nn.convolutions import OrthogonalConv1d, OrthogonalConv2d, OrthogonalConvTranspose2d

__all__ = ["MaxMin", "OrthogonalConv1d", "OrthogonalConv2d", "OrthogonalConvTranspose2d"]

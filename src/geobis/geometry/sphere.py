"""Rows of unit length."""

import torch
from torch import Tensor

from geobis.geometry.factors import Product, dot, row_norms
from geobis.kernels.rotations import ANGLES


class Sphere(Product):
    """The unit sphere, with gradient g − (g·x)x. Its QR and polar retractions both normalise."""

    takes_zero_row = True

    def project(self, matrices: Tensor) -> Tensor:
        norms = row_norms(matrices)
        # Every point of the sphere is equally near to zero.
        pole = torch.arange(matrices.shape[-1], device=matrices.device) == 0
        return torch.where(norms > 0, matrices / norms, pole.to(matrices.dtype))

    def error(self, matrices: Tensor) -> Tensor:
        return (dot(matrices, matrices) - 1).abs().max()

    def in_frame(self, point: Tensor, gradient: Tensor) -> Tensor:
        return torch.addcmul(gradient, point, dot(point, gradient), value=-1)

    def tangent(self, point: Tensor, coordinates: Tensor) -> Tensor:
        return self.in_frame(point, coordinates)

    def travel(self, point: Tensor, heading: Tensor, distance: Tensor, retraction: str) -> Tensor:
        angle = ANGLES[retraction](distance)
        return point * angle.cos() + heading * angle.sin()

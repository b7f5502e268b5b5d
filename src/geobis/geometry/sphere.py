"""Rows of unit length."""

import torch
from torch import Tensor

from geobis.geometry.factors import Product, dot, row_norms
from geobis.kernels.operands import widen
from geobis.kernels.rotations import ANGLES


class Sphere(Product):
    """The unit sphere, with gradient g − (g·x)x. Its QR and polar retractions both normalise."""

    def project(self, matrices: Tensor) -> Tensor:
        norms = row_norms(matrices)
        # Every point of the sphere is equally near to zero.
        pole = torch.arange(matrices.shape[-1], device=matrices.device) == 0
        return torch.where(norms > 0, matrices / norms, pole.to(matrices.dtype))

    def error(self, matrices: Tensor) -> Tensor:
        return (dot(matrices, matrices) - 1).abs().max()

    def coordinates(self, point: Tensor, gradient: Tensor) -> Tensor:
        return self.tangent(point, gradient)

    def tangent(self, point: Tensor, momentum: Tensor) -> Tensor:
        return torch.addcmul(momentum, point, dot(point, momentum), value=-1)

    def travel(self, point: Tensor, heading: Tensor, distance: Tensor, retraction: str) -> Tensor:
        angle = ANGLES[retraction](distance)
        return self.project(widen(point * angle.cos() + heading * angle.sin()))

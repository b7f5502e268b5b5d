"""Rows of unit length."""

from functools import partial

import torch
from torch import Tensor

from geobis.geometry.base import followed_tangent
from geobis.geometry.factors import Product, dot, row_norms
from geobis.kernels.operands import Blend, widen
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

    def in_frame(self, point: Tensor, gradient: Tensor, out: Tensor | None = None) -> Tensor:
        return torch.addcmul(gradient, point, dot(point, gradient), value=-1, out=out)

    def tangent(self, point: Tensor, blend: Blend) -> Tensor:
        return followed_tangent(blend, partial(self.in_frame, point))

    def travel(self, point: Tensor, heading: Tensor, distance: Tensor, retraction: str) -> Tensor:
        angle = ANGLES[retraction](distance)
        return self.project(widen(point * angle.cos() + heading * angle.sin()))

"""Rows of unit length. A complex row is stepped as a real one of twice the length."""

import math
from dataclasses import replace

import torch
from torch import Tensor

from geobis.geometry.base import Blocks, Count, Direction, Split
from geobis.geometry.factors import Factors, Product, dot, row_norms
from geobis.geometry.stiefel import matrix_sizes
from geobis.kernels import backend
from geobis.kernels.matrices import Matrices
from geobis.kernels.operands import Blend, RowStep
from geobis.kernels.rotations import ANGLES


def _real(stack: Matrices) -> Matrices:
    if not stack.like.is_complex():
        return stack
    return Matrices.of(torch.view_as_real(stack.joined()).flatten(2))


class Sphere(Product):
    """The unit sphere, with gradient g − (g·x)x. Its QR and polar retractions both normalise."""

    dtypes = (*Product.dtypes, torch.complex64, torch.complex128)
    takes_zero_row = takes_signs = True
    scale_options = ("radius", "gain")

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

    def gradient_sizes(self, points: Matrices, gradient: Matrices, step: Count) -> Tensor:
        return super().gradient_sizes(_real(points), _real(gradient), step)

    def tangent_sizes(self, points: Matrices, vectors: Matrices, step: Count) -> Tensor:
        return _real(vectors).row_sizes

    def blocks(self, points: Matrices, direction: Direction, split: Split) -> Blocks:
        if points.like.is_complex():
            blend = direction.blend
            momentum = blend.momentum and _real(blend.momentum)
            blend = replace(blend, gradient=_real(blend.gradient), momentum=momentum)
            points, direction = _real(points), direction._replace(blend=blend)
        return (SignedRows if direction.signed else Factors)(self, points, direction, split)


class SignedRows(Factors):
    """Follows the sign of a table, or of the matrix that each of its rows holds, cell by cell."""

    def __init__(
        self, geometry: Product, points: Matrices, direction: Direction, split: Split
    ) -> None:
        super().__init__(geometry, points, direction, split)
        if split.folded:
            self.matrices, self.rows = points.count * points.rows, split.folded

    def move_all(self, step_size: float) -> None:
        order = torch.arange(self.rows, device=self.like.device).expand(self.matrices, -1)
        self.move_cells(order, 1, 1.0, step_size)

    def move_cells(
        self, order: Tensor, cells: int, weight: float | Tensor, step_size: float
    ) -> None:
        kernels, points = backend(self.like), self.points
        followed = self.settle().view(self.matrices, self.rows, -1)
        signs = Matrices([kernels.sign_cells(followed, order, cells)], points.shape)
        # A sign is not quite tangent, so its tangent part is brought back to the matrix's norm.
        sizes = kernels.frame_sizes(self.geometry, points, signs)
        sizes = sizes if self.split.folded else matrix_sizes(sizes).expand_as(sizes)
        lengths = (sizes * math.sqrt(points.columns)).clamp_(min=1e-30)
        step = self.geometry, points, Blend(signs), lengths, step_size
        kernels.move_rows(RowStep(*step, self.split.retraction))

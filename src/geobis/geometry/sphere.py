"""Rows of unit length. A complex row is stepped as a real one of twice the length."""

import torch
from torch import Tensor

from geobis.geometry.base import Blocks, Count, Direction, Frame, Split
from geobis.geometry.factors import Factors, Product, dot, row_norms
from geobis.kernels.matrices import Matrices
from geobis.kernels.operands import LARGEST_SMALL_CELL
from geobis.kernels.pairs import in_order
from geobis.kernels.rotations import ANGLES
from geobis.kernels.signs import matrix_sign
from geobis.updates.scales import positive


def _real(stack: Matrices) -> Matrices:
    if not stack.like.is_complex():
        return stack
    return Matrices.of(torch.view_as_real(stack.tensor).flatten(2)).at(stack.radii)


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

    def frame(self, point: Tensor) -> Frame:
        return _RowsFrame(point)

    def operands(self, points: Matrices, gradient: Matrices) -> tuple[Matrices, Matrices]:
        return _real(points), _real(gradient)

    def tangent_sizes(self, points: Matrices, vectors: Matrices, step: Count) -> Tensor:
        return super().tangent_sizes(points, _real(vectors), step)

    def stirred(self, points: Matrices, gradient: Matrices, step: Count, rounding: float) -> None:
        return None

    def blocks(self, points: Matrices, direction: Direction, split: Split) -> Blocks:
        if (momentum := direction.blend.momentum) is not None and momentum.like.is_complex():
            direction = direction._replace(blend=direction.blend._replace(momentum=_real(momentum)))
        if direction.signed:
            return SignedRows(points, direction, split)
        return Factors(self, points, direction, split)


class _RowsFrame(Frame):
    """It moves in a straight line and normalises, which takes the fewest passes."""

    def __init__(self, point: Tensor) -> None:
        self.point = point

    def tangent(self, coordinates: Tensor) -> Tensor:
        products = self.point.conj() * coordinates
        along = products.real.sum(-1, keepdim=True)
        return torch.addcmul(coordinates, self.point, along, value=-1, out=products)

    coordinates = tangent  # type: ignore[assignment]

    def descend(self, tangent: Tensor, step_sizes: float | Tensor) -> Tensor:
        if isinstance(step_sizes, Tensor):
            tangent, step_sizes = tangent * step_sizes, 1.0
        moved = torch.sub(self.point, tangent, alpha=step_sizes)
        lengths = torch.linalg.vector_norm(moved, dim=-1, keepdim=True)
        # A padding row stays zero, and an overflow gives NaN.
        return moved.mul_(lengths / positive(lengths * lengths))


class SignedRows(Blocks):
    """Follows the sign of a table, cell by cell.

    Each gradient is projected, and the momentum is not. Its weak directions are what a sign lifts,
    and a projection would fill them with the weight itself. A row whose gradient has no tangent
    part rests, since a sign would make a full step of what little momentum it has left.
    """

    def __init__(self, points: Matrices, direction: Direction, split: Split) -> None:
        blend, products = direction.blend, points.kernels.row_products
        squares = products(points, points)
        self._squares, self._empty = squares.masked_fill(squares == 0, 1), squares == 0
        whole = products(blend.gradient, blend.gradient)
        along = products(blend.gradient, points) / self._squares
        self._stirred = along * along * self._squares < whole * (1 - split.rounding**2)
        super().__init__(points, blend.settled(points.kernels.mix(blend, points, along)), split)

    def norms(self) -> Tensor:
        raise TypeError("A sign has no blocks to score.")

    def move(self, indices: Tensor, step_sizes: Tensor) -> None:
        raise TypeError("A sign has no blocks to draw.")

    def move_all(self, step_size: float) -> None:
        self.move_cells(in_order(self.matrices, self.rows, self.like.device), 1, 1.0, step_size)

    def move_cells(
        self, order: Tensor, cells: int, weight: float | Tensor, step_size: float
    ) -> None:
        signs, products = self._signs(order, cells), self.kernels.row_products
        keep, gain = self._weights(products(signs, self.points), products(signs, signs), step_size)
        self.kernels.combine(self.points, keep, signs, gain, self.blend.healthy)

    def _signs(self, order: Tensor, cells: int) -> Matrices:
        followed = self.blend.gradient
        followed.scale(self._stirred.to(self._squares.dtype), None)
        stack = followed.tensor.view(self.matrices, self.rows, -1)
        if cells == 1 and self.rows > LARGEST_SMALL_CELL:
            return Matrices([matrix_sign(stack)], followed.shape)
        self.kernels.sign_cells(stack, order, cells)
        return followed

    def _weights(self, products: Tensor, signs: Tensor, step_size: float) -> tuple[Tensor, Tensor]:
        """Those of each row and of its sign in the new row, from the sign's two products."""
        squares, radii, stirred = self._squares, self.points.radii, self._stirred
        # A sign is not quite tangent, so its tangent part is brought back to the matrix's norm.
        along = products / squares
        lengths = (signs - along * products).clamp_(min=0) * stirred
        typical = lengths.sum(1, keepdim=True) / stirred.sum(1, keepdim=True).clamp_(min=1)
        distances = step_size * (lengths / positive(typical)).sqrt_()
        angles = ANGLES[self.split.retraction](distances)
        gain = angles.sin().mul_(squares.sqrt()).div_(positive(lengths).sqrt_()).neg_()
        keep = angles.cos() - gain * along
        # This also takes out the drift of the norm.
        norms = torch.where(self._empty, angles.sin(), 1.0) * squares.sqrt()
        drift = ((1 if radii is None else radii) / norms).where(angles > 0, 1.0)
        return keep * drift, gain * drift

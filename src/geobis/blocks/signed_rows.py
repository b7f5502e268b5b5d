"""Muon's step on a table of vectors on the sphere: the matrix sign of each cell of rows."""

import torch
from torch import Tensor

from geobis.blocks.base import Blocks
from geobis.kernels.matrices import Matrices
from geobis.kernels.operands import LARGEST_SMALL_CELL
from geobis.kernels.pairs import in_order
from geobis.kernels.rotations import ANGLES
from geobis.kernels.signs import matrix_sign
from geobis.updates.scales import positive


def normal_shares(points: Matrices, vectors: Matrices) -> Tensor:
    """For each row, the multiple of the point that is the vector's normal part."""
    return points.kernels.row_products(vectors, points) / _nonzero_squares(points)


def _nonzero_squares(points: Matrices) -> Tensor:
    # A padding row of zeros must not divide by zero.
    return points.row_squares.masked_fill(points.row_squares == 0, 1)


class SignedRows(Blocks):
    """A sign has no size, so it has no blocks to score or to draw. It moves whole, or by cells."""

    def norms(self) -> Tensor:
        raise TypeError("A sign has no blocks to score.")

    def move(self, indices: Tensor, step_sizes: Tensor) -> None:
        raise TypeError("A sign has no blocks to draw.")

    def move_all(self, step_size: float) -> None:
        self.move_cells(in_order(self.matrices, self.rows, self.like.device), 1, 1.0, step_size)

    def move_cells(
        self, order: Tensor, cells: int, weight: float | Tensor, step_size: float
    ) -> None:
        moving = self.direction.moving
        assert moving is not None
        signs = self._signs(order, cells, moving)
        keep, push = self._factors(signs, moving, step_size)
        self.kernels.combine(self.points, keep, signs, push, self.direction.healthy)

    def _signs(self, order: Tensor, cells: int, moving: Tensor) -> Matrices:
        # The followed direction is a copy of its own, so it may be overwritten.
        followed = self.direction.gradient
        followed.scale(moving, None)
        if cells == 1 and self.rows > LARGEST_SMALL_CELL:
            return Matrices([matrix_sign(followed.tensor)], followed.shape)
        self.kernels.sign_cells(followed.tensor, order, cells)
        return followed

    def _factors(self, signs: Matrices, moving: Tensor, step_size: float) -> tuple[Tensor, Tensor]:
        """The factors `keep` and `push` in each new row: keep·row + push·(its row of the sign)."""
        squares = _nonzero_squares(self.points)
        along = normal_shares(self.points, signs)
        # A sign is not quite tangent. Its tangent rows are scaled to a mean square of 1.
        tangent_squares = (signs.row_squares - along * along * squares).clamp_(min=0) * moving
        moving_rows = moving.sum(1, keepdim=True).clamp_(min=1)
        typical = tangent_squares.sum(1, keepdim=True) / moving_rows
        distances = step_size * (tangent_squares / positive(typical)).sqrt_()

        angles = ANGLES[self.plan.retraction](distances)
        push = -angles.sin() * squares.sqrt() / positive(tangent_squares).sqrt_()
        keep = angles.cos() - push * along

        # A row that moves is also brought back to its radius.
        norms = torch.where(self.points.row_squares == 0, angles.sin(), 1.0) * squares.sqrt()
        radii = 1 if self.points.radii is None else self.points.radii
        corrections = (radii / norms).where(angles > 0, 1.0)
        return keep * corrections, push * corrections

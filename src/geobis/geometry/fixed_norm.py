"""Matrices of a fixed Frobenius norm. Each is stepped as one long row of a table on the sphere."""

from dataclasses import dataclass

import torch
from torch import Tensor

from geobis.geometry.base import Blocks, Direction, Geometry, Split
from geobis.geometry.factors import dot
from geobis.geometry.layout import Layout
from geobis.geometry.sphere import SignedRows, Sphere, positive
from geobis.geometry.whitening import sign_of_cells
from geobis.kernels.matrices import Matrices

# A squared norm within this share of its goal has arrived. Drift and rounding stay well inside.
ARRIVED = 1e-3


@dataclass(frozen=True)
class FixedNorm(Sphere):
    """With `grow_to`, a matrix is free until its entries' root mean square has reached that."""

    grow_to: float = 0.0

    dtypes = Geometry.dtypes
    folds, takes_zero_row = True, False

    @property
    def name(self) -> str:
        return "sphere"

    def passes(self, layout: Layout) -> list[Layout]:
        folded = layout._replace(rows=1, columns=layout.rows * layout.columns, folded=layout.rows)
        return [layout if layout.folded else folded]

    def error(self, matrices: Tensor) -> Tensor:
        squares = dot(matrices, matrices)
        return (squares - 1).abs().masked_fill((squares == 0) & bool(self.grow_to), 0).max()

    def blocks(self, points: Matrices, direction: Direction, split: Split) -> Blocks:
        if direction.signed:
            return SignedMatrices(points, direction, split, self.grow_to**2 * points.columns)
        return super().blocks(points, direction, split)


class SignedMatrices(SignedRows):
    """Follows the whitened sign of each matrix, whose short side is cut into cells."""

    def __init__(self, points: Matrices, direction: Direction, split: Split, goal: float) -> None:
        """A matrix grows until its squared norm is the `goal`."""
        self._goal, self._whitener = goal, direction.whitener
        super().__init__(points, direction, split)
        self._shape = points.local.count, split.folded, points.local.columns // split.folded
        self.matrices, self.rows = self._shape[0], min(self._shape[1:])

    @property
    def _growing(self) -> Tensor:
        return self._squares * ~self._empty < self._goal * (1 - ARRIVED)

    def _normal_share(self, products: Tensor) -> Tensor:
        return super()._normal_share(products).masked_fill_(self._growing, 0)

    def _signs(self, order: Tensor, cells: int) -> Matrices:
        followed = self.blend.gradient.local
        signs = sign_of_cells(followed.tensor.view(self._shape), self._whitener, order, cells)
        return self.points.beside(Matrices([signs], followed.shape))

    def _weights(self, products: Tensor, signs: Tensor, step_size: float) -> tuple[Tensor, Tensor]:
        keep, gain = super()._weights(products, signs, step_size)
        if not self._goal:
            return keep, gain
        # A straight step, as long as it will be on the sphere, and cut back if it passes that.
        straight = positive(signs).rsqrt_() * (self._stirred & (signs > 0))
        straight *= -step_size * self._goal**0.5
        squares = self._squares * ~self._empty + straight * (2 * products + straight * signs)
        cut, growing = (self._goal / squares.clamp_(min=self._goal)).sqrt_(), self._growing
        return cut.where(growing, keep), torch.where(growing, straight * cut, gain)

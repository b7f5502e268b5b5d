"""Blocks made of the rows, or the columns, of a tangent vector of the Stiefel manifold.

Raw rows or columns are not tangent, so each group is projected. They still sum to the whole, and
they overlap. Projected columns are the paper's Householder atoms.
"""

from abc import abstractmethod
from functools import cached_property

import torch
from torch import Tensor

from geobis.blocks.base import Blocks, grouped
from geobis.blocks.plan import Plan
from geobis.kernels.matrices import Matrices
from geobis.kernels.operands import GENERATOR_CAP, SINGLE_PRECISION_NORM, Direction
from geobis.kernels.widths import widen
from geobis.numerics.norms import frobenius_norms
from geobis.numerics.stiefel import RETRACTIONS, project_tangent


class _Projected(Blocks):
    clustered = True

    def __init__(
        self, points: Matrices, direction: Direction, plan: Plan, tangent: Tensor, horizontal: bool
    ) -> None:
        """The blocks sum to `tangent`, which a move may overwrite. See `project_tangent`."""
        super().__init__(points, direction, plan)
        self.tangent = tangent
        self.horizontal = horizontal
        self._size = frobenius_norms(tangent)

    @cached_property
    def _unit(self) -> Tensor:
        """The tangent at norm 1, where its squares neither overflow nor vanish."""
        return self.tangent / self._size.to(self.point.dtype).clamp(min=1e-37)

    @cached_property
    def _unit_norms(self) -> Tensor:
        return self._squares().clamp(min=0).sqrt()

    @abstractmethod
    def _squares(self) -> Tensor:
        """The squared norms of the unit tangent's blocks."""

    @abstractmethod
    def _inner(self, left: Tensor, right: Tensor) -> Tensor:
        """The inner products of the unit tangent's blocks, valid only within one matrix."""

    @abstractmethod
    def _over_entries(self, weights: Tensor) -> Tensor:
        """Block weights, in a shape that multiplies the tangent."""

    def norms(self) -> Tensor:
        return self._unit_norms * self._size[..., 0].to(self.point.dtype)

    def squared_norm(self) -> float:
        return float(self._size.square().sum())

    def cosines(self, left: Tensor, right: Tensor) -> Tensor:
        together = left[..., None] // self.count == right[..., None, :] // self.count
        norms = (
            self._unit_norms.flatten()[left][..., None]
            * self._unit_norms.flatten()[right][..., None, :]
        )
        return (self._inner(left, right) * together / norms.clamp(min=1e-30)).clamp(-1, 1)

    def move_all(self, step_size: float) -> None:
        self._retract(self.tangent, self._size, torch.full_like(self._size, step_size))

    def move(self, indices: Tensor, step_sizes: Tensor) -> None:
        weights = self.point.new_zeros(self.matrices, self.count)
        weights.view(-1)[indices] = step_sizes.clamp(max=1e30).to(weights.dtype)
        estimate = project_tangent(
            self.point, self._unit * self._over_entries(weights), self.horizontal
        )
        self._retract(estimate, frobenius_norms(estimate), self._size)

    def _retract(self, tangent: Tensor, norms: Tensor, factors: Tensor) -> None:
        """Move along −factors·tangent. `norms` has the norm of each matrix of `tangent`."""
        factors = factors.minimum(GENERATOR_CAP / norms.clamp(min=1e-30))
        point = self.point
        if (factors * norms).max() > SINGLE_PRECISION_NORM:
            # A long step magnifies the rounding errors of the point and of the tangent, so remove
            # those errors first.
            point = widen(point)
            point = 1.5 * point - 0.5 * point @ (point.mH @ point)
            tangent = project_tangent(point, widen(tangent), self.horizontal)
        step = tangent.mul_(-factors.to(tangent.real.dtype))
        moved = RETRACTIONS[self.plan.retraction](point, step)
        radii = self.points.radii
        self.points.tensor.copy_(moved if radii is None else moved * radii[..., None])


class Rows(_Projected):
    """Block b is the projection of U_b, the tangent with all but one group of rows zeroed.

    Projecting removes X·sym(X_bᵀU_b), so two blocks overlap by minus the product of those parts.
    """

    @cached_property
    def _groups(self) -> tuple[Tensor, Tensor]:
        """The groups of rows of the point, and of the unit tangent."""
        points = grouped(self.point, self.block_size, 1).flatten(0, 1)
        tangents = grouped(self._unit, self.block_size, 1).flatten(0, 1)
        return points, tangents

    def _removed(self, left: tuple[Tensor, ...], right: tuple[Tensor, ...]) -> Tensor:
        """Products (..., a, b) of the removed parts, from groups (X, U) of (..., a, size, p)."""
        *batch, a, size, columns = left[0].shape
        b = right[0].shape[-3]
        if a * b * size**2 > (a + b) * columns**2:
            first, second = left[0].mT @ left[1], right[0].mT @ right[1]
            second = second if self.horizontal else (second + second.mT) / 2
            return first.flatten(-2) @ second.flatten(-2).mT
        # For small groups, products of rows take less room than the p×p parts themselves.
        (x, u), (y, v) = ([part.flatten(-3, -2) for part in side] for side in (left, right))
        products = (x @ y.mT) * (u @ v.mT)
        if not self.horizontal:
            products = (products + (x @ v.mT) * (u @ y.mT)) / 2
        return products.view(*batch, a, size, b, size).sum((-3, -1))

    @cached_property
    def _raw_squares(self) -> Tensor:
        return self._groups[1].square().sum((1, 2))

    def _squares(self) -> Tensor:
        alone = tuple(part[:, None] for part in self._groups)
        return (self._raw_squares - self._removed(alone, alone).flatten()).view(-1, self.count)

    def _inner(self, left: Tensor, right: Tensor) -> Tensor:
        sides = [tuple(part[indices] for part in self._groups) for indices in (left, right)]
        same = left[..., None] == right[..., None, :]
        return same * self._raw_squares[left][..., None] - self._removed(*sides)

    def _over_entries(self, weights: Tensor) -> Tensor:
        return weights.repeat_interleave(self.block_size, 1)[:, : self.rows, None]


class Columns(_Projected):
    """With U = XA + N, single columns have the Gram matrix diag(‖N_j‖² + ½‖A_j‖²) + ½A∘A."""

    @cached_property
    def _gram(self) -> Tensor:
        overlaps = (self.point.mT @ self._unit).square() / 2
        gram = overlaps + torch.diag_embed(self._unit.square().sum(1) - overlaps.sum(1))
        size = self.block_size
        return grouped(grouped(gram, size, 2).sum(3), size, 1).sum(2)

    def _squares(self) -> Tensor:
        return self._gram.diagonal(dim1=1, dim2=2)

    def _inner(self, left: Tensor, right: Tensor) -> Tensor:
        return self._gram.flatten()[left[..., None] * self.count + right[..., None, :] % self.count]

    def _over_entries(self, weights: Tensor) -> Tensor:
        return weights.repeat_interleave(self.block_size, 1)[:, None, : self.point.shape[2]]


PROJECTED_BLOCKS: dict[str, type[Rows] | type[Columns]] = {"rows": Rows, "columns": Columns}

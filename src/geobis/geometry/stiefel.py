"""Blocks made of the rows, or the columns, of a tangent vector of the Stiefel manifold.

Raw rows or columns are not tangent, so each group is projected. They still sum to the whole, and
they overlap. Projected columns are the paper's Householder atoms.
"""

import math
from abc import abstractmethod
from collections.abc import Callable
from functools import cached_property

import torch
from torch import Tensor

from geobis.geometry.base import Blocks, Direction, Frame, Split
from geobis.geometry.retractions import RETRACTIONS
from geobis.kernels import backend
from geobis.kernels.matrices import Matrices
from geobis.kernels.operands import GENERATOR_CAP, SINGLE_PRECISION_NORM, precise, widen
from geobis.kernels.signs import matrix_sign


def matrix_sizes(row_sizes: Tensor) -> Tensor:
    """The root mean square of each matrix, of shape (count, 1), from those of its rows."""
    return backend(row_sizes).row_sizes(row_sizes)[:, None]


def frobenius_norms(matrices: Tensor) -> Tensor:
    """Norms of shape (count, 1, 1), whatever the scale of the entries."""
    sizes = matrix_sizes(backend(matrices).row_sizes(matrices))
    return sizes[..., None].to(precise(matrices)) * math.sqrt(matrices[0].numel())


def grouped(values: Tensor, size: int, dim: int) -> Tensor:
    """Split a dimension into (groups, size), padding the last group with zeros."""
    padding = [0, 0] * (values.ndim - 1 - dim) + [0, -values.shape[dim] % size]
    return torch.nn.functional.pad(values, padding).unflatten(dim, (-1, size))


def project_tangent(
    point: Tensor, vectors: Tensor, horizontal: bool, out: Tensor | None = None
) -> Tensor:
    """V − X·sym(XᴴV); or, on the Grassmann manifold, the horizontal V − X·XᴴV."""
    along = point.mH @ vectors
    removed = along if horizontal else (along + along.mH) / 2
    return torch.baddbmm(vectors, point, removed, alpha=-1, out=out)


class StiefelFrame(Frame):
    """Tangents are held as they are."""

    def __init__(self, point: Tensor, horizontal: bool) -> None:
        self.point, self.horizontal = point, horizontal

    def coordinates(self, gradient: Tensor) -> Tensor:
        return self.tangent(gradient)

    def tangent(self, coordinates: Tensor) -> Tensor:
        return project_tangent(self.point, coordinates, self.horizontal)

    def descend(self, tangent: Tensor, step_sizes: float | Tensor) -> Tensor:
        # QR leaves no drift to correct.
        return RETRACTIONS["qr"](self.point.clone(), tangent * -step_sizes)


class _Projected(Blocks):
    clustered = True

    def __init__(
        self,
        points: Matrices,
        direction: Direction,
        split: Split,
        tangent_of: Callable[[Tensor, Direction, Tensor], Tensor],
        horizontal: bool,
    ) -> None:
        """`tangent_of` takes the point, the direction and what it follows, to new memory."""
        blend = direction.blend
        super().__init__(
            points, blend.settled(points.kernels.mix(blend)), split._replace(unread=False)
        )
        for matrices in blend.carried:
            project_tangent(self.point, matrices.tensor, horizontal, out=matrices.tensor)
        # The momentum itself may be what is followed, and is then projected already.
        projected = self.blend.gradient in blend.carried and direction.scales is None
        tangent = (
            self.followed.clone() if projected else tangent_of(self.point, direction, self.followed)
        )
        if direction.signed:
            # A sign is not quite tangent, so its projection is brought back to the point's norm.
            tangent = project_tangent(self.point, matrix_sign(tangent), horizontal)
            tangent /= frobenius_norms(tangent).clamp_(min=1e-30) / math.sqrt(points.columns)
            tangent *= 1 if direction.stirred is None else direction.stirred[:, None, None]
        elif points.radii is not None:
            tangent /= points.radii[..., None]
        self.tangent, self.horizontal = tangent, horizontal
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
        """Their inner products, valid for blocks of one matrix."""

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
        """Move along −factors·tangent, whose norms without the factors are given."""
        factors = factors.minimum(GENERATOR_CAP / norms.clamp(min=1e-30))
        point = self.point
        if (factors * norms).max() > SINGLE_PRECISION_NORM:
            # A long step magnifies the rounding errors of both, so remove those first.
            point = widen(point)
            point = 1.5 * point - 0.5 * point @ (point.mH @ point)
            tangent = project_tangent(point, widen(tangent), self.horizontal)
        step = tangent.mul_(-factors.to(tangent.real.dtype))
        moved, radii = RETRACTIONS[self.split.retraction](point, step), self.points.radii
        self.points.tensor.copy_(moved if radii is None else moved * radii[..., None])


class Rows(_Projected):
    """Block b is the projection of U_b, the tangent with all but one group of rows zeroed.

    Projecting removes X·sym(X_bᵀU_b), so two blocks overlap by minus the product of those parts.
    """

    @cached_property
    def _groups(self) -> tuple[Tensor, Tensor]:
        size = self.split.block_size
        return grouped(self.point, size, 1).flatten(0, 1), grouped(self._unit, size, 1).flatten(
            0, 1
        )

    def _removed(self, left: tuple[Tensor, ...], right: tuple[Tensor, ...]) -> Tensor:
        """Products (..., a, b) of the removed parts, from groups (X, U) of (..., a, size, p)."""
        (*batch, a, size, columns), b = left[0].shape, right[0].shape[-3]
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
        return weights.repeat_interleave(self.split.block_size, 1)[:, : self.rows, None]


class Columns(_Projected):
    """With U = XA + N, single columns have the Gram matrix diag(‖N_j‖² + ½‖A_j‖²) + ½A∘A."""

    @cached_property
    def _gram(self) -> Tensor:
        overlaps = (self.point.mT @ self._unit).square() / 2
        gram = overlaps + torch.diag_embed(self._unit.square().sum(1) - overlaps.sum(1))
        size = self.split.block_size
        return grouped(grouped(gram, size, 2).sum(3), size, 1).sum(2)

    def _squares(self) -> Tensor:
        return self._gram.diagonal(dim1=1, dim2=2)

    def _inner(self, left: Tensor, right: Tensor) -> Tensor:
        return self._gram.flatten()[left[..., None] * self.count + right[..., None, :] % self.count]

    def _over_entries(self, weights: Tensor) -> Tensor:
        return weights.repeat_interleave(self.split.block_size, 1)[:, None, : self.point.shape[2]]


PROJECTED_BLOCKS: dict[str, type[Rows] | type[Columns]] = {"rows": Rows, "columns": Columns}

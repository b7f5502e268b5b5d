"""Matrices of a given rank, stored whole, with the Euclidean metric."""

from dataclasses import dataclass
from numbers import Integral
from typing import Any, NamedTuple

import torch
from torch import Tensor

from geobis.kernels.widths import decomposed, widen
from geobis.layout import Layout
from geobis.manifolds.dense import DenseManifold
from geobis.manifolds.table import LONGEST_TURN
from geobis.numerics.norms import frobenius_norms
from geobis.updates.scales import positive


def _truncated(matrices: Tensor, rank: int) -> Tensor:
    def nearest(wide: Tensor) -> Tensor:
        left, values, right = torch.linalg.svd(wide, full_matrices=False)
        return left[..., :rank] * values[:, None, :rank] @ right[:, :rank]

    return decomposed(nearest, widen(matrices)).to(matrices.dtype)


def _basis(matrices: Tensor) -> Tensor:
    return decomposed(lambda each: torch.linalg.qr(each).Q, matrices)


class Subspaces(NamedTuple):
    """Points, with orthonormal bases of the spans of their columns and of their rows."""

    point: Tensor
    left: Tensor
    right: Tensor


@dataclass(frozen=True)
class FixedRank(DenseManifold):
    """For X = UΣVᵀ the gradient is G − (I − UUᵀ)G(I − VVᵀ). A lower rank may grow to `rank`."""

    rank: Any = None

    retractions = ("polar",)
    options = ("rank",)
    embedded = True

    def sides(self, layout: Layout) -> list[Layout]:
        most = min(layout.rows, layout.columns)
        is_integer = isinstance(self.rank, Integral) and not isinstance(self.rank, bool)
        if not (is_integer and 1 <= self.rank <= most):
            raise ValueError(
                f"rank={self.rank!r} does not fit manifold='fixed-rank'. Give an int from 1 to "
                f"{most}."
            )
        return [layout]

    def project(self, matrices: Tensor) -> Tensor:
        return _truncated(matrices, self.rank)

    def error(self, matrices: Tensor) -> Tensor:
        if not matrices.isfinite().all():
            return matrices.new_tensor(torch.nan)
        values = decomposed(torch.linalg.svdvals, widen(matrices))
        surplus = torch.nn.functional.pad(values, (0, 1))[:, self.rank]
        return (surplus / positive(values[:, 0])).max()

    def quick_error(self, matrices: Tensor, turn: int) -> Tensor:
        frame = self.frame(matrices)
        outside = matrices - frame.left @ (frame.left.mT @ matrices)
        return (frobenius_norms(outside) / positive(frobenius_norms(matrices))).max()

    def dimension(self, rows: int, columns: int) -> int:
        return self.rank * (rows + columns - self.rank)

    def frame(self, point: Tensor) -> Subspaces:
        # At an exact rank, products with a few random vectors find both subspaces.
        _, rows, columns = point.shape
        generator = torch.Generator().manual_seed(0)
        noise = torch.randn(rows + columns, self.rank, generator=generator, device="cpu")
        down, across = noise.to(point).tensor_split([rows])
        unit = point / positive(frobenius_norms(point).to(point.dtype))
        # This is far below rounding. It fills the directions that a lower rank leaves open.
        faint = torch.finfo(point.dtype).eps ** 2
        right = _basis(unit.mT @ _basis(unit @ across) + faint * across)
        left = _basis(unit @ right + faint * down)
        return Subspaces(point, left, right)

    def coordinates(self, frame: Subspaces, gradient: Tensor) -> Tensor:
        return self.tangent(frame, gradient)

    def tangent(self, frame: Subspaces, coordinates: Tensor) -> Tensor:
        rows = frame.left.mT @ coordinates
        columns = coordinates @ frame.right - frame.left @ (rows @ frame.right)
        return (frame.left @ rows).baddbmm_(columns, frame.right.mT)

    def descend(self, frame: Subspaces, tangent: Tensor, step_sizes: float | Tensor) -> Tensor:
        norms = frobenius_norms(tangent)
        # This is far past any useful step, and short enough for the products below.
        longest = (frobenius_norms(frame.point) * 10).clamp_(min=LONGEST_TURN)
        factors = (longest / norms).clamp_(max=step_sizes).to(tangent.dtype).nan_to_num_()
        moved = torch.addcmul(frame.point, tangent, factors, value=-1)
        # That has at most twice the rank, so its nearest point takes only a small decomposition.
        left = _basis(torch.cat([frame.left, moved @ frame.right], 2))
        right = _basis(torch.cat([frame.right, moved.mT @ frame.left], 2))
        arrived = left @ _truncated(left.mT @ moved @ right, self.rank) @ right.mT
        # A matrix with nothing to follow keeps its bits.
        return arrived.where(norms * factors > 0, frame.point)

"""Matrices of a given rank, stored whole, with the Euclidean metric."""

from dataclasses import dataclass
from numbers import Integral
from typing import Any

import torch
from torch import Tensor

from geobis.geometry.base import Frame
from geobis.geometry.factors import LONGEST_TURN
from geobis.geometry.layout import Layout
from geobis.geometry.stiefel import frobenius_norms
from geobis.geometry.unsplit import Unsplit
from geobis.kernels.operands import decomposed, widen


def _truncated(matrices: Tensor, rank: int) -> Tensor:
    def nearest(wide: Tensor) -> Tensor:
        left, values, right = torch.linalg.svd(wide, full_matrices=False)
        return left[..., :rank] * values[:, None, :rank] @ right[:, :rank]

    return decomposed(nearest, widen(matrices)).to(matrices.dtype)


def _basis(matrices: Tensor) -> Tensor:
    return decomposed(lambda each: torch.linalg.qr(each).Q, matrices)


@dataclass(frozen=True)
class FixedRank(Unsplit):
    """For X = UΣVᵀ the gradient is G − (I − UUᵀ)G(I − VVᵀ). A lower rank may grow to `rank`."""

    rank: Any = None

    retractions = ("polar",)

    def passes(self, layout: Layout) -> list[Layout]:
        most, rank = min(layout.rows, layout.columns), self.rank
        if not isinstance(rank, Integral) or isinstance(rank, bool) or not 1 <= int(rank) <= most:
            raise ValueError(
                f"rank={rank!r} does not fit manifold='fixed-rank'. Give an int from 1 to {most}."
            )
        return [layout]

    def dimension(self, rows: int, columns: int) -> int:
        return self.rank * (rows + columns - self.rank)

    def project(self, matrices: Tensor) -> Tensor:
        return _truncated(matrices, self.rank)

    def error(self, matrices: Tensor) -> Tensor:
        if not matrices.isfinite().all():
            return matrices.new_tensor(torch.nan)
        values = decomposed(torch.linalg.svdvals, widen(matrices))
        surplus = torch.nn.functional.pad(values, (0, 1))[:, self.rank]
        return (surplus / values[:, 0].clamp(min=torch.finfo(values.dtype).tiny)).max()

    def frame(self, point: Tensor) -> Frame:
        return _SubspaceFrame(point, self.rank)


class _SubspaceFrame(Frame):
    """Tangents are held as they are. At an exact rank, thin products find both subspaces."""

    def __init__(self, point: Tensor, rank: int) -> None:
        generator, rows, limits = torch.Generator(), point.shape[1], torch.finfo(point.dtype)
        noise = torch.randn(
            sum(point.shape[1:]), rank, generator=generator.manual_seed(0), device="cpu"
        )
        down, across = noise.to(point).tensor_split([rows])
        # Far below rounding, but it makes the directions that a lower rank leaves open random ones.
        faint, norms = limits.eps**2, frobenius_norms(point).to(point.dtype)
        self.point, self.rank, unit = point, rank, point / norms.clamp(min=limits.tiny)
        self.right = _basis(unit.mT @ _basis(unit @ across) + faint * across)
        self.left = _basis(unit @ self.right + faint * down)

    def coordinates(self, gradient: Tensor) -> Tensor:
        return self.tangent(gradient)

    def tangent(self, coordinates: Tensor) -> Tensor:
        left, right = self.left, self.right
        rows = left.mT @ coordinates
        columns = coordinates @ right - left @ (rows @ right)
        return (left @ rows).baddbmm_(columns, right.mT)

    def descend(self, tangent: Tensor, step_sizes: float | Tensor) -> Tensor:
        norms = frobenius_norms(tangent)
        # Far past any useful step, and short enough for the products below.
        longest = (frobenius_norms(self.point) * 10).clamp_(min=LONGEST_TURN)
        factors = (longest / norms).clamp_(max=step_sizes).to(tangent.dtype).nan_to_num_()
        moved = torch.addcmul(self.point, tangent, factors, value=-1)
        # That has at most twice the rank, so its nearest point takes only a small decomposition.
        left = _basis(torch.cat([self.left, moved @ self.right], 2))
        right = _basis(torch.cat([self.right, moved.mT @ self.left], 2))
        arrived = left @ _truncated(left.mT @ moved @ right, self.rank) @ right.mT
        # A matrix with nothing to follow keeps its bits.
        return arrived.where(norms * factors > 0, self.point)

"""Matrices with orthonormal columns or rows, whichever are fewer; and the subspaces they span."""

import math

import torch
from torch import Tensor

from geobis.geometry.base import Blocks, Direction, Geometry, Split
from geobis.geometry.givens import PAIR_BLOCKS
from geobis.geometry.stiefel import PROJECTED_BLOCKS, matrix_sizes, project_tangent
from geobis.kernels import reference
from geobis.kernels.operands import Scale
from geobis.kernels.rotations import polar_factor

# Columns checked or corrected at once, so that neither takes a second copy of the matrix.
PANEL = 256


def plain_scale(point: Tensor) -> Scale:
    """SGD's divisor: Ω = ½(FXᴴ − XFᴴ)."""
    zeros = point.new_zeros(point.shape[:2], dtype=point.dtype.to_real())
    return Scale(zeros, zeros, 2.0)


def _excess(point: Tensor, begin: int) -> Tensor:
    """XᴴX − I, for one panel of columns against itself and all earlier ones."""
    end = begin + PANEL
    gram = point[..., :end].mH @ point[..., begin:end]
    gram.diagonal(-begin, -2, -1).sub_(1)
    return gram


class Orthogonal(Geometry):
    """The Stiefel manifold XᴴX = I with the Euclidean metric; if square, the orthogonal group.

    The Riemannian gradient is ξ = G − X·sym(XᴴG). A wide matrix is stepped as its transpose.
    """

    block_kinds: tuple[str, ...] = ("givens", "matchings", "rows", "columns")
    dtypes = (*Geometry.dtypes, torch.complex64, torch.complex128)
    drifts = True

    def orientations(self, rows: int, columns: int, side: str) -> tuple[bool, ...]:
        return (rows < columns,)

    def project(self, matrices: Tensor) -> Tensor:
        return polar_factor(matrices).to(matrices.dtype)

    def error(self, matrices: Tensor) -> Tensor:
        panels = range(0, matrices.shape[-1], PANEL)
        return torch.stack([_excess(matrices, begin).abs().max() for begin in panels]).max()

    def correct(self, point: Tensor) -> None:
        # Gram–Schmidt between panels and a Newton–Schulz step inside one: one product in all.
        for begin in range(0, point.shape[-1], PANEL):
            excess = _excess(point, begin)
            excess[:, begin:] /= 2
            # Far off the manifold the full correction would diverge.
            excess /= torch.linalg.matrix_norm(excess, keepdim=True).clamp_(min=0.25) * 4
            point[..., begin : begin + PANEL] -= point[..., : begin + PANEL] @ excess

    def pool(self, row_sizes: Tensor, columns: int) -> Tensor:
        # With one size for each row, a thin matrix's generator would no longer have low rank.
        return row_sizes if row_sizes.shape[1] == columns else matrix_sizes(row_sizes)

    def _scale(self, point: Tensor, direction: Direction) -> Scale:
        if direction.spread is None:
            return plain_scale(point)
        count, rows, columns = point.shape
        # This factor gives an entry of ΩX the size 1 under pure noise, whatever the shape.
        spread = direction.spread.expand(count, rows) * math.sqrt((1 + columns / rows) / 2)
        return Scale(spread, torch.ones_like(spread), direction.eps)

    def _tangent(self, point: Tensor, direction: Direction) -> Tensor:
        """ΩX, without Ω unless the matrix is square."""
        momentum = direction.momentum
        if direction.spread is None:
            return project_tangent(point, momentum, horizontal=False)
        scale = self._scale(point, direction)
        if point.shape[1] == point.shape[2]:
            return reference.generators(momentum @ point.mH, scale) @ point
        divisors = scale.spread[:, :1, None] * math.sqrt(2) + scale.offset
        return torch.baddbmm(momentum, point, momentum.mH @ point, alpha=-1).div_(divisors)

    def blocks(self, point: Tensor, direction: Direction, split: Split) -> Blocks:
        if split.kind in PROJECTED_BLOCKS:
            return PROJECTED_BLOCKS[split.kind](
                point, self._tangent(point, direction), split, False
            )
        pushes = direction.momentum
        if direction.spread is None and point.shape[1] > point.shape[2]:
            # Rotating rows by skew(GXᴴ) would halve the part of ξ outside the span of X.
            pushes = torch.baddbmm(pushes, point, point.mH @ pushes, beta=2, alpha=-1)
        scale = self._scale(point, direction)
        norms = torch.ones_like(scale.lengths) if point.shape[1] == point.shape[2] else None
        return PAIR_BLOCKS[split.kind](point, pushes, scale, split, direction.proxy_sizes, norms)


class Grassmann(Orthogonal):
    """Subspaces, each held as an orthonormal basis. The gradient is ξ = G − XXᵀG."""

    block_kinds = ("columns", "rows")
    dtypes = Geometry.dtypes

    def pool(self, row_sizes: Tensor, columns: int) -> Tensor:
        return matrix_sizes(row_sizes)

    def blocks(self, point: Tensor, direction: Direction, split: Split) -> Blocks:
        tangent = project_tangent(point, direction.momentum, horizontal=True)
        if direction.spread is not None:
            tangent /= direction.spread[..., None] + direction.eps
        return PROJECTED_BLOCKS[split.kind](point, tangent, split, True)

"""Any weight, moved only by rotations: orthogonal fine-tuning with no adapter."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from geobis.blocks.base import Blocks
from geobis.blocks.givens import PAIR_BLOCKS, generator_sizes
from geobis.blocks.plan import Plan
from geobis.blocks.probes import Count
from geobis.kernels.matrices import Matrices
from geobis.kernels.operands import Direction
from geobis.kernels.rotations import orthonormal_factor
from geobis.layout import Layout
from geobis.manifolds.base import COMPLEX_TYPES, Manifold
from geobis.updates.scales import positive

# For each value of `side`: whether each of its turns rotates the rows of the weight's transpose.
SIDES = {"input": (True,), "output": (False,), "both": (True, False)}


def _row_length(points: Matrices) -> Tensor:
    """The root mean square of each matrix's row lengths, which no rotation changes."""
    return (points.squares / points.rows).sqrt_().to(points.like.dtype.to_real())


def _norms(point: Tensor) -> Tensor:
    # A weight of zeros has a generator of zeros, which any positive number may divide.
    return positive(torch.linalg.matrix_norm(point, keepdim=True))


@dataclass(frozen=True)
class Isospectral(Manifold):
    """The orbit of a weight under rotations, on which its singular values are constant.

    The output side follows W ← exp(−η·skew(GWᵀ))W, and the input side W ← W·exp(−η·skew(WᵀG)).
    A tangent's coordinates are each side's generator, flattened, times the length of a row.
    """

    side: str = "input"

    block_kinds = ("givens", "matchings")
    dtypes = (*Manifold.dtypes, *COMPLEX_TYPES)
    options = ("gain",)
    takes_signs = True

    def project(self, matrices: Tensor) -> Tensor:
        return matrices

    def error(self, matrices: Tensor) -> Tensor:
        # Every finite matrix lies on its own orbit.
        return (matrices * 0).abs().max()

    def sides(self, layout: Layout) -> list[Layout]:
        return [layout._replace(transposed=transposed) for transposed in SIDES[self.side]]

    def radii(self, weights: Matrices) -> Tensor:
        # Every multiple of a weight lies on an orbit of its own.
        return weights.like.new_ones(weights.count, 1, dtype=weights.like.dtype.to_real())

    def _generator_sides(self, point: Tensor) -> Sequence[int]:
        """The number of rows of each side's generator."""
        return point.shape[1:] if self.side == "both" else point.shape[1:2]

    def coordinates(self, frame: Tensor, gradient: Tensor) -> Tensor:
        unit = frame / _norms(frame)
        parts = []
        for rows in self._generator_sides(frame):
            product = gradient @ unit.mH
            parts.append((product - product.mH).flatten(1) * (rows**0.5 / 2))
            gradient, unit = gradient.mT, unit.mT
        return torch.cat(parts, 1)

    def descend(self, frame: Tensor, tangent: Tensor, step_sizes: float | Tensor) -> Tensor:
        sides = self._generator_sides(frame)
        norms = _norms(frame)
        point = frame
        for rows, part in zip(sides, tangent.split([rows**2 for rows in sides], 1), strict=True):
            turn = part.view(-1, rows, rows) / norms * (-step_sizes * rows**0.5)
            turn.diagonal(dim1=1, dim2=2).add_(1)
            point = (orthonormal_factor(turn) @ point).mT
        return point if len(sides) == 2 else point.mT

    def tangent_sizes(self, points: Matrices, vectors: Matrices, step: Count) -> Tensor:
        return generator_sizes(points, vectors, step).div_(positive(_row_length(points)))

    def fuses(self, plan: Plan) -> bool:
        return plan.blocks == "givens"

    def blocks(self, points: Matrices, direction: Direction, plan: Plan) -> Blocks:
        if direction.scales is not None:
            direction = direction._replace(scales=positive(direction.scales * _row_length(points)))
        return PAIR_BLOCKS[plan.blocks](points, direction, plan)

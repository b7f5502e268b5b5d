"""Any weight, moved only by rotations: orthogonal fine-tuning with no adapter."""

from dataclasses import dataclass

import torch
from torch import Tensor

from geobis.geometry.base import Blocks, Count, Direction, Frame, Geometry, Split
from geobis.geometry.givens import PAIR_BLOCKS, generator_sizes
from geobis.geometry.layout import Layout
from geobis.kernels.matrices import Matrices
from geobis.kernels.rotations import orthonormal_factor

# The input side, W ← W·R, rotates the rows of the transpose.
SIDES = {"input": (True,), "output": (False,), "both": (True, False)}


def _row_length(points: Matrices) -> Tensor:
    """The root mean square of each matrix's row lengths, which no rotation changes."""
    return (points.squares / points.rows).sqrt_().to(points.like.dtype.to_real())


def _positive(sizes: Tensor) -> Tensor:
    # A weight of zeros has a generator of zeros, which any positive number may divide.
    return sizes.clamp_(min=torch.finfo(sizes.dtype).tiny)


@dataclass(frozen=True)
class Isospectral(Geometry):
    """The orbit of a weight under rotations, on which its singular values are constant.

    The output side follows W ← exp(−η·skew(GWᵀ))W, and the input side W ← W·exp(−η·skew(WᵀG)).
    """

    side: str = "input"

    block_kinds = ("givens", "matchings")
    dtypes = (*Geometry.dtypes, torch.complex64, torch.complex128)
    scale_options = ("gain",)
    takes_signs = True

    def passes(self, layout: Layout) -> list[Layout]:
        return [layout._replace(transposed=turn) for turn in SIDES[self.side]]

    def radii(self, weights: Matrices) -> Tensor:
        # Every multiple of a weight lies on an orbit of its own.
        return weights.like.new_ones(weights.count, 1, dtype=weights.like.dtype.to_real())

    def project(self, matrices: Tensor) -> Tensor:
        return matrices

    def error(self, matrices: Tensor) -> Tensor:
        # Every finite matrix lies on its own orbit.
        return (matrices * 0).abs().max()

    def tangent_sizes(self, points: Matrices, vectors: Matrices, step: Count) -> Tensor:
        return generator_sizes(points, vectors, step).div_(_positive(_row_length(points)))

    def blocks(self, points: Matrices, direction: Direction, split: Split) -> Blocks:
        if direction.scales is not None:
            direction = direction._replace(scales=_positive(direction.scales * _row_length(points)))
        return PAIR_BLOCKS[split.kind](points, direction, split)

    def frame(self, point: Tensor) -> Frame:
        return _OrbitFrame(point, both=self.side == "both")


class _OrbitFrame(Frame):
    """The coordinates are the flattened generator of each side, times the length of its rows."""

    def __init__(self, point: Tensor, both: bool) -> None:
        self.point, self.sides = point, point.shape[1 : 2 + both]
        self._norms = _positive(torch.linalg.matrix_norm(point, keepdim=True))

    def coordinates(self, gradient: Tensor) -> Tensor:
        unit, parts = self.point / self._norms, []
        for rows in self.sides:
            product = gradient @ unit.mH
            parts.append((product - product.mH).flatten(1) * (rows**0.5 / 2))
            gradient, unit = gradient.mT, unit.mT
        return torch.cat(parts, 1)

    def descend(self, tangent: Tensor, step_sizes: float | Tensor) -> Tensor:
        point, parts = self.point, tangent.split([rows * rows for rows in self.sides], 1)
        for rows, part in zip(self.sides, parts, strict=True):
            turn = part.view(-1, rows, rows) / self._norms * (-step_sizes * rows**0.5)
            turn.diagonal(dim1=1, dim2=2).add_(1)
            point = (orthonormal_factor(turn) @ point).mT
        return point if len(self.sides) == 2 else point.mT

"""Any weight, moved only by rotations: orthogonal fine-tuning with no adapter."""

from dataclasses import dataclass

import torch
from torch import Tensor

from geobis.geometry.base import Blocks, Count, Direction, Geometry, Split
from geobis.geometry.givens import PAIR_BLOCKS, generator_sizes
from geobis.geometry.layout import Layout
from geobis.kernels.matrices import Matrices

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

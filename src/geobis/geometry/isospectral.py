"""Any weight, moved only by rotations: orthogonal fine-tuning with no adapter."""

import math

import torch
from torch import Tensor

from geobis.geometry.base import Blocks, Direction, Geometry, Split
from geobis.geometry.givens import PAIR_BLOCKS
from geobis.geometry.orthogonal import plain_scale
from geobis.kernels import backend
from geobis.kernels.operands import Scale

# The input side, W ← W·R, rotates the rows of the transpose.
SIDES = {"input": (True,), "output": (False,), "both": (True, False)}


class Isospectral(Geometry):
    """The orbit of a weight under rotations, on which its singular values are constant.

    The output side follows W ← exp(−η·skew(GWᵀ))W, and the input side W ← W·exp(−η·skew(WᵀG)).
    """

    block_kinds = ("givens", "matchings")
    dtypes = (*Geometry.dtypes, torch.complex64, torch.complex128)

    def orientations(self, rows: int, columns: int, side: str) -> tuple[bool, ...]:
        return SIDES[side]

    def project(self, matrices: Tensor) -> Tensor:
        return matrices

    def error(self, matrices: Tensor) -> Tensor:
        # Every finite matrix lies on its own orbit.
        return (matrices * 0).abs().max()

    def blocks(self, point: Tensor, direction: Direction, split: Split) -> Blocks:
        if direction.spread is None:
            scale, lengths = plain_scale(point), None
        else:
            lengths = backend(point).row_sizes(point) * math.sqrt(point.shape[-1])
            scale = Scale(direction.spread, lengths, direction.eps)
        return PAIR_BLOCKS[split.kind](
            point, direction.momentum, scale, split, direction.proxy_sizes, lengths
        )

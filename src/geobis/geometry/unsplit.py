"""Manifolds on which sampling would save nothing, so that each matrix is a single block."""

import math
from abc import abstractmethod

import torch
from torch import Tensor

from geobis.geometry.base import Blocks, Count, Direction, Frame, Geometry, Split
from geobis.geometry.stiefel import frobenius_norms
from geobis.kernels.matrices import Matrices

LARGEST_SLOPE = 1e30


class _Slope(Matrices):
    """A gradient's coordinates, with their frame, whose factorisation the whole step shares."""

    def __init__(self, frame: Frame, gradient: Tensor) -> None:
        # A finite gradient may still overflow in the frame of a huge matrix.
        slope = frame.coordinates(gradient)
        numbers = torch.view_as_real(slope) if slope.is_complex() else slope
        numbers.nan_to_num_().clamp_(-LARGEST_SLOPE, LARGEST_SLOPE)
        super().__init__([slope.contiguous()], slope.shape)
        self.frame = frame


class Unsplit(Geometry):
    """Its step is that of its frame, in whose coordinates the momentum is held."""

    block_kinds = ("whole",)

    @abstractmethod
    def dimension(self, rows: int, columns: int) -> int:
        """Of one matrix's tangent space."""

    def operands(self, points: Matrices, gradient: Matrices) -> tuple[Matrices, Matrices]:
        return points, _Slope(self.frame(points.tensor), gradient.read())

    def size_count(self, rows: int, columns: int) -> int:
        return 1

    def _sizes(self, tangent: Tensor) -> Tensor:
        sizes = frobenius_norms(tangent)[:, 0] / math.sqrt(self.dimension(*tangent.shape[1:]))
        return sizes.to(tangent.dtype.to_real())

    def tangent_sizes(self, points: Matrices, vectors: Matrices, step: Count) -> Tensor:
        return self._sizes(self.frame(points.tensor).tangent(vectors.tensor))

    def gradient_sizes(self, points: Matrices, gradient: Matrices, step: Count) -> Tensor:
        return self._sizes(gradient.tensor)

    def blocks(self, points: Matrices, direction: Direction, split: Split) -> Blocks:
        return Whole(points, direction, split)


class Whole(Blocks):
    """One block for each matrix."""

    def __init__(self, points: Matrices, direction: Direction, split: Split) -> None:
        blend, slope = direction.blend, direction.blend.gradient
        assert isinstance(slope, _Slope)
        self._frame, self._scales = slope.frame, direction.divisors(points, 1.0)[:, :1, None]
        if blend.momentum is not None:
            blend.momentum.tensor.copy_(self._frame.tangent(blend.momentum.tensor))
        super().__init__(
            points, blend.settled(points.kernels.mix(blend)), split._replace(unread=False)
        )

    def norms(self) -> Tensor:
        return (frobenius_norms(self.followed) / self._scales)[:, 0].to(self.like.dtype.to_real())

    def move_all(self, step_size: float) -> None:
        self._descend(torch.full_like(self._scales, step_size))

    def move(self, indices: Tensor, step_sizes: Tensor) -> None:
        each = torch.zeros_like(self._scales)
        each.view(-1)[indices] = step_sizes.to(each.dtype)
        self._descend(each)

    def _descend(self, step_sizes: Tensor) -> None:
        self.points.tensor.copy_(self._frame.descend(self.followed, step_sizes / self._scales))

"""Manifolds on which sampling would save nothing, so that each matrix is a single block."""

import math
from abc import abstractmethod
from functools import cached_property
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from geobis.geometry.base import Blocks, Count, Direction, Frame, Geometry, Split
from geobis.geometry.stiefel import frobenius_norms
from geobis.kernels.matrices import Matrices
from geobis.kernels.reference import mix_tensors

LARGEST_SLOPE = 1e30
# A frame takes a factorisation, which a rule's look at the gradient shares with the move after it.
_FRAMED: WeakKeyDictionary[Matrices, tuple[Matrices, Frame, Tensor]] = WeakKeyDictionary()


class Unsplit(Geometry):
    """Its step is that of its frame, in whose coordinates the momentum is held."""

    block_kinds = ("whole",)

    @abstractmethod
    def dimension(self, rows: int, columns: int) -> int:
        """Of one matrix's tangent space."""

    def framed(self, points: Matrices, gradient: Matrices) -> tuple[Frame, Tensor]:
        """The frame at these points, and the gradient's coordinates in it."""
        if points not in _FRAMED or _FRAMED[points][0] is not gradient:
            frame = self.frame(points.joined())
            # A finite gradient may still overflow in the frame of a huge matrix.
            slope = frame.coordinates(gradient.joined()).nan_to_num_()
            _FRAMED[points] = gradient, frame, slope.clamp_(-LARGEST_SLOPE, LARGEST_SLOPE)
        return _FRAMED[points][1:]

    def size_count(self, rows: int, columns: int) -> int:
        return 1

    def _sizes(self, tangent: Tensor) -> Tensor:
        sizes = frobenius_norms(tangent)[:, 0] / math.sqrt(self.dimension(*tangent.shape[1:]))
        return sizes.to(tangent.dtype)

    def tangent_sizes(self, points: Matrices, vectors: Matrices, step: Count) -> Tensor:
        return self._sizes(self.frame(points.joined()).tangent(vectors.joined()))

    def gradient_sizes(self, points: Matrices, gradient: Matrices, step: Count) -> Tensor:
        return self._sizes(self.framed(points, gradient)[1])

    def blocks(self, points: Matrices, direction: Direction, split: Split) -> Blocks:
        return Whole(self, points, direction, split)


class Whole(Blocks):
    """One block for each matrix."""

    def __init__(
        self, geometry: Unsplit, points: Matrices, direction: Direction, split: Split
    ) -> None:
        super().__init__(points, direction.blend, split)
        self._frame, self._slope = geometry.framed(points, self.blend.gradient)
        self._scales = direction.divisors(points, 1.0)[:, :1, None]
        del _FRAMED[points]

    @cached_property
    def _followed(self) -> Tensor:
        blend = self.blend
        if blend.momentum is None:
            return self._slope * blend.followed.gradient
        momentum = blend.momentum.joined()
        momentum.copy_(self._frame.tangent(momentum))
        return mix_tensors(momentum, self._slope, blend.followed, blend.stored, None)

    def settle(self) -> Tensor:
        return self._followed

    def norms(self) -> Tensor:
        return (frobenius_norms(self._followed) / self._scales)[:, 0].to(self.like.dtype)

    def move_all(self, step_size: float) -> None:
        self._descend(torch.full_like(self._scales, step_size))

    def move(self, indices: Tensor, step_sizes: Tensor) -> None:
        each = torch.zeros_like(self._scales)
        each.view(-1)[indices] = step_sizes.to(each.dtype)
        self._descend(each)

    def _descend(self, step_sizes: Tensor) -> None:
        self.point.copy_(self._frame.descend(self._followed, step_sizes / self._scales))

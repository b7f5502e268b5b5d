"""The base of the manifolds whose every step moves the whole matrix."""

import math
from abc import abstractmethod
from functools import cached_property
from typing import ClassVar

import torch
from torch import Tensor

from geobis.blocks.base import Blocks
from geobis.blocks.plan import Plan
from geobis.blocks.probes import Count
from geobis.blocks.whole import Whole
from geobis.kernels.matrices import Matrices, nonzero_matrices
from geobis.kernels.operands import Direction
from geobis.manifolds.base import Frame, Manifold
from geobis.numerics.norms import frobenius_norms

LARGEST_COORDINATE = 1e30


class _FramedPoints(Matrices):
    """Points whose frames a step computes at most once, and only if it needs all of them."""

    def __init__(self, points: Matrices, manifold: Manifold) -> None:
        super().__init__(points.parts, points.shape)
        self.manifold = manifold

    @cached_property
    def frame(self) -> Frame:
        return self.manifold.frame(self.tensor)


def _frame_of(points: Matrices, chosen: Tensor | None = None) -> Frame:
    assert isinstance(points, _FramedPoints)
    return points.frame if chosen is None else points.manifold.frame(points.tensor[chosen])


class DenseManifold(Manifold):
    """Its step follows from its frame. The momentum is held as coordinates, of the weight's shape.

    A subclass gives `project`, `error`, `dimension`, `coordinates` and `descend`. It gives
    `tangent` too, unless a tangent's coordinates stand for a tangent at every other point.
    """

    block_kinds = ("whole",)
    #: A subclass has one retraction, its `descend`. It may give that a more fitting name.
    retractions: ClassVar[tuple[str, ...]] = ("exp",)

    @abstractmethod
    def dimension(self, rows: int, columns: int) -> int:
        """The dimension of one matrix's tangent space."""

    def operands(self, points: Matrices, gradient: Matrices) -> tuple[Matrices, Matrices]:
        framed = _FramedPoints(points, self)
        slopes = gradient.read()
        chosen = nonzero_matrices(slopes)
        touched = slopes if chosen is None else slopes[chosen]
        coordinates = self.coordinates(_frame_of(framed, chosen), touched)
        # A finite gradient may still overflow in the frame of a huge matrix.
        numbers = torch.view_as_real(coordinates) if coordinates.is_complex() else coordinates
        numbers.nan_to_num_().clamp_(-LARGEST_COORDINATE, LARGEST_COORDINATE)
        if chosen is not None:
            coordinates = coordinates.new_zeros(slopes.shape).index_copy_(0, chosen, coordinates)
        return framed, Matrices.of(coordinates.contiguous())

    def size_count(self, rows: int, columns: int) -> int:
        return 1

    def tangent_sizes(self, points: Matrices, vectors: Matrices, step: Count) -> Tensor:
        return self._sizes(self._tangent_at(points, vectors))

    def gradient_sizes(self, points: Matrices, gradient: Matrices, step: Count) -> Tensor:
        return self._sizes(gradient.tensor)

    def _tangent_at(self, points: Matrices, vectors: Matrices) -> Tensor:
        # The base's method would not look at the frames.
        if type(self).tangent is Manifold.tangent:
            return vectors.tensor
        return self.tangent(_frame_of(points), vectors.tensor)

    def _sizes(self, tangent: Tensor) -> Tensor:
        dimension = max(self.dimension(*tangent.shape[1:]), 1)
        sizes = frobenius_norms(tangent)[:, 0] / math.sqrt(dimension)
        return sizes.to(tangent.dtype.to_real())

    def update_momentum(self, points: Matrices, direction: Direction, plan: Plan) -> Direction:
        for carried in direction.carried:
            carried.tensor.copy_(self._tangent_at(points, carried))
        return super().update_momentum(points, direction, plan)

    def blocks(self, points: Matrices, direction: Direction, plan: Plan) -> Blocks:
        def descend(chosen: Tensor | None, tangent: Tensor, step_sizes: Tensor) -> Tensor:
            return self.descend(_frame_of(points, chosen), tangent, step_sizes)

        return Whole(points, direction, plan, descend)

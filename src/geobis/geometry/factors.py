"""Product manifolds: each row of a table is a point of its own, and a block of its own.

Tangent vectors are held in an orthonormal frame at each point. So the manifold's norm is the plain
one, and a momentum keeps its length when the point moves.
"""

import math
from abc import abstractmethod
from functools import cached_property

import torch
from torch import Tensor

from geobis.geometry.base import Blocks, Count, Direction, Frame, Geometry, Split
from geobis.geometry.stiefel import grouped
from geobis.kernels import backend
from geobis.kernels.matrices import Matrices
from geobis.kernels.operands import RowStep, widen
from geobis.kernels.reference import descend_rows

# Far past any useful step, and short enough that its square cannot overflow.
LONGEST_TURN = 1e15


def row_norms(rows: Tensor) -> Tensor:
    """The norm of each row, kept as a column, whatever the scale of the entries."""
    return backend(rows).row_sizes(rows)[..., None] * math.sqrt(rows.shape[-1])


def dot(left: Tensor, right: Tensor) -> Tensor:
    """Row-by-row real dot products, kept as a column."""
    return (left.conj() * right).real.sum(-1, keepdim=True)


class Product(Geometry):
    """A manifold of vectors, repeated for each row. It is a `RowSpace` for the kernels."""

    block_kinds = ("factors",)
    rowwise = True

    @cached_property
    def name(self) -> str:
        """Its class's own, so that no kernel takes a subclass for the space that it knows."""
        return type(self).__name__.lower()

    def limits(self, dtype: torch.dtype) -> tuple[float, float]:
        """The longest step, and the bound on a row's norm."""
        return LONGEST_TURN, math.inf

    @abstractmethod
    def in_frame(self, point: Tensor, gradient: Tensor) -> Tensor:
        """The Riemannian gradient's coordinates."""

    def tangent(self, point: Tensor, coordinates: Tensor) -> Tensor:
        """The part of some averaged coordinates that is tangent now."""
        return coordinates

    @abstractmethod
    def travel(self, point: Tensor, heading: Tensor, distance: Tensor, retraction: str) -> Tensor:
        """Where each row arrives from its unit heading, before it is projected."""

    def descend(
        self, point: Tensor, tangent: Tensor, step_sizes: float | Tensor, retraction: str
    ) -> Tensor:
        """Where each row arrives along −step_sizes·tangent."""
        lengths = row_norms(widen(tangent))
        heading = tangent / -lengths.clamp(min=torch.finfo(lengths.dtype).tiny)
        distance = (lengths * step_sizes).clamp(max=self.limits(point.dtype)[0])
        arrived = self.travel(widen(point), heading, distance, retraction).to(point.dtype)
        # A row with nothing to follow keeps its bits.
        return torch.where(lengths > 0, self.project(arrived), point)

    def tangent_sizes(self, points: Matrices, vectors: Matrices, step: Count) -> Tensor:
        return vectors.kernels.row_sizes(vectors.read())

    def gradient_sizes(self, points: Matrices, gradient: Matrices, step: Count) -> Tensor:
        return points.kernels.frame_sizes(self, points, gradient)

    def blocks(self, points: Matrices, direction: Direction, split: Split) -> Blocks:
        return Factors(self, points, direction, split)

    def frame(self, point: Tensor) -> Frame:
        return _RowFrame(self, point)


class _RowFrame(Frame):
    def __init__(self, space: Product, point: Tensor) -> None:
        self.space, self.point = space, point

    def coordinates(self, gradient: Tensor) -> Tensor:
        return self.space.in_frame(self.point, gradient)

    def tangent(self, coordinates: Tensor) -> Tensor:
        return self.space.tangent(self.point, coordinates)

    def descend(self, tangent: Tensor, step_sizes: float | Tensor) -> Tensor:
        return self.space.descend(self.point, tangent, step_sizes, self.space.retractions[0])


class Factors(Blocks):
    """Each block is a group of rows. Different rows are orthogonal."""

    def __init__(
        self, geometry: Product, points: Matrices, direction: Direction, split: Split
    ) -> None:
        super().__init__(points, direction.blend, split)
        self.geometry, self.scales = geometry, direction.divisors(points, 1.0)
        if not split.unread:
            followed = self.kernels.mix_in_frame(geometry, points, self.blend)
            self.blend = self.blend.settled(Matrices.of(followed))

    def norms(self) -> Tensor:
        lengths = row_norms(self.followed)[..., 0] / self.scales
        if self.split.block_size == 1:
            return lengths
        return row_norms(grouped(lengths, self.split.block_size, 1))[..., 0]

    def move_all(self, step_size: float) -> None:
        if not self.split.unread:
            self._move_rows(slice(None), step_size)
            return
        step = self.geometry, self.points, self.blend, self.scales, step_size
        self.kernels.move_rows(RowStep(*step, self.split.retraction))

    def move(self, indices: Tensor, step_sizes: Tensor) -> None:
        size = self.split.block_size
        rows = (indices % self.count * size)[:, None] + torch.arange(size, device=indices.device)
        real = rows < self.rows
        rows += (indices // self.count * self.rows)[:, None]
        self._move_rows(rows[real], step_sizes[:, None].expand_as(rows)[real][:, None])

    def _move_rows(self, rows: Tensor | slice, step_sizes: float | Tensor) -> None:
        table, radii = self.points.tensor.flatten(0, 1), self.points.radii
        radii = (torch.ones_like(self.scales) * (1 if radii is None else radii)).flatten()[rows]
        tangent = self.followed.flatten(0, 1)[rows] / self.scales.flatten()[rows, None]
        table[rows] = descend_rows(
            self.geometry, table[rows], radii, tangent, step_sizes, self.split.retraction
        )

"""Product manifolds: each row of a table is a point of its own, and a block of its own.

Tangent vectors are held in an orthonormal frame at each point. So the manifold's norm is the plain
one, and a momentum keeps its length when the point moves.
"""

import math
from abc import abstractmethod
from functools import cached_property

import torch
from torch import Tensor

from geobis.geometry.base import Blocks, Direction, Geometry, Split
from geobis.geometry.stiefel import grouped
from geobis.kernels import backend
from geobis.kernels.matrices import Matrices
from geobis.kernels.operands import Blend, widen


def row_norms(rows: Tensor) -> Tensor:
    """The norm of each row, kept as a column, whatever the scale of the entries."""
    return backend(rows).row_sizes(rows)[..., None] * math.sqrt(rows.shape[-1])


def dot(left: Tensor, right: Tensor) -> Tensor:
    """Row-by-row dot products, kept as a column."""
    return (left * right).sum(-1, keepdim=True)


class Product(Geometry):
    """A manifold of vectors, repeated for each row."""

    block_kinds = ("factors",)
    rowwise = True

    def coordinates(self, points: Matrices, gradient: Matrices) -> Matrices:
        return Matrices.of(self.in_frame(points.joined(), gradient.joined()))

    def tangent_sizes(self, points: Matrices, vectors: Matrices, step: int) -> Tensor:
        return vectors.row_sizes

    @abstractmethod
    def in_frame(self, point: Tensor, gradient: Tensor) -> Tensor:
        """The Riemannian gradient's coordinates."""

    def tangent(self, point: Tensor, blend: Blend) -> Tensor:
        """What the blend follows, in the frame at this point."""
        return blend.settle()

    @abstractmethod
    def travel(self, point: Tensor, heading: Tensor, distance: Tensor, retraction: str) -> Tensor:
        """Where each row arrives, from its unit heading in frame coordinates."""

    def blocks(self, points: Matrices, direction: Direction, split: Split) -> Blocks:
        tangent = self.tangent(points.joined(), direction.blend)
        if direction.scales is not None:
            tangent = tangent / direction.scales[..., None]
        return Factors(self, points, tangent, split)


class Factors(Blocks):
    """Each block is a group of rows. Different rows are orthogonal."""

    def __init__(self, geometry: Product, points: Matrices, tangent: Tensor, split: Split) -> None:
        super().__init__(points, split)
        self.geometry, self.tangent = geometry, tangent

    @cached_property
    def _lengths(self) -> Tensor:
        return row_norms(self.tangent)

    def norms(self) -> Tensor:
        if self.split.block_size == 1:
            return self._lengths[..., 0]
        return row_norms(grouped(self._lengths[..., 0], self.split.block_size, 1))[..., 0]

    def move_all(self, step_size: float) -> None:
        self._move_rows(slice(None), step_size)

    def move(self, indices: Tensor, step_sizes: Tensor) -> None:
        size = self.split.block_size
        rows = (indices % self.count * size)[:, None] + torch.arange(size, device=indices.device)
        real = rows < self.rows
        rows += (indices // self.count * self.rows)[:, None]
        self._move_rows(rows[real], step_sizes[:, None].expand_as(rows)[real][:, None])

    def _move_rows(self, rows: Tensor | slice, step_sizes: float | Tensor) -> None:
        table = self.point.flatten(0, 1)
        point, lengths = widen(table[rows]), widen(self._lengths.flatten(0, 1)[rows])
        heading = self.tangent.flatten(0, 1)[rows] / -lengths.clamp(
            min=torch.finfo(lengths.dtype).tiny
        )
        arrived = self.geometry.travel(point, heading, lengths * step_sizes, self.split.retraction)
        # A row with nothing to follow keeps its bits.
        table[rows] = torch.where(lengths > 0, arrived, point).to(table.dtype)

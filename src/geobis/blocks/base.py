"""What every kind of block offers to a design."""

from abc import ABC, abstractmethod
from functools import cached_property

import torch
from torch import Tensor

from geobis.blocks.plan import Plan, block_count
from geobis.kernels.matrices import Matrices
from geobis.kernels.operands import Direction


class Blocks(ABC):
    """Tangent vectors at `points` that sum to the direction's tangent part.

    Making the blocks changes nothing. A design first reads them, and then moves along some of them,
    once. The move changes the points in place. Block b of matrix m has the *flat index* m·count +
    b.
    """

    #: Whether some blocks may be aligned, so that it pays a design to keep those apart.
    clustered = False
    #: Whether `move` ignores blocks with a step size of zero, even repeated ones.
    takes_padding = False

    def __init__(self, points: Matrices, direction: Direction, plan: Plan) -> None:
        self.points = points
        self.direction = direction
        self.plan = plan
        self.kernels = points.kernels
        self.like = points.like
        self.matrices = points.count
        self.rows = points.rows

    @property
    def block_size(self) -> int:
        """The plan's block size, unless such a block would be larger than the matrix."""
        longest = self.points.columns if self.plan.blocks == "columns" else self.rows
        return min(self.plan.block_size, longest)

    @cached_property
    def count(self) -> int:
        """The number of blocks in each matrix. A sparse gradient has fewer than the plan."""
        return block_count(self.plan.blocks, self.block_size, self.points.shape)

    @cached_property
    def point(self) -> Tensor:
        """The points as one tensor at radius 1, before the move."""
        return self.points.points()

    @property
    def followed(self) -> Tensor:
        """The mix of momentum and gradient that is followed, before it is scaled."""
        assert not self.direction.pending
        return self.direction.gradient.read()

    @abstractmethod
    def norms(self) -> Tensor:
        """Each block's norm in the manifold's metric, of shape (matrices, count)."""

    def scores(self) -> Tensor:
        """The norms, or a cheaper stand-in for them."""
        return self.norms()

    def cosines(self, left: Tensor, right: Tensor) -> Tensor:
        """The cosines (..., a, b) between the blocks with flat indices (..., a) and (..., b)."""
        return (left[..., None] == right[..., None, :]).to(self.like.dtype)

    def squared_norm(self) -> float:
        """The squared norm of the sum of all blocks."""
        return float(self.norms().cpu().double().square().sum())

    @abstractmethod
    def move_all(self, step_size: float) -> None:
        """Retract along −step_size times the sum of all blocks."""

    @abstractmethod
    def move(self, indices: Tensor, step_sizes: Tensor) -> None:
        """Retract along −Σ step_sizes·blocks[indices]."""

    def move_cells(
        self, order: Tensor, cells: int, weight: float | Tensor, step_size: float
    ) -> None:
        """Retract along the pairs of rows that share a cell."""
        raise TypeError(f"{self.plan.blocks} blocks are not pairs of rows.")


def grouped(values: Tensor, size: int, dim: int) -> Tensor:
    """Split a dimension into (groups, size), padding the last group with zeros."""
    padding = [0, 0] * (values.ndim - 1 - dim) + [0, -values.shape[dim] % size]
    return torch.nn.functional.pad(values, padding).unflatten(dim, (-1, size))

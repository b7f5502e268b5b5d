"""What a geometry is.

A `Geometry` describes a manifold of matrices. At a point and a direction it gives `Blocks`:
tangent vectors that sum to the Riemannian gradient, and a way to move along any weighted subset of
them. Neither knows of randomness or of optimizer state.

Points are contiguous tensors of shape (count, rows, columns), turned as `orientations` asks.
"""

from abc import ABC, abstractmethod
from typing import NamedTuple

import torch
from torch import Tensor

from geobis.kernels.pairs import pair_count


class Direction(NamedTuple):
    """The direction to descend: `momentum`, with its tangent part divided by `spread + eps`."""

    momentum: Tensor
    #: Adam's root mean square of the gradient, pooled by `Geometry.pool`. None for SGD.
    spread: Tensor | None = None
    eps: float = 0.0
    #: Smoothed sizes of the momentum's rows, if blocks are to be scored by proxy.
    proxy_sizes: Tensor | None = None


class Split(NamedTuple):
    """How the tangent space is split and retracted. `kind` speaks of the turned matrix."""

    kind: str
    block_size: int = 1
    retraction: str = "cayley"

    def count_blocks(self, rows: int, columns: int) -> int:
        """The number of blocks in one matrix."""
        if self.kind == "givens":
            return pair_count(rows)
        if self.kind == "matchings":
            return rows - 1 + rows % 2 if rows > 1 else 0
        return -(-(columns if self.kind == "columns" else rows) // self.block_size)


class Blocks(ABC):
    """The tangent blocks at `point`. Flat indices count blocks on across the matrices.

    They are read first, then moved along once: a move changes `point` in place.
    """

    #: Whether it pays to look for aligned blocks.
    clustered = False
    #: Whether `move` ignores blocks with a step size of zero, even repeated ones.
    takes_padding = False

    def __init__(self, point: Tensor, split: Split) -> None:
        self.point = self.like = point
        self.split = split
        self.matrices, self.rows, columns = point.shape
        self.count = split.count_blocks(self.rows, columns)

    @abstractmethod
    def norms(self) -> Tensor:
        """Each block's norm in the manifold's metric, of shape (matrices, count)."""

    def scores(self) -> Tensor:
        """The norms, or a cheaper stand-in for them."""
        return self.norms()

    def cosines(self, left: Tensor, right: Tensor) -> Tensor:
        """The cosines (..., a, b) between the blocks with flat indices (..., a) and (..., b)."""
        return (left[..., None] == right[..., None, :]).to(self.point.dtype)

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
        raise TypeError(f"{self.split.kind} blocks are not pairs of rows.")


class Geometry(ABC):
    """A manifold of matrices."""

    #: The values of the options `blocks` and `retraction` that it takes, the default first.
    block_kinds: tuple[str, ...]
    retractions: tuple[str, ...] = ("cayley", "exp", "qr", "polar")
    dtypes: tuple[torch.dtype, ...] = (torch.float32, torch.float64, torch.bfloat16, torch.float16)
    #: Each row is a point of its own, so a vector is valid, and rows can be stepped alone.
    rowwise = False
    #: Rounding errors add up over the steps, unless `correct` is called now and then.
    drifts = False

    def orientations(self, rows: int, columns: int, side: str) -> tuple[bool, ...]:
        """For each pass of a step, whether it works on the transposed matrix."""
        return (False,)

    @abstractmethod
    def project(self, matrices: Tensor) -> Tensor:
        """The nearest points on the manifold."""

    @abstractmethod
    def error(self, matrices: Tensor) -> Tensor:
        """The largest violation of the constraint."""

    def correct(self, point: Tensor) -> None:  # noqa: B027
        """Remove the drift of a point that is near the manifold, in place."""

    def coordinates(self, point: Tensor, gradient: Tensor) -> Tensor:
        """The Euclidean gradient, in the form in which it can be averaged over steps."""
        return gradient

    def pool(self, row_sizes: Tensor, columns: int) -> Tensor:
        """Adam's gradient sizes: one for each row, or one for each matrix."""
        return row_sizes

    @abstractmethod
    def blocks(self, point: Tensor, direction: Direction, split: Split) -> Blocks:
        """The direction's tangent blocks at this point."""

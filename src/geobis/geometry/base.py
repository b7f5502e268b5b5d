"""What a geometry is.

A `Geometry` describes a manifold of matrices. At a point and a direction it gives `Blocks`:
tangent vectors that sum to the Riemannian gradient, and a way to move along any weighted subset of
them. Neither knows of randomness or of optimizer state.

Points are stacks of shape (count, rows, columns), turned as `passes` asks. They are the weights'
own memory, so they may have radii.

Two losses that agree on the manifold must give the same run. So nothing that a geometry returns may
depend on a gradient's normal part, and an old normal part in the momentum must never turn tangent.
Rotations carry the momentum along with the point, and the other moves project it at each step. Only
under a sign on a sphere is it left as it is: see `SignedRows`.
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from functools import cached_property
from typing import ClassVar, NamedTuple

import torch
from torch import Tensor

from geobis.geometry.layout import Layout
from geobis.kernels.matrices import Matrices
from geobis.kernels.operands import Blend, Seam, widen
from geobis.kernels.pairs import pair_count

#: The number of a step. Inside a CUDA graph it lives on the device.
Count = int | Tensor


class Direction(NamedTuple):
    """The direction to descend: the tangent part of what `blend` follows, over `scales`."""

    blend: Blend
    #: Positive, with the shape and the units of `Geometry.tangent_sizes`. None to scale nothing.
    scales: Tensor | None = None
    #: Smoothed sizes of the rows that are followed, if blocks are to be scored by proxy.
    proxy_sizes: Tensor | None = None
    #: Follow the matrix sign, of the whole or of each cell. A step size is then a relative change.
    signed: bool = False
    #: For a sign, from `Geometry.stirred`: 1 for each matrix that is to move, and 0 for the others.
    stirred: Tensor | None = None

    def divisors(self, points: Matrices, unscaled: float, power: int = 1) -> Tensor:
        """For each row, its scale, or `unscaled` if there is none, times a power of its radius.

        A weight is its radius times its point, so a step of the weight's is that much shorter here.
        """
        scales, like = self.scales, points.like
        if scales is None:
            scales = like.new_full(points.shape[:2], unscaled, dtype=like.dtype.to_real())
        if points.radii is None:
            return scales
        return (scales * points.radii**power).clamp_(min=torch.finfo(scales.dtype).tiny)


class Split(NamedTuple):
    """How the tangent space is split and retracted. `kind` speaks of the turned matrix."""

    kind: str
    block_size: int = 1
    retraction: str = "cayley"
    #: The blocks will be moved, all or by cells, and never read. The move may update the momentum.
    unread: bool = False
    #: A gradient's tangent part is only rounding, if it is no larger a share of the whole.
    rounding: float = 0.0

    def count_blocks(self, rows: int, columns: int) -> int:
        """The number of blocks in one matrix."""
        if self.kind == "whole":
            return 1
        if self.kind == "givens":
            return pair_count(rows)
        if self.kind == "matchings":
            return rows - 1 + rows % 2 if rows > 1 else 0
        return -(-(columns if self.kind == "columns" else rows) // self.block_size)


class Blocks(ABC):
    """The tangent blocks at `points`. Flat indices count blocks on across the matrices.

    Making them updates the momentum, unless they are `unread`. They are read first, then moved
    along once: a move changes the points in place.
    """

    #: Whether it pays to look for aligned blocks.
    clustered = False
    #: Whether `move` ignores blocks with a step size of zero, even repeated ones.
    takes_padding = False

    def __init__(self, points: Matrices, blend: Blend, split: Split) -> None:
        self.points, self.like, self.kernels, self.blend = (
            points,
            points.like,
            points.kernels,
            blend,
        )
        # A block larger than the matrix is the whole of it, and must not be padded to its size.
        longest = points.columns if split.kind == "columns" else points.rows
        self.split = split._replace(block_size=longest) if split.block_size > longest else split
        self.matrices, self.rows = points.count, points.rows

    @cached_property
    def count(self) -> int:
        """The number of blocks in each matrix."""
        return self.split.count_blocks(self.points.rows, self.points.columns)

    @cached_property
    def point(self) -> Tensor:
        """The points as one tensor, before the move."""
        return self.points.points()

    @property
    def followed(self) -> Tensor:
        """What is followed, unscaled."""
        assert not self.split.unread
        return self.blend.gradient.read()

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
        raise TypeError(f"{self.split.kind} blocks are not pairs of rows.")


class Frame(ABC):
    """Coordinates for the tangent vectors at `point`, in which the metric is the plain one."""

    point: Tensor

    @abstractmethod
    def coordinates(self, gradient: Tensor) -> Tensor:
        """Those of the Riemannian gradient."""

    def tangent(self, coordinates: Tensor) -> Tensor:
        """The part of some coordinates from another point that is tangent here."""
        return coordinates

    @abstractmethod
    def descend(self, tangent: Tensor, step_sizes: float | Tensor) -> Tensor:
        """The points along −step_sizes·tangent, in new memory."""


@dataclass(frozen=True)
class Geometry(ABC):
    """A manifold of matrices. Its fields are the options of a group that it is built from."""

    #: The values of the options `blocks` and `retraction` that it takes, the default first.
    block_kinds: ClassVar[tuple[str, ...]]
    retractions: ClassVar[tuple[str, ...]] = ("cayley", "exp", "qr", "polar")
    dtypes: ClassVar[tuple[torch.dtype, ...]] = (
        torch.float32,
        torch.float64,
        torch.bfloat16,
        torch.float16,
    )
    #: Each row is a point of its own, so a vector is valid, and rows can be stepped alone.
    rowwise = False
    #: Each such row is a whole matrix, flattened.
    flattens = False
    #: A row of zeros is off the manifold, but one in a table may stand for padding.
    takes_zero_row = False
    #: Rounding errors add up over the steps, unless `correct` is called now and then.
    drifts = False
    #: Those of `radius`, `gain` and `curvature` that it takes.
    scale_options: ClassVar[tuple[str, ...]] = ()
    #: Whether it can follow a signed direction.
    takes_signs = False

    def advice(self, dtype: torch.dtype) -> str:
        """What to add when a weight of this type is refused for being off the manifold."""
        return ""

    def passes(self, layout: Layout) -> list[Layout]:
        """The layout for each pass of a step, transposed if the pass needs that."""
        return [layout]

    def products(self, left: Matrices, right: Matrices) -> Tensor:
        """Inner products, one for each point: (count, rows) in a table, else (count, 1)."""
        return left.kernels.row_products(left, right) if self.rowwise else left.inner(right)

    def radii(self, weights: Matrices) -> Tensor:
        """For each point, the positive factor by which the weight's norm exceeds a point's."""
        radii = (self.products(weights, weights) / (1 if self.rowwise else weights.columns)).sqrt_()
        # A padding row of zeros is any multiple of itself.
        return radii.masked_fill_(radii == 0, 1).to(weights.like.dtype.to_real())

    @abstractmethod
    def project(self, matrices: Tensor) -> Tensor:
        """The nearest points on the manifold."""

    @abstractmethod
    def error(self, matrices: Tensor) -> Tensor:
        """The largest violation of the constraint."""

    def correct(self, point: Tensor, over_rows: Seam | None = None) -> None:  # noqa: B027
        """Remove the drift of a point that is near the manifold, in place. It may be a shard."""

    def drift_of(self, weights: Tensor, columns: Tensor, radii: Tensor | None) -> Tensor:
        """What `correct` would take from just these columns, of multiples of points."""
        raise TypeError(f"{self} does not drift.")

    def operands(self, points: Matrices, gradient: Matrices) -> tuple[Matrices, Matrices]:
        """The two as the methods below are to take them in one step, with any work they share."""
        return points, gradient

    @abstractmethod
    def tangent_sizes(self, points: Matrices, vectors: Matrices, step: Count) -> Tensor:
        """The size of an entry of a momentum, judged by its tangent part alone.

        It is about σ for noise of deviation σ, and has the shape (count, `size_count`). An
        estimate may vary with `step`, so that its errors average out.
        """

    def size_count(self, rows: int, columns: int) -> int:
        """How many sizes each matrix has: one for each row, or one in all."""
        return rows

    def gradient_sizes(self, points: Matrices, gradient: Matrices, step: Count) -> Tensor:
        """The same for a Euclidean gradient, which differs where momenta are held in a frame."""
        return self.tangent_sizes(points, gradient, step)

    def stirred(
        self, points: Matrices, gradient: Matrices, step: Count, rounding: float
    ) -> Tensor | None:
        """Which matrices' gradients have a tangent part. None if its blocks see to that."""
        tangents = widen(self.gradient_sizes(points, gradient, step)).square().mean(1)
        wholes = gradient.inner(gradient)[:, 0] / (points.rows * points.columns)
        return (tangents > rounding**2 * wholes).to(points.like.dtype.to_real())

    @abstractmethod
    def frame(self, point: Tensor) -> Frame:
        """The whole tangent space at these points, for a step that samples nothing."""

    @abstractmethod
    def blocks(self, points: Matrices, direction: Direction, split: Split) -> Blocks:
        """The direction's tangent blocks at these points."""

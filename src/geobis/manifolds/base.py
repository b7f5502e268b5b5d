"""What a manifold is: one class, whose methods fall into four parts.

- The *constraint* says which matrices are points, and finds a point near any other matrix.
- The *frame* gives each tangent vector coordinates, in which the metric is the plain one, and moves
  along such coordinates. That is all that `LBFGS` needs.
- The *step* is what `SGD`, `Adam` and `Muon` need. `DenseManifold` and `TableManifold` derive it
  from the frame, so a new manifold subclasses one of those two.
- The *maps* are `distance`, `expmap`, `logmap` and what `mean` needs. They are optional.

The first three take stacks of shape (count, rows, columns), though a table's rows may come with
other leading axes. A manifold knows nothing of random
draws, and keeps no state.

Two losses that agree on the manifold must give the same run. So nothing that a manifold returns may
depend on a gradient's normal part, and an old normal part in the momentum must never turn tangent.
"""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch import Tensor

from geobis.blocks.base import Blocks
from geobis.blocks.plan import Plan
from geobis.blocks.probes import Count
from geobis.kernels import HALF_TYPES
from geobis.kernels.matrices import Matrices
from geobis.kernels.operands import AllReduce, Direction
from geobis.kernels.widths import widen
from geobis.layout import Layout

#: What a manifold needs to know of its points to work with tangents there. See `Manifold.frame`.
Frame = Any

FLOAT_TYPES = (torch.float32, torch.float64)
COMPLEX_TYPES = (torch.complex64, torch.complex128)


def tolerance_of(dtype: torch.dtype) -> float:
    """The largest constraint error that counts as rounding in this type."""
    return 2 * torch.finfo(dtype).eps if dtype in HALF_TYPES else 1e-4


@dataclass(frozen=True)
class Manifold(ABC):
    """A manifold of matrices. Each field of a dataclass takes the option of that name."""

    #: The values that it takes for the options `blocks` and `retraction`, with the default first.
    block_kinds: ClassVar[tuple[str, ...]]
    retractions: ClassVar[tuple[str, ...]] = ("cayley", "exp", "qr", "polar")
    #: The types of its weights. A half-precision one is stepped in float32.
    dtypes: ClassVar[tuple[torch.dtype, ...]] = (*FLOAT_TYPES, *HALF_TYPES)
    #: The options that it takes and some others do not, such as `radius`, `gain` or `rank`.
    options: ClassVar[tuple[str, ...]] = ()
    #: The class of geoopt that stands for the same points, if there is one.
    geoopt_name: ClassVar[str | None] = None

    #: Its matrices must be square.
    square = False
    #: Its metric is that of the matrices' entries, and its coordinates are the tangent's entries.
    embedded = False
    #: Each row is a point of its own.
    rowwise = False
    #: Each such row is a whole matrix of the weight, flattened.
    flattens = False
    #: One row of zeros may stand for an embedding's padding.
    takes_zero_row = False
    #: Rounding errors add up over its steps, unless `correct` is called now and then.
    drifts = False
    #: Muon can step it.
    takes_signs = False
    #: It is a convex set, at whose boundary coordinates vanish though the loss could still fall.
    has_boundary = False
    #: Points that lie within this distance of some point have only one local mean.
    convex_radius = math.inf

    # The constraint

    @abstractmethod
    def project(self, matrices: Tensor) -> Tensor:
        """The nearest points to any finite matrices, in the same type."""

    @abstractmethod
    def error(self, matrices: Tensor) -> Tensor:
        """The largest violation of the constraint, as one number. NaN if an entry is NaN."""

    def quick_error(self, matrices: Tensor, turn: int) -> Tensor:
        """An estimate of `error` that costs at most about two steps. It may vary with `turn`."""
        return self.error(matrices)

    def advice(self, dtype: torch.dtype) -> str:
        """What to tell a user whose weight of this type is refused for being off the manifold."""
        return ""

    def caution(self, dtype: torch.dtype) -> str | None:
        """Why a weight that `param_groups` has to project is a poor start, if it always is."""
        return None

    def sides(self, layout: Layout) -> list[Layout]:
        """The layout as the step takes it, which may be transposed. Two are stepped in turn."""
        return [layout]

    def products(self, left: Matrices, right: Matrices) -> Tensor:
        """Inner products, one for each point: (count, rows) in a table, else (count, 1)."""
        return left.kernels.row_products(left, right) if self.rowwise else left.inner(right)

    def radii(self, weights: Matrices) -> Tensor:
        """For each weight, its norm over that of a point of the manifold."""
        point_squares = 1 if self.rowwise else weights.columns
        radii = (self.products(weights, weights) / point_squares).sqrt_()
        # A padding row of zeros is any multiple of itself.
        return radii.masked_fill_(radii == 0, 1).to(weights.like.dtype.to_real())

    def correct(self, point: Tensor, over_rows: AllReduce | None = None) -> None:
        """Take the drift out of points, in place. If they are shards, `over_rows` joins them."""
        raise TypeError(f"{self} does not drift.")

    def drift_of(self, weights: Tensor, columns: Tensor, radii: Tensor | None) -> Tensor:
        """What `correct` would take out of just these columns, for weights of these radii."""
        raise TypeError(f"{self} does not drift.")

    # The frame

    def frame(self, point: Tensor) -> Frame:
        """What the next three methods get in place of the points: by default, the points.

        Override it to compute once what they share, such as a factorisation.
        """
        return point

    @abstractmethod
    def coordinates(self, frame: Frame, gradient: Tensor) -> Tensor:
        """The coordinates of the Riemannian gradient, from the Euclidean gradient."""

    def tangent(self, frame: Frame, coordinates: Tensor) -> Tensor:
        """The part that is tangent here, of coordinates from other points, such as a momentum."""
        return coordinates

    @abstractmethod
    def descend(self, frame: Frame, tangent: Tensor, step_sizes: float | Tensor) -> Tensor:
        """New points, along −step_sizes times the tangent with these coordinates.

        `step_sizes` is a number, or a tensor that broadcasts against the points.
        """

    def away_from_boundary(self, point: Tensor, gradient: Tensor) -> Tensor:
        """Under `has_boundary`: points towards which the loss falls, unless these are optimal."""
        raise NotImplementedError

    # The step

    def viewed(self, stack: Matrices) -> Matrices:
        """The weights, the gradient or the momentum, as the step sees that memory."""
        return stack

    def operands(self, points: Matrices, gradient: Matrices) -> tuple[Matrices, Matrices]:
        """The two as the methods below take them. Work that those share is done here, once."""
        return points, gradient

    def size_count(self, rows: int, columns: int) -> int:
        """How many sizes the next two methods give each matrix: one for each row, or one in all."""
        return rows

    @abstractmethod
    def tangent_sizes(self, points: Matrices, vectors: Matrices, step: Count) -> Tensor:
        """The size of a typical entry of a momentum's tangent part: (count, `size_count`).

        It is about σ for noise of deviation σ. An estimate may vary with `step`, so that its errors
        average out.
        """

    def gradient_sizes(self, points: Matrices, gradient: Matrices, step: Count) -> Tensor:
        """The same for a gradient. It differs where the momentum is held as coordinates."""
        return self.tangent_sizes(points, gradient, step)

    def moving(self, points: Matrices, gradient: Matrices, step: Count, rounding: float) -> Tensor:
        """1 for each point whose gradient has a tangent part beyond this share of it, else 0."""
        tangent_squares = widen(self.gradient_sizes(points, gradient, step)).square().mean(1)
        whole_squares = gradient.inner(gradient)[:, 0] / (points.rows * points.columns)
        return (tangent_squares > rounding**2 * whole_squares).to(points.like.dtype.to_real())

    def fuses(self, plan: Plan) -> bool:
        """Whether the kernel that moves along all its blocks, or cells, can update the momentum.

        Its blocks may then get a direction that is still pending.
        """
        return False

    def update_momentum(self, points: Matrices, direction: Direction, plan: Plan) -> Direction:
        """Take the gradient into the momentum, in place, and return what is to be followed."""
        return direction.updated(points.kernels.mix(direction))

    @abstractmethod
    def blocks(self, points: Matrices, direction: Direction, plan: Plan) -> Blocks:
        """The direction's tangent part at these points, split into blocks."""

    # The maps. Their points are in float64 at radius 1, along the last axis or the last two, and
    # they broadcast. Each formula is a smooth function of squared lengths, so that its derivatives
    # are right where two points meet.

    @classmethod
    def has_maps(cls) -> bool:
        """Whether it overrides the next four methods."""
        return cls.logmap is not Manifold.logmap

    def distance(self, x: Tensor, y: Tensor) -> Tensor:
        """The length of the shortest path."""
        raise NotImplementedError

    def expmap(self, x: Tensor, u: Tensor) -> Tensor:
        """Where the geodesic with the velocity u arrives. It ignores u's normal part."""
        raise NotImplementedError

    def logmap(self, x: Tensor, y: Tensor) -> Tensor:
        """The velocity with which the shortest geodesic from x arrives at y."""
        raise NotImplementedError

    def features(self, x: Tensor, u: Tensor) -> Tensor:
        """A tangent as real numbers along the last axis, whose length is the tangent's."""
        raise NotImplementedError

    def check_points(self, name: str, points: Tensor, dtype: torch.dtype) -> None:  # noqa: B027
        """Refuse what stands for no point. The user gave it in this type."""

    def exact(self, points: Tensor, dtype: torch.dtype) -> Tensor:
        """Checked points without the rounding of this type, if the formulas would magnify it."""
        return points

    def check_path(self, x: Tensor, y: Tensor, dtype: torch.dtype) -> None:  # noqa: B027
        """Refuse points between which no single path is the shortest."""

    def before_rounding(self, points: Tensor, dtype: torch.dtype) -> Tensor:
        """Points that will still be on the manifold once they are rounded to this type."""
        return points

    def resolution(self, x: Tensor) -> Tensor | float:
        """How far apart neighbouring points of float64 lie at x, if that can exceed 1e-5."""
        return 0.0

    def centre(self, points: Tensor, weights: Tensor) -> Tensor:
        """A first guess at the mean along the first axis. The weights have as many axes."""
        return (points * weights).sum(0)

    def pull(self, x: Tensor, points: Tensor, weights: Tensor) -> tuple[Tensor, Tensor]:
        """A tangent at x towards the points' mean, and its coordinates in an orthonormal frame."""
        total = (self.logmap(x, points) * weights).sum(0)
        return total, self.features(x.detach(), total.detach())

    def represent(self, mean: Tensor, points: Tensor) -> Tensor:
        """Where several tensors stand for the mean: one that varies smoothly with the points."""
        return mean

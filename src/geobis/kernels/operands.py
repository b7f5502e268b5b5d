"""What the kernels take: plain data, which says nothing of the optimizer that made it."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from geobis.kernels.matrices import Matrices

# A generator's Frobenius norm is capped here. Past it even a float64 solve loses orthogonality.
GENERATOR_CAP = 1e3
# Up to this norm a float32 retraction keeps orthogonality. Larger steps are taken in float64.
SINGLE_PRECISION_NORM = 16.0
# The fused kernel takes cells of up to this many rows. Larger ones are turned by library calls.
LARGEST_SMALL_CELL = 128

#: Adds a tensor up over the processes that share some matrices.
AllReduce = Callable[[Tensor], Tensor]


class Mix(NamedTuple):
    """The sum `momentum`·M + `gradient`·G. Each weight is a number, or has one for each matrix."""

    momentum: Any
    gradient: Any
    #: If given, each matrix takes its share of the two weights above, and the rest of `other`'s.
    other: "Mix | None" = None
    shares: Tensor | None = None

    def weights(self) -> tuple[Any, Any]:
        """The weights of the momentum and of the gradient, with any shares worked in."""
        if self.other is None or self.shares is None:
            return self.momentum, self.gradient
        momentum = self.other.momentum + self.shares * (self.momentum - self.other.momentum)
        gradient = self.other.gradient + self.shares * (self.gradient - self.other.gradient)
        return momentum, gradient


JUST_MOMENTUM = Mix(1.0, 0.0)
JUST_GRADIENT = Mix(0.0, 1.0)


class Direction(NamedTuple):
    """What a rule asks of a step: descend along the tangent part of `followed`, over `scales`.

    It describes the momentum's update without doing it, so that a fused kernel can do that while
    the rows are in cache. Until someone has, the direction is `pending`. Its stacks are all stored
    as the points are, transposed or not.
    """

    gradient: Matrices
    momentum: Matrices | None = None
    followed: Mix = JUST_GRADIENT
    #: The new momentum. If this is `followed` itself, one array holds both. They have equal shares.
    stored: Mix = JUST_MOMENTUM
    #: What is carried along with the points when they move. Any momentum is among them.
    carried: Sequence[Matrices] = ()
    #: The guard's verdict, if it is still on the device. When it is false, nothing may be written.
    healthy: Tensor | None = None
    #: Positive divisors, with the shape and the units of `Manifold.tangent_sizes`.
    scales: Tensor | None = None
    #: Follow the matrix sign, of the whole or of each cell. A step size is then a relative change.
    signed: bool = False
    #: For a sign: 1 for each point that is to move, and 0 for the others.
    moving: Tensor | None = None
    #: The smoothed size of each followed row, if blocks are to be scored by proxy.
    proxy_sizes: Tensor | None = None
    pending: bool = True

    def updated(self, followed: Matrices) -> "Direction":
        """The same direction, once the momentum has been updated and `followed` computed."""
        return self._replace(
            gradient=followed,
            momentum=None,
            followed=JUST_GRADIENT,
            stored=JUST_MOMENTUM,
            pending=False,
        )

    def divisors(self, points: Matrices, unscaled: float, power: int = 1) -> Tensor:
        """For each row, its scale, or `unscaled` if there is none, times a power of its radius.

        A weight is its radius times its point, so the point takes a step that is so much shorter.
        """
        scales = self.scales
        if scales is None:
            real = points.like.dtype.to_real()
            scales = torch.full(points.shape[:2], unscaled, dtype=real, device=points.like.device)
        if points.radii is None:
            return scales
        return (scales * points.radii**power).clamp_(min=torch.finfo(scales.dtype).tiny)


class CellStep(NamedTuple):
    """One turn of every cell of rows, in place: X ← RX, and the same for all that is carried.

    R is the retraction of −step_size·weight·Ω, with Ω_ij = (F_i·X_j − X_i·F_j) / hypot(s_i, s_j).
    F is what the direction follows, and s are the `scales` given here. If `signed`, Ω's sign stands
    for Ω. X is what the points hold, whatever their radii.
    """

    points: Matrices
    direction: Direction
    scales: Tensor
    #: Each matrix's rows. Of c cells, cell k is `order[:, k·d//c : (k+1)·d//c]`.
    order: Tensor
    cells: int
    #: The sampling weight of a pair, and the step size: one for all matrices, or one for each.
    weight: float | Tensor
    step_size: float | Tensor
    retraction: str
    signed: bool = False
    #: Shards use this to add up or to weight the products F_i·X_j, before they are solved. Those
    #: have the shape (count, cells, cell_size, cell_size).
    on_products: Callable[[Tensor], Tensor] | None = None

    @property
    def cell_size(self) -> int:
        """The number of rows in the largest cell."""
        return math.ceil(self.points.rows / self.cells)


class RowSpace(Protocol):
    """What the kernels use of a `TableManifold`, which says what each of these is."""

    @property
    def kernel_name(self) -> str: ...

    def limits(self, dtype: torch.dtype) -> tuple[float, float]: ...

    def coordinates(self, frame: Tensor, gradient: Tensor) -> Tensor: ...

    def tangent(self, frame: Tensor, coordinates: Tensor) -> Tensor: ...

    def retract(
        self, point: Tensor, tangent: Tensor, step_sizes: float | Tensor, retraction: str
    ) -> Tensor: ...


class RowStep(NamedTuple):
    """One step of every row of a table, in place, along a direction that is still pending.

    The gradient is Euclidean, and the kernel takes its coordinates. It keeps the momentum tangent.
    If the table has radii, both belong to the points at radius 1.
    """

    space: RowSpace
    points: Matrices
    direction: Direction
    scales: Tensor
    step_size: float
    retraction: str


def gated(healthy: Tensor | None, new: Tensor, old: Tensor | float) -> Tensor:
    """`new`, or `old` if the guard's verdict is on the device and is false."""
    return new if healthy is None else torch.where(healthy, new, old)

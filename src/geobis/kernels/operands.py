"""What the kernels take: plain data, which says nothing of the optimizer that made it."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from geobis.kernels.matrices import Matrices

# A generator's Frobenius norm is capped here. Past it even a float64 solve loses orthogonality.
GENERATOR_CAP = 1e3
# Up to this norm a float32 retraction keeps orthogonality. Larger steps are taken in float64.
SINGLE_PRECISION_NORM = 16.0
# Larger cells are turned by library calls, in the matrix's own precision where that is safe.
LARGEST_SMALL_CELL = 128
LIMITED_DEVICES = ("mps",)


class Mix(NamedTuple):
    """The weights of the momentum and of the gradient in a sum: tensors, in a CUDA graph."""

    momentum: Any
    gradient: Any
    #: If given, each matrix takes its own share of the weights above, and the rest of these.
    other: "Mix | None" = None
    shares: Tensor | None = None

    def weights(self) -> tuple[Any, Any]:
        """The two, as numbers or with one for each matrix."""
        if self.other is None or self.shares is None:
            return self[:2]
        old, new = (
            b + self.shares * (a - b) for a, b in zip(self[:2], self.other[:2], strict=True)
        )
        return old, new


JUST_MOMENTUM, JUST_GRADIENT = Mix(1.0, 0.0), Mix(0.0, 1.0)


class Blend(NamedTuple):
    """The step follows one mix of momentum and gradient, and another becomes the new momentum.

    The kernel that takes it does that update, while the rows are in cache. So it is taken once.
    Its stacks are all stored alike: as the points are, transposed or not.
    """

    gradient: Matrices
    momentum: Matrices | None = None
    followed: Mix = JUST_GRADIENT
    #: If this is `followed` itself, one array can hold both. Any shares are those of `followed`.
    stored: Mix = JUST_MOMENTUM
    #: What moves along with the points, after the update. Any momentum is among them.
    carried: Sequence[Matrices] = ()
    #: If this flag on the device is given and false, nothing may be written.
    healthy: Tensor | None = None

    def settled(self, followed: Matrices) -> "Blend":
        """What is left to do once `Backend.mix` has given this."""
        return Blend(followed, carried=self.carried, healthy=self.healthy)


#: Where shards meet. It takes some sums over a shard's entries, and returns those to go on with.
Seam = Callable[[Tensor], Tensor]


class CellStep(NamedTuple):
    """One turn of every cell of rows, in place: X ← RX, and the same for all that is carried.

    R is the retraction of −step_size·weight·Ω, with Ω_ij = (F_i·X_j − X_i·F_j) / hypot(s_i, s_j)
    for what the blend follows, F, and the row scales s. If `signed`, Ω's sign stands for Ω. X is
    what the points hold, whatever their radii.
    """

    points: Matrices
    blend: Blend
    scales: Tensor
    #: Each matrix's rows. Of c cells, cell k is `order[:, k·d//c : (k+1)·d//c]`.
    order: Tensor
    cells: int
    #: The sampling weight of a pair, for all matrices or for each.
    weight: float | Tensor
    #: Also for all or for each.
    step_size: float | Tensor
    retraction: str
    signed: bool = False
    #: It takes the products F_i·X_j, of shape (count, cells, cell_size, cell_size).
    seam: Seam | None = None

    @property
    def cell_size(self) -> int:
        """The rows in the largest cell."""
        return -(-self.points.rows // self.cells)


class RowSpace(Protocol):
    """A manifold of vectors, with its formulas in PyTorch. A backend may know them by its name."""

    @property
    def name(self) -> str: ...

    def limits(self, dtype: torch.dtype) -> tuple[float, float]:
        """The longest step, and the bound on a row's norm."""

    def in_frame(self, point: Tensor, gradient: Tensor) -> Tensor:
        """The Riemannian gradient's coordinates, in an orthonormal frame at each row."""

    def tangent(self, point: Tensor, coordinates: Tensor) -> Tensor:
        """The part of some averaged coordinates that is tangent now."""

    def descend(
        self, point: Tensor, tangent: Tensor, step_sizes: float | Tensor, retraction: str
    ) -> Tensor:
        """Where each row arrives along −step_sizes·tangent."""


class RowStep(NamedTuple):
    """One step of every row, in place, along the tangent part of what is followed, over its scale.

    The blend's gradient is Euclidean, and is put in the frame first. The momentum is kept tangent.
    Both are those of the points, whose multiples the table holds if it has radii.
    """

    space: RowSpace
    points: Matrices
    blend: Blend
    scales: Tensor
    step_size: float
    retraction: str


def gated(healthy: Tensor | None, new: Tensor, old: Tensor | float) -> Tensor:
    """`new`, unless the flag `healthy`, which may live on a device, is false."""
    return new if healthy is None else torch.where(healthy, new, old)


def is_limited(tensor: Tensor) -> bool:
    """Whether its device lacks float64 and most decompositions, as Apple's MPS does."""
    return tensor.device.type in LIMITED_DEVICES


def precise(like: Tensor) -> torch.dtype:
    """The widest real type on this tensor's device."""
    return torch.float32 if is_limited(like) else torch.float64


def widen(tensor: Tensor) -> Tensor:
    """The tensor, real or complex, at the highest precision of its device."""
    return tensor.to(torch.promote_types(tensor.dtype, precise(tensor)))


def decomposed(function: Callable[[Tensor], Tensor], matrices: Tensor) -> Tensor:
    """The result of a decomposition, computed on the host if the matrices' device cannot."""
    if not is_limited(matrices):
        return function(matrices)
    wide = matrices.cpu().to(torch.promote_types(matrices.dtype, torch.float64))
    return function(wide).to(matrices.dtype).to(matrices.device)

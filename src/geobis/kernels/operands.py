"""What the kernels take. Matrices come as contiguous (count, rows, columns) tensors."""

from typing import NamedTuple

import torch
from torch import Tensor

# A generator's Frobenius norm is capped here. Past it even a float64 solve loses orthogonality.
GENERATOR_CAP = 1e3
# Up to this norm a float32 retraction keeps orthogonality. Larger steps are taken in float64.
SINGLE_PRECISION_NORM = 16.0


class Scale(NamedTuple):
    """Divides generator entry (i, j) by hypot(spread_i·lengths_j, spread_j·lengths_i) + offset."""

    spread: Tensor
    lengths: Tensor
    offset: float


class MomentumUpdate(NamedTuple):
    """The step follows decay·momentum + gain·gradient, and the momentum moves towards that.

    It becomes lerp(growth·momentum, what is followed, pace), with a `pace` for all matrices or for
    each. At a pace of 1 this is the usual momentum.
    """

    gradient: Tensor
    decay: float
    gain: float
    pace: float | Tensor = 1.0
    growth: float = 1.0

    @property
    def is_usual(self) -> bool:
        """Whether the momentum simply becomes what is followed, so that one array holds both."""
        return isinstance(self.pace, float) and self.pace == 1


class CellStep(NamedTuple):
    """One partition step of a batch of matrices, in place.

    `order` lists each matrix's rows; with c cells, cell k is `order[:, k·d//c : (k+1)·d//c]`.
    `weight` is the sampling weight of a pair, for all matrices or for each. Without an `update`
    the step follows `momentum` as it is. If `healthy` is given and false, nothing changes.
    """

    point: Tensor
    momentum: Tensor
    scale: Scale
    order: Tensor
    weight: float | Tensor
    step_size: float
    update: MomentumUpdate | None = None
    healthy: Tensor | None = None


def gated(healthy: Tensor | None, new: Tensor, old: Tensor | float) -> Tensor:
    """`new`, unless the flag `healthy`, which may live on a device, is false."""
    return new if healthy is None else torch.where(healthy, new, old)


def precise(like: Tensor) -> torch.dtype:
    """The widest real type on this tensor's device."""
    return torch.float32 if like.device.type == "mps" else torch.float64


def widen(tensor: Tensor) -> Tensor:
    """The tensor, real or complex, at the highest precision of its device."""
    return tensor.to(torch.promote_types(tensor.dtype, precise(tensor)))

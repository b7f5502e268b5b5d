"""The widest type that a device has, and decompositions on a device that lacks them."""

from collections.abc import Callable

import torch
from torch import Tensor

LIMITED_DEVICES = ("mps",)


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

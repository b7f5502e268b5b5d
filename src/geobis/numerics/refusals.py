"""Refusing values inside a differentiable function, however PyTorch is running it."""

from collections.abc import Callable

import torch
from torch import Tensor

from geobis.kernels.transfers import is_capturing


def is_recording() -> bool:
    """Whether operations are being recorded for later, so that no value may be asked for."""
    if torch.compiler.is_compiling() or torch.jit.is_tracing():
        return True
    return is_capturing()


def anywhere(flags: Tensor) -> bool:
    """Whether any is set, also under `torch.func`, where a tensor stands for a whole batch."""
    return not flags.is_meta and bool(torch.func.debug_unwrap(flags).any())


def refuse(flags: Tensor, message: str, error: Callable[[str], Exception] = ValueError) -> None:
    """Raise if any flag is set. A compiled or exported program raises when it runs."""
    if torch.compiler.is_compiling():
        torch._assert_async(~flags.any(), message)
    elif (torch.jit.is_tracing() or not is_recording()) and anywhere(flags):
        raise error(message)

"""The hot loops: `reference` states each in plain PyTorch, and `cpu` and `gpu` make them fast.

Each of the three is a `protocol.Backend`. The fast ones are imported on first use, so importing
geobis loads neither Numba nor Triton.
"""

import warnings
from functools import cache
from importlib.util import find_spec
from typing import TYPE_CHECKING

import torch
from torch import Tensor

if TYPE_CHECKING:
    from geobis.kernels.protocol import Backend

HALF_TYPES = (torch.float16, torch.bfloat16)


def working_type(dtype: torch.dtype) -> torch.dtype:
    """The type in which a tensor of this type is stepped."""
    return torch.float32 if dtype in HALF_TYPES else dtype


@cache
def _select(device: torch.device, dtype: torch.dtype) -> "Backend":
    from geobis.kernels import reference

    dtype = working_type(dtype)
    if device.type == "cpu" and dtype in (torch.float32, torch.float64):
        import numba

        # The kernels are written in intrinsics, which exist only when compiled.
        if not numba.config.DISABLE_JIT:
            from geobis.kernels import cpu

            return cpu
    if device.type == "cuda" and dtype == torch.float32 and find_spec("triton"):
        # Triton needs a C compiler and a recent GPU, and finds out only when it launches.
        try:
            from geobis.kernels import gpu

            gpu.row_sizes(torch.ones(1, 1, device=device, dtype=torch.float32))
        except Exception as error:
            message = f"geobis uses plain PyTorch on {device}, which is slower. Triton: {error}"
            warnings.warn(message, RuntimeWarning, stacklevel=1)
        else:
            return gpu
    return reference


def backend(tensor: Tensor) -> "Backend":
    """The kernels that suit this tensor's device and type."""
    return _select(tensor.device, tensor.dtype)

"""The hot loops: `reference` states each in plain PyTorch, and `cpu` and `gpu` make them fast.

Each of the three is a `protocol.Backend`. The fast ones are imported on first use, so importing
geobis loads neither Numba nor Triton. `gpu` is reached only through `fallback`.
"""

import os
from functools import cache
from typing import TYPE_CHECKING

import torch
from torch import Tensor

if TYPE_CHECKING:
    from geobis.kernels.protocol import Backend

HALF_TYPES = (torch.float16, torch.bfloat16)
HOST_DEVICES = ("cpu", "meta")
# Triton has no compiler for earlier NVIDIA cards than Volta.
LEAST_CAPABILITY = (7, 0)


def is_accelerated(tensor: Tensor) -> bool:
    """Whether its device works through a queue, so that launches and waits are what costs."""
    return tensor.device.type not in HOST_DEVICES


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
    return _on_gpu(device) if device.type == "cuda" and dtype == torch.float32 else reference


@cache
def _on_gpu(device: torch.device) -> "Backend":
    from geobis.kernels.fallback import WithFallback
    from geobis.kernels.trials import described

    kernels = WithFallback(device)
    if os.environ.get("GEOBIS_TRITON") == "0":
        kernels.reason = "as GEOBIS_TRITON=0 asks"
        return kernels
    try:
        from geobis.kernels import gpu

        if not torch.version.hip and torch.cuda.get_device_capability(device) < LEAST_CAPABILITY:
            raise RuntimeError("the GPU is too old")
        kernels.fast = gpu
    except Exception as error:
        kernels.warn(f"in place of Triton ({described(error)})")
    return kernels


def backend(tensor: Tensor) -> "Backend":
    """The kernels that suit this tensor's device and type."""
    return _select(tensor.device, tensor.dtype)

"""The hot loops: `reference` states each in plain PyTorch, and `cpu` and `gpu` make them fast.

The three modules offer the same functions. The fast ones are imported on first use, so importing
geobis loads neither Numba nor Triton.
"""

import importlib
import warnings
from functools import cache
from importlib.util import find_spec
from typing import Any

import torch
from torch import Tensor


def _triton_launches() -> bool:
    # Triton needs a C compiler and a recent GPU, and finds out only when it launches.
    try:
        importlib.import_module("geobis.kernels.gpu").row_sizes(
            torch.ones(1, 1, device="cuda", dtype=torch.float32)
        )
    except Exception as error:
        message = f"geobis uses plain PyTorch on CUDA, which is slower. Triton failed: {error}"
        warnings.warn(message, RuntimeWarning, stacklevel=1)
        return False
    return True


@cache
def _select(device_type: str, dtype: torch.dtype) -> Any:
    name = "reference"
    if device_type == "cpu" and dtype in (torch.float32, torch.float64):
        name = "cpu"
    elif device_type == "cuda" and dtype == torch.float32 and find_spec("triton"):
        name = "gpu" if _triton_launches() else name
    return importlib.import_module(f"geobis.kernels.{name}")


def backend(tensor: Tensor) -> Any:
    """The module whose kernels suit this tensor's device and type."""
    return _select(tensor.device.type, tensor.dtype)

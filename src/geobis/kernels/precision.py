"""Turning off the shortcuts that spoil orthogonality: autocast, and TF32 or bfloat16 products."""

import threading
from functools import cache
from typing import Any

import torch

from geobis.kernels.interrupts import uninterrupted

_PRODUCTS: list[Any] = [torch.backends.cuda.matmul, torch.backends.mkldnn.matmul]  # type: ignore[attr-defined]
_lock = threading.Lock()
# The products' precision is global, so it is restored only when the last thread leaves.
_holders = 0
_lowered: list[tuple[str, list[str]]] = []


@cache
def _device_types() -> list[str]:
    accelerator = torch.accelerator.current_accelerator()
    kinds = ["cpu"] if accelerator is None else ["cpu", accelerator.type]
    return list(filter(torch.amp.is_autocast_available, kinds))


def _products_are_lowered() -> bool:
    return any(settings.fp32_precision not in ("none", "ieee") for settings in _PRODUCTS)


def is_lowered() -> bool:
    """Whether any of the shortcuts is on."""
    return _products_are_lowered() or any(map(torch.is_autocast_enabled, _device_types()))


def _raise_precision() -> None:
    precisions = [settings.fp32_precision for settings in _PRODUCTS]
    for settings in _PRODUCTS:
        settings.fp32_precision = "ieee"
    # TunableOp still reads the older switch, and PyTorch refuses that while the two disagree.
    _lowered.append((torch.get_float32_matmul_precision(), precisions))
    torch.set_float32_matmul_precision("highest")


def _restore_precision() -> None:
    older, precisions = _lowered.pop()
    torch.set_float32_matmul_precision(older)
    for settings, precision in zip(_PRODUCTS, precisions, strict=True):
        # A value that was only inherited must go on following the global setting.
        settings.fp32_precision = "none"
        if settings.fp32_precision != precision:
            settings.fp32_precision = precision


class full_precision(uninterrupted):
    """Run float32 operations in float32, and to their end."""

    _gradients = True

    def __enter__(self) -> None:
        global _holders
        super().__enter__()
        self._recorded = torch.is_grad_enabled()
        self._modes: list[Any] = []
        for kind in filter(torch.is_autocast_enabled, _device_types()):
            self._modes.append(torch.autocast(kind, enabled=False))
        if not self._gradients and torch.is_inference_mode_enabled():
            self._modes.append(torch.inference_mode(False))
        for mode in self._modes:
            mode.__enter__()
        torch.set_grad_enabled(self._recorded and self._gradients)
        with _lock:
            _holders += 1
            if _products_are_lowered():
                _raise_precision()

    def __exit__(self, *_: object) -> None:
        global _holders
        with _lock:
            _holders -= 1
            while _lowered and not _holders:
                _restore_precision()
        for mode in reversed(self._modes):
            mode.__exit__(None, None, None)
        torch.set_grad_enabled(self._recorded)
        super().__exit__()


class stepping(full_precision):
    """The same with no autograd, and outside inference mode, which would spoil new state."""

    _gradients = False


@cache
def rough_type(device: torch.device, dtype: torch.dtype) -> torch.dtype:
    """The quickest type for the products of whitening: bfloat16 in hardware."""
    if device.type == "cuda":
        quick = torch.cuda.is_bf16_supported(including_emulation=False)
    else:
        quick = device.type == "cpu" and torch.cpu._is_avx512_bf16_supported()
    return torch.bfloat16 if quick and dtype is torch.float32 else dtype

"""Turning off the shortcuts that spoil orthogonality: autocast, and TF32 or bfloat16 products."""

import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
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
    if not _products_are_lowered():
        return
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


@contextmanager
def full_precision() -> Iterator[None]:
    """Run float32 operations in float32, and to their end."""
    global _holders
    with uninterrupted(), ExitStack() as casts:
        for kind in filter(torch.is_autocast_enabled, _device_types()):
            casts.enter_context(torch.autocast(kind, enabled=False))
        with _lock:
            _holders += 1
            _raise_precision()
        try:
            yield
        finally:
            with _lock:
                _holders -= 1
                while _lowered and not _holders:
                    _restore_precision()

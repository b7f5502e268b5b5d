"""Turning off the shortcuts that spoil orthogonality: autocast, and TF32 or bfloat16 products."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import torch

_lock = threading.Lock()
# The products' precision is global, so it is restored only when the last thread leaves.
_holders = 0
_lowered: list[tuple[Any, str]] = []


@contextmanager
def full_precision(device_type: str) -> Iterator[None]:
    """Run float32 operations on this kind of device in float32."""
    global _holders
    with _lock:
        _holders += 1
        for settings in (torch.backends.cuda.matmul, torch.backends.mkldnn.matmul):  # type: ignore[attr-defined]
            if settings.fp32_precision not in ("none", "ieee"):
                _lowered.append((settings, settings.fp32_precision))
                settings.fp32_precision = "ieee"
    casting = device_type != "meta" and torch.is_autocast_enabled(device_type)
    try:
        with torch.autocast(device_type, enabled=False) if casting else nullcontext():
            yield
    finally:
        with _lock:
            _holders -= 1
            while _lowered and not _holders:
                settings, precision = _lowered.pop()
                # A value that was only inherited must go on following the global setting.
                settings.fp32_precision = "none"
                if settings.fp32_precision != precision:
                    settings.fp32_precision = precision

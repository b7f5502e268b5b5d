"""Getting a few numbers to and from a device, without waiting for it."""

from collections.abc import Callable, Sequence
from functools import cache, wraps
from typing import Any

import torch
from torch import Tensor


def is_capturing() -> bool:
    """Whether operations are going into a CUDA graph."""
    return torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()


def current_stream(device: torch.device) -> object:
    """A key for a cache that evicts, since a tensor may be freed while another stream reads it."""
    return torch.cuda.current_stream(device) if device.type == "cuda" else None


def lasting(make: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """Cache a constant tensor, ready for any stream. A CUDA graph keeps it, so none is evicted."""

    @cache
    @wraps(make)
    def finished(*arguments: Any) -> Tensor:
        tensor = make(*arguments)
        if tensor.is_cuda and not is_capturing():
            torch.cuda.current_stream(tensor.device).synchronize()
        return tensor

    return finished


def upload(
    numbers: Sequence[float], device: torch.device, dtype: torch.dtype = torch.int64
) -> Tensor:
    """The numbers, in new memory there."""
    if is_capturing():
        # A replayed copy would read host memory that is long gone. A launch keeps its arguments.
        table = torch.zeros(len(numbers), dtype=dtype, device=device)
        torch._foreach_add_(table.unbind(), list(numbers))
        return table
    pinned = device.type == "cuda"
    table = torch.tensor(numbers, dtype=dtype, device="cpu", pin_memory=pinned)
    return table.to(device, non_blocking=pinned)


class Download:
    """A vector on its way to the host."""

    def __init__(self, values: Tensor) -> None:
        self._values = values
        self._arrival = None
        if values.is_cuda:
            self._values = values.to("cpu", non_blocking=True)
            self._arrival = torch.cuda.current_stream(values.device).record_event()

    def read(self) -> list[float]:
        """Its numbers. This waits for them alone, and not for the work that was queued since."""
        if self._arrival is not None:
            self._arrival.synchronize()
        return self._values.to("cpu", torch.float64).numpy().tolist()

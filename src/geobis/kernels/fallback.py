"""A GPU's backend: each fast kernel where it has passed a trial on this device, or else its twin.

A kernel's *twin* is its plain PyTorch version in `reference`. A fast kernel writes to its operands
only in its last launch. So if it raises, the twin can start from the beginning, and the step is
still completed.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from geobis.kernels import reference, trials
from geobis.kernels.interrupts import warn_when_whole
from geobis.kernels.precision import stepping
from geobis.kernels.transfers import is_capturing
from geobis.kernels.variants import VARIANTS, Variant


class WithFallback:
    """A `protocol.Backend`. If `fast` is None, it runs only the twins."""

    ASYNCHRONOUS = True

    def __init__(self, device: torch.device, fast: Any = None) -> None:
        self.device = device
        self.fast = fast
        #: For each variant of a kernel that has been tried, what is wrong with it, or None.
        self.faults: dict[tuple[str, Variant], str | None] = {}
        #: Where the twins first took over, and why.
        self.reason = ""

    def __getattr__(self, name: str) -> Callable[..., Any]:
        twin = getattr(reference, name)
        return partial(self._call, name) if name in VARIANTS and self.fast else twin

    def _call(self, name: str, *arguments: Any, **keywords: Any) -> Any:
        key = name, VARIANTS[name](*arguments, **keywords)
        # A trial waits for the device, and loads a kernel. The capture of a CUDA graph allows
        # neither.
        if key not in self.faults and not is_capturing():
            with stepping():
                self._note(key, trials.fault(self.fast, *key, self.device))
        if self.faults.get(key, "untried") is None:
            try:
                return getattr(self.fast, name)(*arguments, **keywords)
            except torch.OutOfMemoryError:
                # The twin would need even more memory.
                raise
            except Exception as error:
                self._note(key, trials.described(error))
        return getattr(reference, name)(*arguments, **keywords)

    def _note(self, key: tuple[str, Variant], fault: str | None) -> None:
        self.faults[key] = fault
        if fault:
            self.warn(f"in place of the kernel {key[0]}, and any other that fails ({fault})")

    def warn(self, where: str) -> None:
        """Say, the first time only, where the twins take over."""
        if not self.reason:
            self.reason = where
            warn_when_whole(
                f"geobis uses plain PyTorch on {self.device} {where}. The results are the same, "
                f'but slower. geobis.self_test("{self.device}") prints a report.'
            )

"""Keeping the processes of `DistributedDataParallel` on one search."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, distributed, nn


class Replicas:
    """The processes that average these parameters' gradients. Others may have other work."""

    def __init__(self, parameters: Sequence[Tensor]) -> None:
        self._parameters = set(parameters)
        self._groups = list[Any]()
        self._device = parameters[0].device

    @contextmanager
    def watching(self) -> Iterator[None]:
        """Find them, by the wrappers that run meanwhile."""
        if not (distributed.is_available() and distributed.is_initialized()):
            yield
            return
        with nn.modules.module.register_module_forward_pre_hook(self._notice):
            yield

    def _notice(self, module: nn.Module, _: object) -> None:
        wraps = isinstance(module, nn.parallel.DistributedDataParallel)
        if wraps and not self._parameters.isdisjoint(module.parameters()):
            self._groups = [module.process_group]

    def mean(self, value: float) -> float:
        """Over the processes."""
        for group in self._groups:
            total = torch.tensor(float(value), dtype=torch.float64, device=self._device)
            distributed.all_reduce(total, group=group)
            value = total.item() / group.size()
        return value

"""Following what other code does to adapters in a run: it may replace them, or draw them anew."""

import warnings
from typing import Any

from torch import Tensor, distributed, nn

from geobis.optim.writes import has_fitting_master
from geobis.recipes.lora.adapters import Adapter
from geobis.recipes.lora.form import new_radius, orthonormalise
from geobis.recipes.muon import Muon


class Upkeep:
    """Hooks for the optimizer's step."""

    def __init__(
        self, model: nn.Module, adapters: list[Adapter], optimizer: Muon, adapter_groups: int
    ) -> None:
        """The optimizer's first `adapter_groups` groups hold the adapters."""
        self._adapters = adapters
        self._adapter_groups = adapter_groups
        trained = {parameter for group in optimizer.param_groups for parameter in group["params"]}
        #: The module and the attribute in which each parameter was found.
        self._homes: dict[Tensor, tuple[nn.Module, str]] = {
            parameter: (module, name)
            for module in model.modules()
            for name, parameter in module.named_parameters(recurse=False)
            if parameter in trained
        }
        #: Each A's version after the last step.
        self._versions: dict[Tensor, int] = {}

    def before_step(self, optimizer: Any, *_: Any) -> None:
        replaced = self._replaced().items()
        self._follow(optimizer, {old: new for old, new in replaced if new.grad is not None})
        for adapter in self._adapters:
            down = adapter.down
            was_reset = not optimizer.state.get(down, {}).get("step")
            if down.grad is not None and (was_reset or self._versions.get(down) != down._version):
                _restore_form(adapter, optimizer)

    def after_loading(self, optimizer: Any) -> None:
        """To resume a half-precision adapter, PEFT has put float32 parameters in its place."""
        replaced = self._replaced()
        self._follow(optimizer, replaced)
        # A wrapper such as DistributedDataParallel may have seen their new type, and rely on it.
        if not (distributed.is_available() and distributed.is_initialized()):
            for old, new in replaced.items():
                new.data = new.data.to(old.dtype)

    def after_step(self, optimizer: Any, *_: Any) -> None:
        self._versions = {adapter.down: adapter.down._version for adapter in self._adapters}
        groups = optimizer.param_groups[: self._adapter_groups]
        if all(parameter.grad is None for group in groups for parameter in group["params"]):
            warnings.warn(
                "geobis: no adapter has a gradient, so this step trained nothing of them. Build "
                "the optimizer after switching adapters.",
                RuntimeWarning,
                stacklevel=3,
            )

    def _replaced(self) -> dict[Tensor, Tensor]:
        """For each parameter that the model no longer holds, the one in its place."""
        found = {old: getattr(*home, None) for old, home in self._homes.items() if old.grad is None}
        return {
            old: new
            for old, new in found.items()
            if isinstance(new, nn.Parameter) and new is not old and new.shape == old.shape
        }

    def _follow(self, optimizer: Any, replaced: dict[Tensor, Tensor]) -> None:
        if not replaced:
            return
        for old, new in replaced.items():
            self._homes[new] = self._homes.pop(old)
            if old in optimizer.state:
                optimizer.state[new] = optimizer.state.pop(old)
        for group in optimizer.param_groups:
            group["params"] = [replaced.get(each, each) for each in group["params"]]
        self._adapters = [
            each._replace(
                down=replaced.get(each.down, each.down), up=replaced.get(each.up, each.up)
            )
            for each in self._adapters
        ]


def _restore_form(adapter: Adapter, optimizer: Muon) -> None:
    """If A was drawn anew, as ReLoRA does, give it its form again, and forget the moments."""
    if has_fitting_master(adapter.down, optimizer.state.get(adapter.down, {})):
        return
    if (radius := new_radius(adapter)) is not None:
        orthonormalise(adapter, radius)
        optimizer.reset(adapter.down)
        optimizer.reset(adapter.up)

"""A step inside a CUDA graph. Its replays run no Python, so the device counts them."""

import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from geobis.optim.cache import StepCache
from geobis.optim.guard import MOST_SKIPS, obeys_flag
from geobis.optim.inputs import StepInputs
from geobis.optim.weights import States, Weight


class Replays:
    """The steps taken since the first capture, and how many of them the host has counted."""

    def __init__(self) -> None:
        #: Whether a device has ever decided if a step was taken.
        self.counts_on_device = False
        self._taken: Tensor | None = None
        self._counted = 0
        #: The replays that were skipped since the last good one.
        self._skipped: Tensor | None = None
        #: The parameters of the last ordinary step, and those of the graphs.
        self._warm: set[Tensor] = set()
        self._captured: set[Tensor] = set()
        #: The graphs read these caches' tensors, so they must stay alive.
        self._caches: list[StepCache] = []

    def begin_capture(self, cache: StepCache, groups: Sequence[Mapping[str, Any]]) -> Tensor:
        """How far this step is beyond the host's step counts. It raises if no graph can hold it."""
        _check_replayable(cache.weights)
        stepped = {weight.parameter for weight in cache.weights}
        if stepped != self._warm or (self._captured and stepped != self._captured):
            raise RuntimeError(
                "Take an ordinary optimizer.step() before capturing one in a CUDA graph, so that "
                "the state exists. It and every graph must give gradients to the same parameters."
            )
        if any("initial_lr" in group and not isinstance(group["lr"], Tensor) for group in groups):
            warnings.warn(
                "A group's lr is a float, so replays of this CUDA graph will not follow its "
                "scheduler. Make each group's lr a float32 tensor on the GPU.",
                RuntimeWarning,
                stacklevel=1,
            )
        assert self._taken is not None
        self._captured = self._warm
        self._caches.append(cache)
        return self._taken + (1 - self._counted)

    def count(self, weights: Sequence[Weight], inputs: StepInputs) -> None:
        """Note a step of these weights, whether it was captured or ordinary."""
        healthy = inputs.healthy
        self.counts_on_device = True
        if self._captured and self._taken is not None:
            self._taken += 1 if healthy is None else healthy
        if inputs.elapsed is not None:
            assert self._skipped is not None
            assert healthy is not None
            self._skipped.add_(1).mul_(~healthy)
            # The host never hears of a replay, so only the device can end a run that is dead.
            message = f"geobis skipped {MOST_SKIPS} steps in a row: a gradient is NaN or infinite."
            torch._assert_async(self._skipped < MOST_SKIPS, message)
            return
        self._warm = {weight.parameter for weight in weights}
        if self._captured and self._taken is not None:
            self._counted = int(self._taken)
        elif healthy is not None and (self._taken is None or self._taken.device != healthy.device):
            # If they were made during a capture, each replay would zero them.
            self._taken = healthy.new_zeros((), dtype=torch.float64)
            self._skipped = healthy.new_zeros((), dtype=torch.int64)

    def settle(self, states: States) -> int:
        """Add the replays to the step counts that the host keeps, and say how many there were."""
        if not self._captured or self._taken is None:
            return 0
        replays = int(self._taken) - self._counted
        self._counted += replays
        for parameter in self._captured:
            if isinstance(states[parameter].get("step"), int):
                states[parameter]["step"] += replays
        return replays

    def cool(self) -> None:
        """Note that some state is gone, so that the next step cannot be captured."""
        self._warm = set()


def _check_replayable(weights: Sequence[Weight]) -> None:
    for weight in weights:
        replayable = obeys_flag(weight) and all(plan.is_replayable for plan in weight.plans)
        if not replayable or weight.parameter.device != weights[0].parameter.device:
            raise RuntimeError(
                f"{weight.name}: its step cannot be captured in a CUDA graph. That takes "
                "unsharded weights on one GPU, with Cayley cells of at most 128 rows, or under "
                "Muon a fixed norm. Capture the forward and backward passes alone."
            )

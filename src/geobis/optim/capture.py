"""A step inside a CUDA graph. Its replays run no Python, so the device counts them."""

import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from geobis.optim.binding.checks import Checked
from geobis.optim.binding.members import State
from geobis.optim.guard import Clearance


class Replays:
    """The steps taken since the first capture, and how many of them the host has counted."""

    def __init__(self) -> None:
        #: Whether a device has ever decided if a step was taken.
        self.counts_on_device = False
        self._taken: Tensor | None = None
        self._counted = 0
        #: The parameters of the last ordinary step, and those of the graphs.
        self._warm: set[Tensor] = set()
        self._captured: set[Tensor] = set()
        #: Whatever holds tensors that the graphs read.
        self.kept: list[object] = []

    def begin_capture(
        self, members: Sequence[Checked], groups: Sequence[Mapping[str, Any]], signed: bool
    ) -> Tensor:
        """How far this step is beyond the host's step counts, if it can be replayed."""
        for member in members:
            cells = all(each.is_replayable(signed) for each in member.passes)
            if (
                not (cells and member.obeys_flag)
                or member.parameter.device != members[0].parameter.device
            ):
                raise RuntimeError(
                    f"{member.name}: its step cannot be captured in a CUDA graph. That takes "
                    "unsharded weights on one GPU, with Cayley cells of at most 128 rows, or under "
                    "Muon a fixed norm. Capture the forward and backward passes alone."
                )
        stepped = {member.parameter for member in members}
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
        return self._taken + (1 - self._counted)

    def count(self, members: Sequence[Checked], clearance: Clearance) -> None:
        """Note a step, which was captured if the clearance has a count of its own."""
        healthy, self.counts_on_device = clearance.healthy, True
        if self._captured and self._taken is not None:
            self._taken += 1 if healthy is None else healthy
        if clearance.elapsed is not None:
            return
        self._warm = {member.parameter for member in members}
        if self._captured and self._taken is not None:
            self._counted = int(self._taken)
        elif healthy is not None and (self._taken is None or self._taken.device != healthy.device):
            # Made during a capture, it would be zeroed by each replay.
            self._taken = healthy.new_zeros((), dtype=torch.float64)

    def settle(self, states: Mapping[Tensor, State]) -> int:
        """Add the replays to the step counts that the host keeps, and say how many there were."""
        before = self._counted
        if self._captured and self._taken is not None:
            self._counted = int(self._taken)
            for parameter in self._captured:
                if isinstance(states[parameter].get("step"), int):
                    states[parameter]["step"] += self._counted - before
        return self._counted - before

    def cool(self) -> None:
        """Some state is gone, so the next step cannot be captured."""
        self._warm = set()

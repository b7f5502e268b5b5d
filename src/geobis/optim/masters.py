"""The *master* of a half-precision weight: a float32 copy, which the step moves in its place."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from geobis.kernels import HALF_TYPES, backend
from geobis.kernels.matrices import Matrices, is_plain
from geobis.layout import local_part
from geobis.optim.inputs import StepInputs
from geobis.optim.weights import State, Weight
from geobis.optim.writes import Change, has_fitting_master


class Masters:
    """Begins and ends the step of some like, constrained weights."""

    def __init__(
        self, weights: Sequence[Weight], changes: Mapping[Tensor, Change], by_rows: bool = False
    ) -> None:
        """`by_rows` is for one table, of which only the rows of its sparse gradient are stepped."""
        self._by_rows = by_rows
        self._weights = weights
        self._parameters = [weight.parameter for weight in weights]
        self._is_half = self._parameters[0].dtype in HALF_TYPES
        #: What had happened to each weight before the first step. None once that step has begun.
        self._changes: list[Change | None] | None = [changes.get(p) for p in self._parameters]

    def begin(self, inputs: StepInputs) -> None:
        """Count the step, and see that each half-precision weight has a master that fits it."""
        states = [inputs.states[parameter] for parameter in self._parameters]
        for state in states:
            # In a CUDA graph the device counts.
            state["step"] = int(state.get("step", 0)) + (inputs.elapsed is None)

        changes = self._changes
        self._changes = None
        if changes is not None:
            for weight, state, change in zip(self._weights, states, changes, strict=True):
                weight.bring_along(state)
                if not self._is_half:
                    _cast_up(weight, state, change)

        if self._is_half and (any(changes or ()) or not self._still_fit(states, inputs)):
            for weight, state in zip(self._weights, states, strict=True):
                if not has_fitting_master(weight.parameter, state):
                    _make_master(weight, state)
            if inputs.rehearses:
                self._still_fit(states, inputs)

    def _still_fit(self, states: Sequence[State], inputs: StepInputs) -> bool:
        """Whether all masters round to their weights. That also finds a write through `.data`.

        A GPU is not waited for. There a master just takes the entries that were written.
        """
        halves: list[Any] = self._parameters
        masters: list[Any] = [state.get("master") for state in states]
        for half, master in zip(halves, masters, strict=True):
            if master is None or not (
                is_plain(half, half.dtype) and is_plain(master, master.dtype)
            ):
                return False
        if self._by_rows:
            rows = inputs.gradients[halves[0]].indices()[0]
            return torch.equal(masters[0][rows].to(halves[0].dtype), halves[0][rows])

        shape = len(halves), 1, halves[0].numel()
        kernels = backend(halves[0])
        changed = kernels.adopt(Matrices(masters, shape), Matrices(halves, shape))
        if kernels.ASYNCHRONOUS or not changed.any():
            return True
        for master, flags in zip(masters, changed, strict=True):
            if flags.any():
                # It then fits no weight, and is made anew.
                master.fill_(torch.nan)
        return False

    def end(self, inputs: StepInputs) -> None:
        """Round each master into its weight, and tell autograd that the weights have changed."""
        if self._is_half:
            masters = [inputs.states[parameter]["master"] for parameter in self._parameters]
            if self._by_rows:
                (table,) = self._parameters
                rows = inputs.gradients[table].indices()[0]
                rounded = table[rows]
                _round([masters[0][rows]], [rounded])
                table.index_copy_(0, rows, rounded)
            else:
                _round(masters, self._parameters)
        torch.autograd.graph.increment_version(self._parameters)


def _make_master(weight: Weight, state: State) -> None:
    """The nearest point to the weight. It lies where any older master did, for a CUDA graph."""
    master = weight.state_tensor(state, weight.plans[0], "master")
    weight.constraint.project_(master.copy_(weight.parameter), padded=True)


def _cast_up(weight: Weight, state: State, change: Change | None) -> None:
    if change is Change.CAST_UP and not has_fitting_master(weight.parameter, state):
        _make_master(weight, state)
        weight.parameter.copy_(state.pop("master"))
    drop_master(weight.parameter, state)


def drop_master(parameter: Tensor, state: State) -> None:
    """A weight that is no longer of half precision takes the digits that only its master had."""
    if has_fitting_master(parameter, state):
        parameter.copy_(state["master"])
    state.pop("master", None)


def _round(masters: Sequence[Tensor], halves: Sequence[Tensor]) -> None:
    masters = [local_part(master) for master in masters]
    halves = [local_part(half) for half in halves]
    if halves[0].dtype is torch.float16:
        # A weight of fixed norm may gather an entry that float16 cannot hold.
        largest = torch.finfo(torch.float16).max
        torch._foreach_clamp_min_(masters, -largest)
        torch._foreach_clamp_max_(masters, largest)
    if all(is_plain(half, half.dtype) for half in halves):
        torch._foreach_copy_(halves, masters)
        return
    for half, master in zip(halves, masters, strict=True):
        half.copy_(master)

"""The float32 master copy through which a half-precision weight is stepped."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from geobis.geometry.layout import local_part
from geobis.kernels import HALF_TYPES, backend
from geobis.kernels.matrices import Matrices, is_gapless, is_plain
from geobis.optim.binding.checks import Checked
from geobis.optim.binding.members import State
from geobis.optim.guard import Clearance


class Masters:
    """Brings the step counts and the masters of some like, constrained weights up to date."""

    def __init__(self, members: Sequence[Checked]) -> None:
        self._members, self._parameters = members, [each.parameter for each in members]
        self._half, self._fresh = self._parameters[0].dtype in HALF_TYPES, True

    def begin(self, states: Mapping[Tensor, State], clearance: Clearance) -> list[State]:
        """Count a step, unless a CUDA graph does. Returns the weights' states."""
        own = list(map(states.__getitem__, self._parameters))
        for state in own:
            state["step"] = int(state.get("step", 0)) + (clearance.elapsed is None)
        if self._fresh:
            for each, state in zip(self._members, own, strict=True):
                each.member.follow(state)
        if self._fresh or self._half:
            trusted = not self._fresh or all(each.trusted for each in self._members)
            if not (self._half and trusted and adopt_writes(self._parameters, own)):
                for each, state in zip(self._members, own, strict=True):
                    stepped_copy(each, state, self._fresh and each.recast)
                if self._half and clearance.rehearses:
                    adopt_writes(self._parameters, own)
        self._fresh = False
        return own

    def end(self, states: Mapping[Tensor, State]) -> None:
        """Give the weights what their masters now hold, and tell autograd that they changed."""
        if self._half:
            round_masters(self._parameters, list(map(states.__getitem__, self._parameters)))
        torch.autograd.graph.increment_version(self._parameters)


def has_fitting_master(parameter: Tensor, state: State) -> bool:
    """Whether the weight is a rounding of its master, even if it has been cast since."""
    if "master" not in state:
        return False
    master = state["master"].to(parameter.device)
    types = sorted(HALF_TYPES, key=lambda half: half != parameter.dtype)
    # A sharded weight is compared whole, so that every process decides alike.
    return any(torch.equal(master.to(half).to(parameter.dtype), parameter) for half in types)


def adopt_writes(parameters: Sequence[Tensor], states: Sequence[State]) -> bool:
    """Whether the masters of like weights still fit them, found in one pass.

    A write through `.data` is seen here alone. A GPU is not waited for: its master takes the
    rounded entries, and keeps them until the next correction of drift.
    """
    masters = [state.get("master") for state in states]
    for half, master in zip(parameters, masters, strict=True):
        if master is None or not (is_plain(half, half.dtype) and is_plain(master, torch.float32)):
            return False
    shape, kernels = (len(states), 1, parameters[0].numel()), backend(parameters[0])
    changed = kernels.adopt(Matrices(masters, shape), Matrices(parameters, shape))  # type: ignore[arg-type]
    if kernels.ASYNCHRONOUS or not changed.any():
        return True
    for master, flags in zip(masters, changed, strict=True):
        if flags.any() and master is not None:
            # It then fits no weight, and is made anew.
            master.fill_(torch.nan)
    return False


def round_masters(parameters: Sequence[Tensor], states: Sequence[State]) -> None:
    """Write each master to its weight."""
    halves, masters = list(map(local_part, parameters)), [local_part(s["master"]) for s in states]
    if halves[0].dtype is torch.float16:
        # A norm can hold an entry that float16 cannot.
        largest = torch.finfo(torch.float16).max
        torch._foreach_clamp_min_(masters, -largest)
        torch._foreach_clamp_max_(masters, largest)
    if all(is_plain(half, half.dtype) for half in halves):
        torch._foreach_copy_(halves, masters)
        return
    for half, master in zip(halves, masters, strict=True):
        half.copy_(master)


def stepped_copy(member: Checked, state: State, recast: bool) -> Tensor:
    """What the step moves: the master, rebuilt if other weights were loaded, or the weight."""
    parameter, half = member.parameter, member.parameter.dtype in HALF_TYPES
    if half and not member.passes:
        master = state.get("master", parameter).float()
        if master.stride() != parameter.stride() and is_gapless(parameter):
            # A loaded one may come from a model that was stored otherwise.
            master = torch.empty_like(parameter, dtype=master.dtype).copy_(master)
        kept = torch.where(master.to(parameter.dtype) == parameter, master, parameter)
        # In place, since a CUDA graph holds its address.
        state["master"] = master.copy_(kept)
    elif (half or recast) and not has_fitting_master(parameter, state):
        if "master" not in state:
            state["master"] = member.passes[0].for_state(parameter)
        member.passes[0].constraint.project_(state["master"].copy_(parameter), padded=True)
    if half:
        return state["master"]
    if recast or has_fitting_master(parameter, state):
        # The model was cast up, and can now hold the digits that only a master had.
        parameter.copy_(state["master"])
    state.pop("master", None)
    return parameter

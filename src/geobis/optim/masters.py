"""The float32 master copy through which a half-precision weight is stepped."""

from collections.abc import Sequence

import torch
from torch import Tensor

from geobis.geometry.layout import local_part
from geobis.kernels import HALF_TYPES, backend
from geobis.kernels.matrices import Matrices, is_plain, is_wrapper
from geobis.optim.plan.passes import Ready, State


def has_fitting_master(parameter: Tensor, state: State) -> bool:
    """Whether the weight is a rounding of its master, even if it has been cast since."""
    if "master" not in state:
        return False
    master = state["master"].to(parameter.device)
    types = sorted(HALF_TYPES, key=lambda half: half != parameter.dtype)
    # A sharded weight is compared whole, so that every process decides alike.
    return any(torch.equal(master.to(half).to(parameter.dtype), parameter) for half in types)


def ready_masters(members: Sequence[Ready], states: Sequence[State]) -> None:
    """`stepped_copy` for like constrained weights, in one pass if PyTorch saw no write to them."""
    parameters = [member.parameter for member in members]
    trusted = all(m.trusted and "master" in s for m, s in zip(members, states, strict=True))
    if parameters[0].dtype in HALF_TYPES and trusted and not is_wrapper(parameters[0]):
        if members[0].passes[0].turns_small_cells:
            for state in states:
                # A loaded one may be stored transposed.
                state["master"] = state["master"].contiguous()
        shape, kernels = (len(members), 1, parameters[0].numel()), backend(parameters[0])
        masters, halves = (
            Matrices([s["master"] for s in states], shape),
            Matrices(parameters, shape),
        )
        if masters.addresses is not None and halves.addresses is not None:
            # A write through `.data` is seen here alone. A GPU is not waited for: its master keeps
            # the rounded entries, until the next correction of drift.
            changed = kernels.adopt(masters, halves)
            if kernels.ASYNCHRONOUS or not changed.any():
                return
            for state, flags in zip(states, changed, strict=True):
                if flags.any():
                    del state["master"]
    for member, state in zip(members, states, strict=True):
        stepped_copy(member, state)


def round_masters(parameters: Sequence[Tensor], states: Sequence[State]) -> None:
    """Write each master to its weight."""
    halves, masters = list(map(local_part, parameters)), [local_part(s["master"]) for s in states]
    if all(is_plain(half, half.dtype) for half in halves):
        torch._foreach_copy_(halves, masters)
        return
    for half, master in zip(halves, masters, strict=True):
        half.copy_(master)


def stepped_copy(member: Ready, state: State) -> Tensor:
    """What the step moves: the master, rebuilt if other weights were loaded, or the weight."""
    parameter, half = member.parameter, member.parameter.dtype in HALF_TYPES
    if half and not member.passes:
        master = state.get("master", parameter).float()
        kept = torch.where(master.to(parameter.dtype) == parameter, master, parameter)
        # In place, since a CUDA graph holds its address.
        state["master"] = master.copy_(kept)
    elif (half or member.recast) and not has_fitting_master(parameter, state):
        state["master"] = member.passes[0].for_state(parameter).copy_(parameter)
        member.passes[0].constraint.project_(state["master"], padded=True)
    if half:
        return state["master"]
    if member.recast or has_fitting_master(parameter, state):
        # The model was cast up, and can now hold the digits that only a master had.
        parameter.copy_(state["master"])
    state.pop("master", None)
    return parameter

"""The float32 master copy through which a half-precision weight is stepped."""

import torch
from torch import Tensor

from geobis.geometry.layout import HALF_TYPES
from geobis.optim.plan.passes import Ready, State


def has_fitting_master(parameter: Tensor, state: State) -> bool:
    """Whether the weight is a rounding of its master, even if it has been cast since."""
    if "master" not in state:
        return False
    master = state["master"].to(parameter.device)
    types = sorted(HALF_TYPES, key=lambda half: half != parameter.dtype)
    # A sharded weight is compared whole, so that every process decides alike.
    return any(torch.equal(master.to(half).to(parameter.dtype), parameter) for half in types)


def stepped_copy(member: Ready, state: State) -> Tensor:
    """What the step moves: the master, rebuilt if other weights were loaded, or the weight."""
    parameter, half = member.parameter, member.parameter.dtype in HALF_TYPES
    if half and not member.passes:
        master = state.get("master", parameter).float()
        state["master"] = torch.where(master.to(parameter.dtype) == parameter, master, parameter)
    elif (half or member.recast) and not has_fitting_master(parameter, state):
        state["master"] = member.passes[0].layout.zeros_like(parameter).copy_(parameter)
        member.passes[0].constraint.project_(state["master"], padded=True)
    if half:
        return state["master"]
    if member.recast or has_fitting_master(parameter, state):
        # The model was cast up, and can now hold the digits that only a master had.
        parameter.copy_(state["master"])
    state.pop("master", None)
    return parameter

"""The float32 master copy through which a half-precision weight is stepped."""

import torch
from torch import Tensor

from geobis.geometry.constraints import project_but_padding
from geobis.geometry.layout import HALF_TYPES
from geobis.optim.plan.passes import Pass, State


def has_fitting_master(parameter: Tensor, state: State) -> bool:
    """Whether the weight is the rounding of its master, even if it has been cast up since."""
    if "master" not in state:
        return False
    master = state["master"].to(parameter.device)
    types = [parameter.dtype] if parameter.dtype in HALF_TYPES else HALF_TYPES
    # A sharded weight is compared whole, so that every process decides alike.
    return any(torch.equal(master.to(half).to(parameter.dtype), parameter) for half in types)


def stepped_copy(parameter: Tensor, state: State, first: Pass | None) -> Tensor:
    """What the step moves: the master, rebuilt if other weights were loaded, or the weight itself.

    `first` is a constrained weight's first pass.
    """
    if parameter.dtype not in HALF_TYPES:
        if has_fitting_master(parameter, state):
            # The model was cast up, and can now hold the digits that only the master had.
            parameter.copy_(state["master"])
        state.pop("master", None)
        return parameter
    if first is None:
        master = state.get("master", parameter).float()
        state["master"] = torch.where(master.to(parameter.dtype) == parameter, master, parameter)
    elif not has_fitting_master(parameter, state):
        layout, state["master"] = first.layout, first.layout.zeros_like(parameter)
        layout.write(state["master"], project_but_padding(first.geometry, layout.read(parameter)))
    return state["master"]

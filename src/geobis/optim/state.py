"""Keeping a parameter's state at the precision of its step, and on its device."""

from typing import Any

from torch import Tensor

from geobis.geometry.layout import working_type
from geobis.optim.plan.passes import SHAPED_LIKE_THE_WEIGHT, State


def restore_value(key: str, value: Any, parameter: Tensor) -> Any:
    """A copy of one saved value, on the parameter's device, at the precision of its step."""
    if not isinstance(value, Tensor):
        return list(value) if isinstance(value, list) else value
    dtype = working_type(parameter.dtype)
    if key not in SHAPED_LIKE_THE_WEIGHT:
        dtype = value.dtype if key == "step" else dtype.to_real()
    return value.detach().to(parameter.device, dtype, copy=True)


def follow(parameter: Tensor, state: State) -> None:
    """Bring the state along if its parameter was cast or moved since the last step."""
    dtype, device = working_type(parameter.dtype), parameter.device
    for key, held in state.items():
        if not isinstance(held, Tensor) or key == "step":
            continue
        wanted = dtype if key in SHAPED_LIKE_THE_WEIGHT else dtype.to_real()
        if held.dtype != wanted or held.device != device or held.is_inference():
            state.update({name: restore_value(name, state[name], parameter) for name in state})
            return

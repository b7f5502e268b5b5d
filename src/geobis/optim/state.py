"""Keeping a parameter's state at the precision of its step, and on its device."""

from functools import cache
from typing import Any

import torch
from torch import Tensor

from geobis.geometry.layout import working_type
from geobis.optim.plan.passes import SHAPED_LIKE_THE_WEIGHT, SIZES, State


@cache
def _types(dtype: torch.dtype) -> dict[str, torch.dtype]:
    """By key. The step count keeps its own type, and so does anything of the user's."""
    working = working_type(dtype)
    return dict.fromkeys(SHAPED_LIKE_THE_WEIGHT, working) | dict.fromkeys(SIZES, working.to_real())


def restore_value(key: str, value: Any, parameter: Tensor) -> Any:
    """A copy of one saved value, on the parameter's device, at the precision of its step."""
    if not isinstance(value, Tensor):
        return list(value) if isinstance(value, list) else value
    return value.detach().to(parameter.device, _types(parameter.dtype).get(key), copy=True)


def follow(parameter: Tensor, state: State) -> None:
    """Bring the state along if its parameter was cast or moved since the last step."""
    types, device = _types(parameter.dtype), parameter.device
    for key, held in state.items():
        if key in types and (
            held.dtype is not types[key] or held.device != device or held.is_inference()
        ):
            state[key] = restore_value(key, held, parameter)

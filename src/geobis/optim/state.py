"""Keeping a parameter's state at the precision of its step, and on its device."""

from typing import Any

import torch
from torch import Tensor

from geobis.geometry.layout import working_type
from geobis.optim.plan.passes import SHAPED_LIKE_THE_WEIGHT, SIZES, State


def _type_for(key: str, parameter: Tensor) -> torch.dtype | None:
    """None for a key that keeps its type: the step count, and any of the user's own."""
    dtype = working_type(parameter.dtype)
    return dtype if key in SHAPED_LIKE_THE_WEIGHT else dtype.to_real() if key in SIZES else None


def restore_value(key: str, value: Any, parameter: Tensor) -> Any:
    """A copy of one saved value, on the parameter's device, at the precision of its step."""
    if not isinstance(value, Tensor):
        return list(value) if isinstance(value, list) else value
    return value.detach().to(parameter.device, _type_for(key, parameter), copy=True)


def follow(parameter: Tensor, state: State) -> None:
    """Bring the state along if its parameter was cast or moved since the last step."""
    for key, held in state.items():
        dtype = _type_for(key, parameter)
        if dtype and (
            held.dtype != dtype or held.device != parameter.device or held.is_inference()
        ):
            state[key] = restore_value(key, held, parameter)

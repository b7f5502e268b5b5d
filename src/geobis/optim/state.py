"""Keeping a parameter's state at the precision of its step, and on its device."""

from functools import cache
from typing import Any

import torch
from torch import Tensor

from geobis.kernels import working_type
from geobis.optim.plan.passes import SHAPED_LIKE_THE_WEIGHT, SMALL, State, kind_of


@cache
def _type(key: object, dtype: torch.dtype) -> torch.dtype | None:
    """None for the step count, which keeps its own type, and for anything of the user's."""
    if kind_of(key) in SMALL:
        return working_type(dtype).to_real()
    return working_type(dtype) if key in SHAPED_LIKE_THE_WEIGHT else None


def restore_value(key: str, value: Any, parameter: Tensor) -> Any:
    """A copy of one saved value, on the parameter's device, at the precision of its step."""
    if not isinstance(value, Tensor):
        return list(value) if isinstance(value, list) else value
    return value.detach().to(parameter.device, _type(key, parameter.dtype), copy=True)


def follow(parameter: Tensor, state: State) -> None:
    """Bring the state along if its parameter was cast or moved since the last step."""
    dtype, device = parameter.dtype, parameter.device
    for key, held in state.items():
        if (wanted := _type(key, dtype)) and (
            held.dtype is not wanted or held.device != device or held.is_inference()
        ):
            state[key] = restore_value(key, held, parameter)

"""Forgetting the moments of a weight, or of some of its rows."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from geobis.layout import Layout, is_sharded
from geobis.optim.weights import State, Weight


def forget(weight: Weight, state: State) -> None:
    """Make the state that of a weight that has never stepped. Checkpoints still find its keys."""
    for key, value in list(state.items()):
        if key == "step" and not isinstance(value, Tensor):
            state[key] = 0
        elif key == "step":
            value.zero_()
        elif key in weight.slots and value.shape != weight.shapes[key]:
            # The weight was resized, and a step makes the state anew.
            state.clear()
            return
        elif key == "reset_step" and not weight.plans:
            del state[key]
        elif key in weight.slots and key != "master":
            weight.slots[key].fill_(value)
        elif str(key).startswith("schedule"):
            del state[key]


def forget_rows(weight: Weight, state: State, rows: Any, names: Iterable[str]) -> None:
    """Zero the moments of these rows, in time that follows their number.

    `names` are those of the rule's slots. The rows of a table or of a free weight then start as a
    fresh optimizer's would.
    """
    parameter = weight.parameter
    is_table = bool(weight.plans) and weight.constraint.manifold.rowwise
    axis = parameter.ndim - 1 if is_table and weight.plans[0].layout.transposed else 0
    indices = _indices(weight, rows, axis)
    held = {key: slot for key, slot in weight.slots.items() if key in state and key != "master"}
    for key, slot in held.items():
        if slot.shape is None and slot.free_shape is None:
            _fill_(state[key], axis, indices, slot.start)
    if not state.get("step"):
        return

    # Young moments are corrected for their bias, and so their age must be known.
    has_ages = "reset_step" in weight.slots
    if has_ages and not weight.plans:
        dtype = weight.type_of("reset_step")
        never = torch.zeros(len(parameter), dtype=dtype, device=parameter.device)
        state.setdefault("reset_step", never).index_fill_(0, indices, float(state["step"]))
    for plan in weight.plans if is_table else ():
        points = _points(plan.layout, parameter, axis, indices)
        keys = [key for key in map(plan.key, names) if key in held and held[key].by_row]
        for key in keys:
            state[key][points] = held[key].start
        if keys and has_ages:
            weight.state_tensor(state, plan, "reset_step")[points] = state["step"]


def _fill_(tensor: Tensor, axis: int, indices: Tensor, value: float) -> None:
    if not is_sharded(tensor):
        tensor.index_fill_(axis, indices, value)
        return
    flat = Layout(1, 1, tensor.numel())
    whole = flat.read(tensor)
    whole.view(tensor.shape).index_fill_(axis, indices, value)
    flat.write(tensor, whole)


def _points(layout: Layout, parameter: Tensor, axis: int, indices: Tensor) -> Any:
    """An index into a (count, rows) array, of the points that lie wholly in these slices."""
    if parameter.shape == (layout.rows, layout.columns):
        return 0, indices
    marks = torch.zeros(parameter.shape, device=parameter.device).index_fill_(axis, indices, 1)
    return layout.read(marks).all(2)


def _indices(weight: Weight, rows: Any, axis: int) -> Tensor:
    """The user's rows, as indices from 0 on the weight's device."""
    parameter = weight.parameter
    length = parameter.shape[axis] if parameter.ndim else 0
    try:
        if not parameter.ndim:
            raise IndexError("it is a scalar")
        if not isinstance(rows, slice):
            rows = torch.as_tensor(rows, device="cpu")
            rows = rows if rows.numel() else rows.long()
        # They are checked on the host, since a GPU would not survive an index out of range.
        return torch.arange(length, device="cpu")[rows].flatten().to(parameter.device)
    except (IndexError, TypeError, ValueError, RuntimeError) as error:
        raise ValueError(
            f"{weight.name}: rows must be indices below {length}, a slice, or a mask of that "
            f"length ({error})."
        ) from None

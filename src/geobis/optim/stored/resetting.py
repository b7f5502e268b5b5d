"""Forgetting the moments of a weight, or of some of its rows."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from geobis.layout import Layout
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
        elif key in weight.slots and key != "master":
            weight.slots[key].fill_(value)
        elif str(key).startswith("schedule"):
            del state[key]


def forget_rows(weight: Weight, state: State, rows: Any, names: Iterable[str]) -> None:
    """Zero the moments of these rows. Those of a table then start as a fresh optimizer's would.

    `names` are those of the rule's slots.
    """
    is_table = bool(weight.plans) and weight.constraint.manifold.rowwise
    counts_columns = is_table and weight.plans[0].layout.transposed
    chosen = _mask(weight, rows, weight.parameter.ndim - 1 if counts_columns else 0)
    held = {key: slot for key, slot in weight.slots.items() if key in state and key != "master"}

    flat = Layout(1, 1, weight.parameter.numel())
    for key, slot in held.items():
        if slot.shape is None and slot.free_shape is None:
            marked = flat.read(state[key]).masked_fill(chosen.reshape(flat[:3]), slot.start)
            flat.write(state[key], marked)

    for plan in weight.plans if is_table and state.get("step") else ():
        points = plan.layout.read(chosen.to(torch.float32)).all(2)
        keys = [key for key in map(plan.key, names) if key in held and held[key].by_row]
        for key in keys:
            state[key].masked_fill_(points, held[key].start)
        if keys and "reset_step" in weight.slots:
            # Young moments are corrected for their bias, and so their age must be known.
            weight.state_tensor(state, plan, "reset_step").masked_fill_(points, state["step"])


def _mask(weight: Weight, rows: Any, axis: int) -> Tensor:
    """Flags of the parameter's shape, which mark these slices along an axis."""
    parameter = weight.parameter
    length = parameter.shape[axis] if parameter.ndim else 0
    marks = torch.zeros(length, dtype=torch.bool, device=parameter.device)
    try:
        marks[rows if isinstance(rows, slice) else _indices(rows, length).to(marks.device)] = True
        marks = marks.view([-1 if at == axis else 1 for at in range(parameter.ndim)])
    except (IndexError, TypeError, ValueError, RuntimeError) as error:
        raise ValueError(
            f"{weight.name}: rows must be indices below {length}, a slice, or a mask of that "
            f"length ({error})."
        ) from None
    return marks.expand(parameter.shape)


def _indices(rows: Any, length: int) -> Tensor:
    # They are checked on the host, since a GPU would not survive an index out of range.
    given = torch.as_tensor(rows, device="cpu")
    return torch.arange(length, device="cpu")[given if given.numel() else given.long()]

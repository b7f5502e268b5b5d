"""Forgetting the moments of a weight, or of some of its rows."""

from typing import Any

import torch
from torch import Tensor

from geobis.geometry.layout import Layout
from geobis.optim.plan.passes import SHAPED_LIKE_THE_WEIGHT, Member, State, kind_of


def forget(member: Member, state: State) -> None:
    """Make the state that of a weight that has never stepped. Checkpoints still find its keys."""
    for key, value in list(state.items()):
        if key == "step" and not isinstance(value, Tensor):
            state[key] = 0
        elif key in member.state_shapes and value.shape != member.state_shapes[key]:
            # The weight was resized, and a step makes the state anew.
            state.clear()
            return
        elif key == "step" or (key in member.state_shapes and key != "master"):
            value.fill_(1 if kind_of(key) == "pace" else 0)
        elif kind_of(key).startswith("schedule"):
            del state[key]


def forget_rows(member: Member, state: State, rows: Any) -> None:
    """Zero the moments of these rows. Those of a table then start as a fresh optimizer's would."""
    parameter, passes = member.parameter, member.passes
    columns = bool(passes) and passes[0].geometry.rowwise and passes[0].layout.transposed
    chosen = _mask(member, rows, parameter.ndim - 1 if columns else 0)
    flat = Layout(1, 1, parameter.numel())
    for key in state.keys() & set(SHAPED_LIKE_THE_WEIGHT) - {"master"}:
        flat.write(state[key], flat.read(state[key]).masked_fill(chosen.reshape(flat[:3]), 0))
    for each in passes:
        if not each.geometry.rowwise or not state.get("step"):
            continue
        points = each.layout.read(chosen.to(torch.float32)).all(2)
        for key in map(each.part_key, ("gradient_rms", "gain_momentum", "gain_rms")):
            if key in state:
                state[key].masked_fill_(points, 0)
        if held := [
            state[key] for key in map(each.key, ("gradient_rms", "gain_rms")) if key in state
        ]:
            # Adam corrects young moments for their bias, and so must know their age.
            steps = state.setdefault(each.part_key("reset_step"), torch.zeros_like(held[0]))
            steps.masked_fill_(points, state["step"])


def _mask(member: Member, rows: Any, axis: int) -> Tensor:
    """Flags of the parameter's shape, which mark these slices along an axis."""
    parameter = member.parameter
    length = parameter.shape[axis] if parameter.ndim else 0
    marks = torch.zeros(length, dtype=torch.bool, device=parameter.device)
    try:
        marks[rows if isinstance(rows, slice) else _indices(rows, length).to(marks.device)] = True
        marks = marks.view([-1 if at == axis else 1 for at in range(parameter.ndim)])
    except (IndexError, TypeError, ValueError, RuntimeError) as error:
        raise ValueError(
            f"{member.name}: rows must be indices below {length}, a slice, or a mask of that "
            f"length ({error})."
        ) from None
    return marks.expand(parameter.shape)


def _indices(rows: Any, length: int) -> Tensor:
    # On the host, since a GPU would not survive an index out of range.
    given = torch.as_tensor(rows, device="cpu")
    return torch.arange(length, device="cpu")[given if given.numel() else given.long()]

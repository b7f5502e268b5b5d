"""Forgetting the moments of a weight, or of some of its rows."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from geobis.geometry.layout import Layout
from geobis.optim.binding.members import Member, State


def forget(member: Member, state: State) -> None:
    """Make the state that of a weight that has never stepped. Checkpoints still find its keys."""
    for key, value in list(state.items()):
        if key == "step" and not isinstance(value, Tensor):
            state[key] = 0
        elif key == "step":
            value.zero_()
        elif key in member.slots and value.shape != member.slots[key][1]:
            # The weight was resized, and a step makes the state anew.
            state.clear()
            return
        elif key in member.slots and key != "master":
            member.slots[key][0].fill_(value)
        elif str(key).startswith("schedule"):
            del state[key]


def forget_rows(member: Member, state: State, rows: Any, names: Iterable[str]) -> None:
    """Zero the moments of these rows. Those of a table then start as a fresh optimizer's would."""
    parameter, passes = member.parameter, member.passes
    columns = bool(passes) and passes[0].geometry.rowwise and passes[0].layout.transposed
    chosen = _mask(member, rows, parameter.ndim - 1 if columns else 0)
    flat = Layout(1, 1, parameter.numel())
    held = {
        key: slot for key, (slot, _) in member.slots.items() if key in state and key != "master"
    }
    for key, slot in held.items():
        if slot.shape is None and slot.free_shape is None:
            marked = flat.read(state[key]).masked_fill(chosen.reshape(flat[:3]), slot.start)
            flat.write(state[key], marked)
    for each in passes:
        if not each.geometry.rowwise or not state.get("step"):
            continue
        points = each.layout.read(chosen.to(torch.float32)).all(2)
        own = [key for name in names if (key := each.key(name)) in held and held[key].by_row]
        for key in own:
            state[key].masked_fill_(points, held[key].start)
        if own and (key := each.key("reset_step")) in member.slots:
            # Young moments are corrected for their bias, and so their age must be known.
            state.setdefault(key, torch.zeros_like(state[own[0]])).masked_fill_(
                points, state["step"]
            )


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

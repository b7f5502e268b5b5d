"""The step of a Euclidean group with `whiten=True`. It takes the place of AdamW's."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from geobis.designs.stream import Stream
from geobis.geometry.layout import Layout, is_sharded, local_part
from geobis.kernels import backend, shards
from geobis.optim.binding.members import Slot, State
from geobis.optim.binding.signs import tile_cell_size, tile_side
from geobis.optim.guard import Clearance
from geobis.optim.rule import lay_out
from geobis.optim.tiled.shards import box_of, process_group
from geobis.updates.head import HeadState, head_direction
from geobis.updates.whitening import alone


def _each_strip(shape: tuple[int, ...]) -> tuple[int, ...]:
    side = tile_side(shape[1])
    return -(-shape[1] // side), side, side


HEAD_SLOTS = {
    "exp_avg": Slot(required=True),
    "row_rms": Slot(free_shape=lambda shape: shape[:1], nonnegative=True),
    "head_whiteners": Slot(free_shape=_each_strip, identities=True),
}


def bind_heads(weights: list[Tensor], gradients: list[Tensor], states: list[State]) -> Any:
    """Make the state of some heads, and give their step."""
    for weight, state in zip(weights, states, strict=True):
        like: dict[str, Any] = {"dtype": weight.dtype, "device": weight.device}
        step = state.get("step", 0)
        state["step"] = torch.as_tensor(step, dtype=torch.float32, device=weight.device)
        for key, slot in HEAD_SLOTS.items():
            if slot.free_shape and key not in state:
                state[key] = slot.fill_(torch.empty(slot.free_shape(weight.shape), **like))
    lay_out(weights, gradients, states, ["exp_avg"])
    return partial(_step_heads, list(map(_own_rows, weights)))


def _own_rows(weight: Tensor) -> tuple[Any, range] | None:
    """For a head that is sharded by rows: the processes that share it, and this one's rows."""
    placements = getattr(weight, "placements", ())
    if any(getattr(each, "dim", 0) for each in placements):
        return None
    group = process_group(weight)
    return (group, box[0]) if group is not None and (box := box_of(weight)) else None


def _step_heads(
    shares: list[tuple[Any, range] | None],
    rule: Any,
    weights: list[Tensor],
    gradients: list[Tensor],
    states: list[State],
    lr: Any,
    clearance: Clearance,
) -> None:
    for share, weight, gradient, state in zip(shares, weights, gradients, states, strict=True):
        gradient = gradient.to_dense()
        if share is not None:
            weight, momentum = local_part(weight), local_part(state["exp_avg"])
            _step_rows(rule, weight, gradient, momentum, state, lr, clearance, share)
        elif is_sharded(weight):
            # Cut in any other way, it is gathered.
            layout, placed = Layout(1, *weight.shape), torch.empty_like(weight)
            local_part(placed).copy_(gradient)
            whole = [layout.read(each) for each in (weight, placed, state["exp_avg"])]
            _step_rows(rule, whole[0][0], whole[1][0], whole[2][0], state, lr, clearance, None)
            layout.write(weight, whole[0])
            layout.write(state["exp_avg"], whole[2])
        else:
            _step_rows(rule, weight, gradient, state["exp_avg"], state, lr, clearance, None)


def _step_rows(
    rule: Any,
    weight: Tensor,
    gradient: Tensor,
    momentum: Tensor,
    state: State,
    lr: Any,
    clearance: Clearance,
    share: tuple[Any, range] | None,
) -> None:
    """Step the rows that this process holds. Each keeps the whiteners, and every row's size."""
    adam, healthy, step = rule.adam, clearance.healthy, state["step"]
    step.add_(1 if healthy is None else healthy)
    rows = slice(None) if share is None else slice(share[1].start, share[1].stop)
    add_up = alone if share is None else partial(shards.add_up, share[0])
    old = HeadState(momentum, state["row_rms"][rows], state["head_whiteners"])

    side, stream = old.whiteners.shape[-1], Stream((rule.seed,), step=step)
    order = backend(weight).random_orders(stream.keys(), 1, side, weight, stream.turn)
    size = tile_cell_size(side)
    draw = order[:, : side - side % size].view(1, -1, size)
    gradient = -gradient if rule.maximize else gradient
    betas = adam.decay, adam.second_decay
    eps = max(adam.eps, torch.finfo(weight.dtype).tiny ** 0.5)
    direction, new = head_direction(gradient, old, step, draw, betas, eps, add_up)

    if rule.weight_decay:
        direction = direction.add(weight, alpha=rule.weight_decay)
    moved = weight - lr * direction if isinstance(lr, Tensor) else weight.sub(direction, alpha=lr)
    for held, value in zip((weight, *old), (moved, *new), strict=True):
        if healthy is None:
            held.copy_(value)
        else:
            torch.where(healthy, value, held, out=held)
    if share is not None:
        state["row_rms"].zero_()[rows] = new.row_rms
        add_up(state["row_rms"])

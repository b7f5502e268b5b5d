"""The step of a Euclidean group with `whiten=True`. It takes the place of AdamW's."""

import math
from functools import partial
from typing import Any

import torch
from torch import Tensor

from geobis.designs.stream import Stream
from geobis.kernels import shards
from geobis.kernels.operands import AllReduce
from geobis.layout import Layout, is_sharded, local_part
from geobis.optim.free import FreeBucket
from geobis.optim.planning.signs import tile_cell_size, tile_side
from geobis.optim.tiled.shards import box_of, process_group
from geobis.optim.tiled.tiles import drawn_cells
from geobis.optim.weights import Slot, State
from geobis.updates.head import HeadState, head_direction
from geobis.updates.whitening import alone


def _each_strip(shape: tuple[int, ...]) -> tuple[int, ...]:
    """The shape of a head's whiteners: a square matrix for each strip of its columns."""
    side = tile_side(shape[1])
    return math.ceil(shape[1] / side), side, side


HEAD_SLOTS = {
    "exp_avg": Slot(required=True),
    "row_rms": Slot(free_shape=lambda shape: shape[:1], nonnegative=True),
    "head_whiteners": Slot(free_shape=_each_strip, identities=True),
}


def step_heads(bucket: FreeBucket, rule: Any) -> None:
    """Step each of the bucket's weights as an output layer, under Muon's rule."""
    # Asking for the state makes whatever is missing.
    bucket.step_counts()
    for name in HEAD_SLOTS:
        bucket.state(name)

    for whole, gradient, state in zip(bucket.wholes, bucket.gradients, bucket.states, strict=True):
        step = partial(_step_rows, bucket, rule, state)
        momentum = state["exp_avg"]
        if not is_sharded(whole):
            step(whole, gradient, momentum)
        elif share := _own_rows(whole):
            step(local_part(whole), gradient, local_part(momentum), *share)
        else:
            # A head that is cut in any other way is gathered.
            placed = torch.empty_like(whole)
            local_part(placed).copy_(gradient)
            layout = Layout(1, *whole.shape)
            weights, gradients, momenta = map(layout.read, (whole, placed, momentum))
            step(weights[0], gradients[0], momenta[0])
            layout.write(whole, weights)
            layout.write(momentum, momenta)


def _own_rows(weight: Any) -> tuple[slice, AllReduce] | None:
    """For a head that is sharded by rows: this process's rows, and the sum over the processes."""
    if any(getattr(placement, "dim", 0) for placement in weight.placements):
        return None
    group = process_group(weight)
    box = None if group is None else box_of(weight)
    if box is None:
        return None
    return slice(box[0].start, box[0].stop), partial(shards.all_reduce, group)


def _step_rows(
    bucket: FreeBucket,
    rule: Any,
    state: State,
    weight: Tensor,
    gradient: Tensor,
    momentum: Tensor,
    rows: slice = slice(None),
    all_reduce: AllReduce = alone,
) -> None:
    """Step the rows that this process holds. Each process keeps all whiteners and row sizes."""
    healthy = bucket.inputs.healthy
    step = state["step"].add_(1 if healthy is None else healthy)
    old = HeadState(momentum, state["row_rms"][rows], state["head_whiteners"])

    side = old.whiteners.shape[-1]
    stream = Stream((rule.seed,), step=step)
    draw = drawn_cells(stream, 1, side, tile_cell_size(side), weight)[0]
    gradient = -gradient if rule.maximize else gradient
    betas = rule.adam.decay, rule.adam.second_decay
    eps = rule.adam.free_eps(weight.dtype)
    direction, new = head_direction(gradient, old, step, draw, betas, eps, all_reduce)

    if rule.weight_decay:
        direction = direction.add(weight, alpha=rule.weight_decay)
    lr = bucket.lr
    moved = weight - lr * direction if isinstance(lr, Tensor) else weight.sub(direction, alpha=lr)
    for held, value in zip((weight, *old), (moved, *new), strict=True):
        if healthy is None:
            held.copy_(value)
        else:
            torch.where(healthy, value, held, out=held)
    if all_reduce is not alone:
        state["row_rms"].zero_()[rows] = new.row_rms
        all_reduce(state["row_rms"])

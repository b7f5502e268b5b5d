"""The partition step in three launches: products, Cayley, update.

One program for each cell would leave most of a GPU idle, so the two passes over memory are also
split by columns. Partial sums are added in a fixed order: atomics would let replicas drift apart.
Nothing is autotuned, since a rerun would repeat an in-place update.
"""

import torch
import triton
import triton.language as tl

from geobis.kernels.operands import GENERATOR_CAP, CellStep, MomentumUpdate

LARGEST_CELL = 64
# Columns in one tile, and in one program.
TILE = 64
SPAN = 512
# A third stage of prefetching would overrun the 99 KiB of shared memory of smaller GPUs.
STAGES = 2


@triton.jit
def _cell_rows(
    order: tl.tensor, height: tl.tensor, cells: tl.tensor, SIZE: tl.constexpr
) -> tl.tuple:
    """This program's rows, counted across the batch, and which of the SIZE slots are real."""
    task = tl.program_id(0).to(tl.int64)
    first, cell = task // cells * height, task % cells
    slots = cell * height // cells + tl.arange(0, SIZE)
    real = slots < (cell + 1) * height // cells
    return first + tl.load(order + first + slots, mask=real, other=0), real


@triton.jit
def _square(index: tl.tensor, SIZE: tl.constexpr) -> tl.tensor:
    slots = tl.arange(0, SIZE)
    return (index.to(tl.int64) * SIZE + slots[:, None]) * SIZE + slots[None, :]


@triton.jit
def products(
    point: tl.tensor,
    momentum: tl.tensor,
    gradient: tl.tensor,
    order: tl.tensor,
    partial: tl.tensor,
    healthy: tl.tensor,
    paces: tl.tensor,
    decay: tl.tensor,
    gain: tl.tensor,
    growth: tl.tensor,
    height: tl.tensor,
    width: tl.tensor,
    cells: tl.tensor,
    UPDATE: tl.constexpr,
    SIZE: tl.constexpr,
    TILE: tl.constexpr,
    SPAN: tl.constexpr,
) -> None:
    """Update one span of a cell's momentum, and multiply it with the same span of the point."""
    if tl.load(healthy) == 0:
        return
    rows, real = _cell_rows(order, height, cells, SIZE)
    total = tl.zeros((SIZE, SIZE), tl.float32)
    for left in range(0, SPAN, TILE):
        columns = tl.program_id(1) * SPAN + left + tl.arange(0, TILE)
        places = rows[:, None] * width + columns[None, :]
        inside = real[:, None] & (columns[None, :] < width)
        pushes = tl.load(momentum + places, mask=inside, other=0.0)
        if UPDATE:
            pace = tl.load(paces + tl.program_id(0) // cells)
            kept = (1 - pace) * growth * pushes
            pushes = decay * pushes + gain * tl.load(gradient + places, mask=inside, other=0.0)
            tl.store(momentum + places, kept + pace * pushes, mask=inside)
        entries = tl.load(point + places, mask=inside, other=0.0)
        total = tl.dot(pushes, tl.trans(entries), total, input_precision="ieee")
    index = tl.program_id(0) * tl.num_programs(1) + tl.program_id(1)
    tl.store(partial + _square(index, SIZE), total)


@triton.jit
def cayley(
    product: tl.tensor,
    order: tl.tensor,
    spread: tl.tensor,
    lengths: tl.tensor,
    step_sizes: tl.tensor,
    offset: tl.tensor,
    cap: tl.tensor,
    height: tl.tensor,
    cells: tl.tensor,
    SIZE: tl.constexpr,
) -> None:
    """Replace a cell's products by R − I, inverting by Gauss–Jordan in float64 registers."""
    rows, real = _cell_rows(order, height, cells, SIZE)
    places = _square(tl.program_id(0), SIZE)
    forward = tl.load(product + places).to(tl.float64)
    spreads = tl.load(spread + rows, mask=real, other=0.0).to(tl.float64)
    outer = spreads[:, None] * tl.load(lengths + rows, mask=real, other=0.0).to(tl.float64)[None, :]
    outer *= outer
    generator = (forward - tl.trans(forward)) / (tl.sqrt(outer + tl.trans(outer)) + offset)
    norm = tl.sqrt(tl.sum(generator * generator))
    step_size = tl.load(step_sizes + tl.program_id(0) // cells)
    slots = tl.arange(0, SIZE)
    identity = (slots[:, None] == slots[None, :]).to(tl.float64)
    system = identity + generator * (0.5 * step_size / tl.maximum(norm * step_size / cap, 1.0))
    for pivot in range(SIZE):
        chosen = slots == pivot
        row = tl.sum(tl.where(chosen[:, None], system, 0.0), 0)
        column = tl.sum(tl.where(chosen[None, :], system, 0.0), 1)
        value = tl.sum(tl.where(chosen, row, 0.0))
        row = tl.where(chosen, 1.0, row) / value
        others = tl.where(chosen[None, :], 0.0, system) - column[:, None] * row[None, :]
        system = tl.where(chosen[:, None], row[None, :], others)
    tl.store(product + places, (2.0 * (system - identity)).to(tl.float32))


@triton.jit
def update(
    point: tl.tensor,
    increment: tl.tensor,
    order: tl.tensor,
    healthy: tl.tensor,
    height: tl.tensor,
    width: tl.tensor,
    cells: tl.tensor,
    SIZE: tl.constexpr,
    TILE: tl.constexpr,
    SPAN: tl.constexpr,
) -> None:
    """X ← X + (R − I)X on one span of a cell."""
    if tl.load(healthy) == 0:
        return
    rows, real = _cell_rows(order, height, cells, SIZE)
    factors = tl.load(increment + _square(tl.program_id(0), SIZE))
    for left in range(0, SPAN, TILE):
        columns = tl.program_id(1) * SPAN + left + tl.arange(0, TILE)
        places = rows[:, None] * width + columns[None, :]
        inside = real[:, None] & (columns[None, :] < width)
        entries = tl.load(point + places, mask=inside, other=0.0)
        # Written as a subtraction, so that the compiler does not start the sum from X, where
        # each small term would lose its low bits.
        change = tl.dot(-factors, entries, input_precision="ieee")
        tl.store(point + places, entries - change, mask=inside)


def step_cells(step: CellStep, cells: int) -> None:
    """Launch the three kernels for one batch of matrices."""
    point, order = step.point, step.order.contiguous()
    count, height, width = point.shape
    size = max(16, triton.next_power_of_2(-(-height // cells)))
    grid = count * cells, triton.cdiv(width, SPAN)
    healthy = point.new_ones((), dtype=torch.bool) if step.healthy is None else step.healthy
    gradient, decay, gain, pace, growth = step.update or MomentumUpdate(step.momentum, 1.0, 0.0)
    paces = point.new_full((count,), pace) if isinstance(pace, float) else pace
    step_sizes = point.new_full((count,), step.step_size, dtype=torch.float64) * step.weight
    sizes = height, width, cells

    partial = point.new_empty(*grid, size, size)
    operands = point, step.momentum, gradient, order, partial, healthy, paces, decay, gain, growth
    products[grid](*operands, *sizes, step.update is not None, size, TILE, SPAN, num_stages=STAGES)
    product = partial.sum(1)
    scale = step.scale.spread.contiguous(), step.scale.lengths.contiguous()
    limits = step.scale.offset, GENERATOR_CAP
    cayley[grid[:1]](product, order, *scale, step_sizes, *limits, height, cells, size)
    update[grid](point, product, order, healthy, *sizes, size, TILE, SPAN, num_stages=STAGES)

"""The partition step as three kernels: products, Cayley, update.

One program for each cell would leave most of a GPU idle, so the two passes over memory are also
split by columns. Partial sums are added in a fixed order: atomics would let replicas drift apart.
Nothing is autotuned, since a rerun would repeat an in-place update.
"""

from functools import cache

import torch
import triton
import triton.language as tl
from torch import Tensor

from geobis.kernels.matrices import Matrices
from geobis.kernels.operands import GENERATOR_CAP, Blend, CellStep
from geobis.kernels.signs import QUINTICS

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
    follow_old: tl.tensor,
    follow_new: tl.tensor,
    store_old: tl.tensor,
    store_new: tl.tensor,
    height: tl.tensor,
    width: tl.tensor,
    cells: tl.tensor,
    MOMENTUM: tl.constexpr,
    SIZE: tl.constexpr,
    TILE: tl.constexpr,
    SPAN: tl.constexpr,
) -> None:
    """Mix one span of a cell's momentum and gradient, and multiply with that of the point."""
    if tl.load(healthy) == 0:
        return
    rows, real = _cell_rows(order, height, cells, SIZE)
    matrix, total = tl.program_id(0) // cells, tl.zeros((SIZE, SIZE), tl.float32)
    for left in range(0, SPAN, TILE):
        columns = tl.program_id(1) * SPAN + left + tl.arange(0, TILE)
        places = rows[:, None] * width + columns[None, :]
        inside = real[:, None] & (columns[None, :] < width)
        new = tl.load(gradient + places, mask=inside, other=0.0)
        followed = tl.load(follow_new + matrix) * new
        if MOMENTUM:
            old = tl.load(momentum + places, mask=inside, other=0.0)
            followed += tl.load(follow_old + matrix) * old
            stored = tl.load(store_old + matrix) * old + tl.load(store_new + matrix) * new
            tl.store(momentum + places, stored, mask=inside)
        entries = tl.load(point + places, mask=inside, other=0.0)
        total = tl.dot(followed, tl.trans(entries), total, input_precision="ieee")
    index = tl.program_id(0) * tl.num_programs(1) + tl.program_id(1)
    tl.store(partial + _square(index, SIZE), total)


@triton.jit
def _whitening(
    gram: tl.tensor, quintics: tl.tensor, SIZE: tl.constexpr, STEPS: tl.constexpr
) -> tl.tensor:
    """The Q for which QF is the sign of F, from FFᵀ."""
    slots = tl.arange(0, SIZE)
    identity = (slots[:, None] == slots[None, :]).to(tl.float32)
    bound = tl.sqrt(tl.sum(gram.to(tl.float64) * gram.to(tl.float64)))
    bound = tl.where(bound > 1e-36, bound, 1.0).to(tl.float32)
    gram, whole = gram / bound, identity / tl.sqrt(bound)
    for step in range(STEPS):
        factor = tl.load(quintics + 3 * step + 2) * tl.dot(gram, gram, input_precision="ieee")
        factor += tl.load(quintics + 3 * step + 1) * gram + tl.load(quintics + 3 * step) * identity
        whole = tl.dot(factor, whole, input_precision="ieee")
        gram = tl.dot(tl.dot(factor, gram, input_precision="ieee"), factor, input_precision="ieee")
    return whole


@triton.jit
def whiten(gram: tl.tensor, quintics: tl.tensor, SIZE: tl.constexpr, STEPS: tl.constexpr) -> None:
    """Replace a cell's Gram matrix by Q − I."""
    places, slots = _square(tl.program_id(0), SIZE), tl.arange(0, SIZE)
    whole = _whitening(tl.load(gram + places), quintics, SIZE, STEPS)
    tl.store(gram + places, whole - (slots[:, None] == slots[None, :]).to(tl.float32))


@triton.jit
def cayley(
    product: tl.tensor,
    order: tl.tensor,
    scales: tl.tensor,
    step_sizes: tl.tensor,
    quintics: tl.tensor,
    cap: tl.tensor,
    height: tl.tensor,
    cells: tl.tensor,
    SIZE: tl.constexpr,
    STEPS: tl.constexpr,
) -> None:
    """Replace a cell's products by R − I, inverting by Gauss–Jordan in float64 registers.

    If there are any `STEPS`, that many quintics take the generator to its sign first.
    """
    rows, real = _cell_rows(order, height, cells, SIZE)
    places = _square(tl.program_id(0), SIZE)
    forward = tl.load(product + places).to(tl.float64)
    squares = tl.load(scales + rows, mask=real, other=1.0).to(tl.float64)
    squares *= squares
    generator = (forward - tl.trans(forward)) / tl.sqrt(squares[:, None] + squares[None, :])
    norm = tl.sqrt(tl.sum(generator * generator))
    if STEPS:
        unit = (generator / tl.where(norm > 0, norm, 1.0)).to(tl.float32)
        gram = tl.dot(unit, tl.trans(unit), input_precision="ieee")
        unit = tl.dot(_whitening(gram, quintics, SIZE, STEPS), unit, input_precision="ieee")
        generator = (0.5 * (unit - tl.trans(unit))).to(tl.float64)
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


@cache
def _quintics(device: torch.device) -> Tensor:
    return torch.tensor(QUINTICS, dtype=torch.float32, device=device)


class _Launcher:
    """Launches the two passes over the cells of one stack."""

    def __init__(self, point: Tensor, order: Tensor, cells: int, healthy: Tensor | None) -> None:
        (count, height, width), self.point, self.order = point.shape, point, order.contiguous()
        self.size = max(16, triton.next_power_of_2(triton.cdiv(height, cells)))
        self.grid, self.sizes = (count * cells, triton.cdiv(width, SPAN)), (height, width, cells)
        self.healthy = point.new_ones((), dtype=torch.bool) if healthy is None else healthy

    def products(self, blend: Blend) -> Tensor:
        partial = self.point.new_empty(*self.grid, self.size, self.size)
        gradient, momentum = blend.gradient.joined(), (blend.momentum or blend.gradient).joined()
        weights = [
            weight if isinstance(weight, Tensor) else gradient.new_full((len(gradient),), weight)
            for weight in (*blend.followed, *blend.stored)
        ]
        operands = self.point, momentum, gradient, self.order, partial, self.healthy, *weights
        constants = blend.momentum is not None, self.size, TILE, SPAN
        products[self.grid](*operands, *self.sizes, *constants, num_stages=STAGES)
        return partial.sum(1)

    def update(self, stack: Tensor, increments: Tensor) -> None:
        operands = stack, increments, self.order, self.healthy
        update[self.grid](*operands, *self.sizes, self.size, TILE, SPAN, num_stages=STAGES)


def turn_cells(step: CellStep) -> None:
    """Launch the kernels for one stack of matrices."""
    point = step.points.joined()
    launcher = _Launcher(point, step.order, step.cells, step.blend.healthy)
    step_sizes = point.new_full((len(point),), step.step_size, dtype=torch.float64) * step.weight
    product = launcher.products(step.blend)
    operands = launcher.order, step.scales.contiguous(), step_sizes, _quintics(point.device)
    sizes = GENERATOR_CAP, step.points.rows, step.cells, launcher.size, step.signed * len(QUINTICS)
    cayley[launcher.grid[:1]](product, *operands, *sizes, num_stages=STAGES)
    for matrices in (step.points, *step.blend.carried):
        launcher.update(matrices.joined(), product)


def sign_cells(vectors: Tensor, order: Tensor, cell_count: int) -> Tensor:
    """The same three passes, with the cell's own rows for both operands."""
    # With entries of at most 1, no Gram matrix overflows.
    vectors /= vectors.abs().amax((1, 2), keepdim=True).clamp_(min=1e-37)
    launcher = _Launcher(vectors, order, cell_count, None)
    grams = launcher.products(Blend(Matrices.of(vectors)))
    operands = grams, _quintics(vectors.device), launcher.size, len(QUINTICS)
    whiten[launcher.grid[:1]](*operands, num_stages=STAGES)
    launcher.update(vectors, grams)
    return vectors

"""The partition step as three kernels: products, Cayley, update.

One program for each cell would leave most of a GPU idle, so the two passes over memory are also
split by columns. Partial sums are added in a fixed order: atomics would let replicas drift apart.
Nothing is autotuned, since a rerun would repeat an in-place update.
"""

from collections.abc import Sequence
from functools import cache

import torch
import triton
import triton.language as tl
from torch import Tensor

from geobis.kernels import signs
from geobis.kernels.gpu.parts import locate, tile
from geobis.kernels.matrices import Matrices
from geobis.kernels.operands import GENERATOR_CAP, Blend, CellStep
from geobis.kernels.pairs import cell_slots
from geobis.kernels.reference import generators, shrinking

# The sign of a larger cell needs more shared memory than a program has.
LARGEST_SIGNED_CELL = 64
# Columns in one program.
SPAN = 512


def launch_options(size: int) -> dict[str, int]:
    """For cells of this size. They keep within the 99 KiB of shared memory of smaller GPUs."""
    return {"num_warps": max(4, size // 8), "num_stages": 2 if size <= 64 else 1}


def tile_width(size: int) -> int:
    """The columns that a program takes at once."""
    return 64 if size <= 64 else 32


@triton.jit
def _cell_rows(
    order: tl.tensor, height: tl.tensor, cells: tl.tensor, SIZE: tl.constexpr
) -> tl.tuple:
    """This program's matrix, its rows there, and which of the SIZE slots are real."""
    matrix, cell = tl.program_id(0) // cells, (tl.program_id(0) % cells).to(tl.int64)
    slots = cell * height // cells + tl.arange(0, SIZE)
    real = slots < (cell + 1) * height // cells
    return matrix, tl.load(order + matrix.to(tl.int64) * height + slots, mask=real, other=0), real


@triton.jit
def _own(number: tl.tensor, matrix: tl.tensor, EACH: tl.constexpr) -> tl.tensor:
    """A number that is given for all matrices, or for `EACH`."""
    if EACH:
        number = tl.load(number + matrix)
    return number


@triton.jit
def _square(index: tl.tensor, SIZE: tl.constexpr) -> tl.tensor:
    slots = tl.arange(0, SIZE)
    return (index.to(tl.int64) * SIZE + slots[:, None]) * SIZE + slots[None, :]


@triton.jit
def products(
    gradients: tl.tuple,
    momenta: tl.tuple,
    points: tl.tuple,
    order: tl.tensor,
    partial: tl.tensor,
    healthy: tl.tensor,
    weights: tl.tuple,
    height: tl.tensor,
    width: tl.tensor,
    cells: tl.tensor,
    EACH: tl.constexpr,
    TRANSPOSED: tl.constexpr,
    SIZE: tl.constexpr,
    TILE: tl.constexpr,
    SPAN: tl.constexpr,
) -> None:
    """Mix one span of a cell's momentum and gradient, and multiply with that of the point."""
    if healthy is not None:  # noqa: SIM102 (Triton settles the first as it compiles.)
        if tl.load(healthy) == 0:
            return
    matrix, rows, real = _cell_rows(order, height, cells, SIZE)
    count, total = tl.num_programs(0) // cells, tl.zeros((SIZE, SIZE), tl.float32)
    gradient = locate(gradients, matrix, count, height * width)
    point = locate(points, matrix, count, height * width)
    if momenta is not None:
        momentum = locate(momenta, matrix, count, height * width)
    begin = tl.program_id(1) * SPAN
    for left in range(begin, tl.minimum(begin + SPAN, width), TILE):
        columns = left + tl.arange(0, TILE)
        places = tile(rows, columns, height, width, TRANSPOSED)
        inside = real[:, None] & (columns[None, :] < width)
        new = tl.load(gradient + places, mask=inside, other=0.0).to(tl.float32)
        followed = _own(weights[1], matrix, EACH) * new
        if momenta is not None:
            old = tl.load(momentum + places, mask=inside, other=0.0)
            followed += _own(weights[0], matrix, EACH) * old
            stored = _own(weights[2], matrix, EACH) * old + _own(weights[3], matrix, EACH) * new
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
    partial: tl.tensor,
    increment: tl.tensor,
    order: tl.tensor,
    scales: tl.tensor,
    step_sizes: tl.tensor,
    quintics: tl.tensor,
    cap: tl.tensor,
    height: tl.tensor,
    cells: tl.tensor,
    spans: tl.tensor,
    EACH: tl.constexpr,
    SIZE: tl.constexpr,
    STEPS: tl.constexpr,
) -> None:
    """Add up a cell's products, and write R − I, inverting by Gauss–Jordan in float64 registers.

    If there are any `STEPS`, that many quintics take the generator to its sign first.
    """
    matrix, rows, real = _cell_rows(order, height, cells, SIZE)
    slots, generator = tl.arange(0, SIZE), tl.zeros((SIZE, SIZE), tl.float32)
    for span in range(spans):
        corner = partial + (tl.program_id(0).to(tl.int64) * spans + span) * SIZE * SIZE
        forward = tl.load(corner + slots[:, None] * SIZE + slots[None, :])
        generator += forward - tl.load(corner + slots[:, None] + slots[None, :] * SIZE)
    squares = tl.load(scales + matrix.to(tl.int64) * height + rows, mask=real, other=1.0)
    squares = squares.to(tl.float64) * squares.to(tl.float64)
    generator = generator.to(tl.float64) / tl.sqrt(squares[:, None] + squares[None, :])
    norm = tl.sqrt(tl.sum(generator * generator))
    if STEPS:
        unit = (generator / tl.where(norm > 0, norm, 1.0)).to(tl.float32)
        gram = tl.dot(unit, tl.trans(unit), input_precision="ieee")
        unit = tl.dot(_whitening(gram, quintics, SIZE, STEPS), unit, input_precision="ieee")
        generator = (0.5 * (unit - tl.trans(unit))).to(tl.float64)
        norm = tl.sqrt(tl.sum(generator * generator))
    step_size = _own(step_sizes, matrix, EACH)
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
    tl.store(
        increment + _square(tl.program_id(0), SIZE), (2.0 * (system - identity)).to(tl.float32)
    )


@triton.jit
def update(
    stacks: tl.tuple,
    increment: tl.tensor,
    order: tl.tensor,
    healthy: tl.tensor,
    height: tl.tensor,
    width: tl.tensor,
    cells: tl.tensor,
    TRANSPOSED: tl.constexpr,
    SIZE: tl.constexpr,
    TILE: tl.constexpr,
    SPAN: tl.constexpr,
) -> None:
    """X ← X + (R − I)X on one span of a cell, in one of the stacks."""
    if healthy is not None:  # noqa: SIM102
        if tl.load(healthy) == 0:
            return
    matrix, rows, real = _cell_rows(order, height, cells, SIZE)
    count, begin = tl.num_programs(0) // cells, tl.program_id(1) * SPAN
    turned = locate(stacks[0], matrix, count, height * width)
    for index in tl.static_range(1, len(stacks)):
        if tl.program_id(2) == index:
            turned = locate(stacks[index], matrix, count, height * width)
    factors = tl.load(increment + _square(tl.program_id(0), SIZE))
    for left in range(begin, tl.minimum(begin + SPAN, width), TILE):
        columns = left + tl.arange(0, TILE)
        places = tile(rows, columns, height, width, TRANSPOSED)
        inside = real[:, None] & (columns[None, :] < width)
        entries = tl.load(turned + places, mask=inside, other=0.0)
        # Written as a subtraction, so that the compiler does not start the sum from X, where
        # each small term would lose its low bits.
        change = tl.dot(-factors, entries, input_precision="ieee")
        tl.store(turned + places, entries - change, mask=inside)


@cache
def _quintics(device: torch.device) -> Tensor:
    return torch.tensor(signs.QUINTICS, dtype=torch.float32, device=device)


class _Launcher:
    """Launches the two passes over the cells of stacks that are stored like `points`."""

    def __init__(self, points: Matrices, order: Tensor, cells: int, healthy: Tensor | None) -> None:
        self.points, self.order, self.healthy = points, order.contiguous(), healthy
        self.size = max(16, triton.next_power_of_2(triton.cdiv(points.rows, cells)))
        self.grid = points.count * cells, triton.cdiv(points.columns, SPAN)
        self.sizes, self.options = (*points.shape[1:], cells), launch_options(self.size)
        self.constants = points.transposed, self.size, tile_width(self.size), SPAN

    def products(self, blend: Blend) -> Tensor:
        """A partial sum for each cell and span."""
        like, weights = self.points.like, [*blend.followed.weights(), *blend.stored.weights()]
        if each := any(isinstance(weight, Tensor) for weight in weights):
            shape = self.order.shape[:1]
            weights = [w if isinstance(w, Tensor) else like.new_full(shape, w) for w in weights]
        partial = like.new_empty(*self.grid, self.size, self.size)
        stacks = [
            stack and tuple(stack.parts) for stack in (blend.gradient, blend.momentum, self.points)
        ]
        operands = *stacks, self.order, partial, self.healthy, tuple(weights), *self.sizes, each
        products[self.grid](*operands, *self.constants, **self.options)
        return partial

    def update(self, stacks: Sequence[Matrices], increments: Tensor) -> None:
        operands = (
            tuple(tuple(stack.parts) for stack in stacks),
            increments,
            self.order,
            self.healthy,
            *self.sizes,
        )
        update[*self.grid, len(stacks)](*operands, *self.constants, **self.options)


def _signs_as_products(partial: Tensor, step: CellStep) -> Tensor:
    """Products whose generators, under scales of 1, are the signs of those of `partial`."""
    slots, _ = cell_slots(step.points.rows, step.cells, partial.device)
    scales, size = step.scales.gather(1, step.order)[:, slots].flatten(0, 1), step.cell_size
    product = partial.sum(1, keepdim=True)
    real = product[:, 0, :size, :size]
    real.copy_(signs.skew_sign(generators(real, scales)) * 0.5**0.5)
    return product


def turn_cells(step: CellStep) -> None:
    """Three launches, for any number of matrices."""
    points, scales, size = step.points, step.scales.contiguous(), step.cell_size
    launcher = _Launcher(points, step.order, step.cells, step.blend.healthy)
    partial = launcher.products(step.blend)
    if step.seam:
        partial = partial.sum(1, keepdim=True)
        real = partial[:, 0, :size, :size].unflatten(0, (points.count, step.cells))
        real.copy_(step.seam(real))
    quintics = len(signs.QUINTICS) if step.signed else 0
    if quintics and size > LARGEST_SIGNED_CELL:
        partial, scales, quintics = _signs_as_products(partial, step), torch.ones_like(scales), 0
    step_sizes = step.step_size * step.weight
    if each := isinstance(step_sizes, Tensor):
        step_sizes = step_sizes.expand(points.count).contiguous()
    increments = torch.empty_like(partial[:, 0], memory_format=torch.contiguous_format)
    operands = partial, increments, launcher.order, scales, step_sizes, _quintics(scales.device)
    sizes = points.rows, step.cells, partial.shape[1], each, launcher.size, quintics
    cayley[launcher.grid[:1]](*operands, GENERATOR_CAP, *sizes, **launcher.options)
    launcher.update([points, *step.blend.carried], increments)


def sign_cells(vectors: Tensor, order: Tensor, cell_count: int) -> Tensor:
    """The same three passes, with the cell's own rows for both operands."""
    # With entries of at most 1, no Gram matrix overflows.
    vectors /= vectors.abs().amax((1, 2), keepdim=True).clamp_(min=1e-37)
    launcher = _Launcher(stack := Matrices.of(vectors), order, cell_count, None)
    grams = launcher.products(Blend(stack)).sum(1)
    increments, size = grams.clone(), triton.cdiv(stack.rows, cell_count)
    operands = increments, _quintics(vectors.device), launcher.size, len(signs.QUINTICS)
    whiten[launcher.grid[:1]](*operands, **launcher.options)
    launcher.update([stack], increments)
    return grams[:, :size, :size].unflatten(0, (stack.count, cell_count))


def shrink_cells(matrices: Tensor, grams: Tensor, order: Tensor, share: float) -> None:
    """The last pass, with the library's batched inverse."""
    launcher = _Launcher(stack := Matrices.of(matrices), order, grams.shape[1], None)
    padding = (0, launcher.size - grams.shape[-1]) * 2
    factors = torch.nn.functional.pad(shrinking(grams, share).flatten(0, 1), padding)
    launcher.update([stack], factors.contiguous())

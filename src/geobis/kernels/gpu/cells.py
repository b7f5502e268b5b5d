"""The partition step as three kernels: products, Cayley, update.

One program for each cell would leave most of a GPU idle, so the two passes over memory are also
split by columns. Partial sums are added in a fixed order: atomics would let replicas drift apart.
Nothing is autotuned, since a rerun would repeat an in-place update.
"""

from collections.abc import Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor

from geobis.kernels import signs
from geobis.kernels.gpu import squares
from geobis.kernels.gpu.parts import (
    constant,
    flag_of,
    kernel,
    locate,
    number_of,
    own,
    stack_of,
    tile,
    weights_of,
)
from geobis.kernels.gpu.squares import cell_rows, square
from geobis.kernels.matrices import Matrices
from geobis.kernels.operands import GENERATOR_CAP, CellStep, Direction
from geobis.kernels.pairs import cell_slots
from geobis.kernels.reference import generators

# The sign of a larger cell needs more shared memory than a program has.
LARGEST_SIGNED_CELL = 64
# Columns in one program.
SPAN = 512
# A product with a cell's rows takes this many at once, to fit 64 KiB of shared memory.
DEPTH = 16


@triton.jit
def _entries(source: tl.tuple, places: tl.tensor, inside: tl.tensor) -> tl.tensor:
    """Those of a matrix, or of a sum: (matrix, its weight), and at most one more such pair."""
    entries = tl.load(source[0] + places, mask=inside, other=0.0).to(tl.float32)
    if len(source) > 1:
        entries *= source[1]
    if len(source) > 2:
        entries += source[3] * tl.load(source[2] + places, mask=inside, other=0.0).to(tl.float32)
    return entries


@kernel("partial", "width")
def products(
    gradients: tl.tuple,
    momenta: tl.tuple,
    points: tl.tuple,
    weights: tl.tuple,
    partial: tl.tensor,
    order: tl.tensor,
    height: tl.tensor,
    width: tl.tensor,
    cells: tl.tensor,
    TRANSPOSED: tl.constexpr,
    SIZE: tl.constexpr,
    TILE: tl.constexpr,
    SPAN: tl.constexpr,
) -> None:
    """Mix one span of a cell's momentum and gradient, and multiply with that of the point."""
    matrix = tl.program_id(0) // cells
    total = tl.zeros((SIZE, SIZE), tl.float32)
    rows, real = cell_rows(order, height, cells, tl.arange(0, SIZE))
    point = locate(points, matrix, height, width)
    mixed: tl.tuple = locate(gradients, matrix, height, width), own(weights[1], matrix)
    if momenta is not None:
        mixed = mixed[0], mixed[1], locate(momenta, matrix, height, width), own(weights[0], matrix)
    begin = tl.program_id(1) * SPAN
    for left in range(begin, tl.minimum(begin + SPAN, width), TILE):
        columns = left + tl.arange(0, TILE)
        places = tile(rows, columns, height, width, TRANSPOSED)
        inside = real[:, None] & (columns[None, :] < width)
        entries = tl.trans(tl.load(point + places, mask=inside, other=0.0))
        total = tl.dot(_entries(mixed, places, inside), entries, total, input_precision="ieee")
    index = tl.program_id(0) * tl.num_programs(1) + tl.program_id(1)
    tl.store(partial + square(index, SIZE), total)


@triton.jit
def _turn(
    source: tl.tuple,
    increment: tl.tensor,
    order: tl.tensor,
    height: tl.tensor,
    width: tl.tensor,
    cells: tl.tensor,
    TRANSPOSED: tl.constexpr,
    SIZE: tl.constexpr,
    TILE: tl.constexpr,
    SPAN: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    """With X for the source's entries, write X + (R − I)X over its first matrix."""
    slots = tl.arange(0, SIZE)
    begin = tl.program_id(1) * SPAN
    rows, real = cell_rows(order, height, cells, slots)
    factors = increment + (tl.program_id(0).to(tl.int64) * SIZE + slots[:, None]) * SIZE
    for left in range(begin, tl.minimum(begin + SPAN, width), TILE):
        # The sum does not start from X, where each small term would lose its low bits.
        columns = left + tl.arange(0, TILE)
        change = tl.zeros((SIZE, TILE), tl.float32)
        for top in range(0, SIZE, DEPTH):
            some = top + tl.arange(0, DEPTH)
            others, taken = cell_rows(order, height, cells, some)
            sources = tile(others, columns, height, width, TRANSPOSED)
            terms = _entries(source, sources, taken[:, None] & (columns[None, :] < width))
            change = tl.dot(tl.load(factors + some[None, :]), terms, change, input_precision="ieee")
        places = tile(rows, columns, height, width, TRANSPOSED)
        inside = real[:, None] & (columns[None, :] < width)
        turned = _entries(source, places, inside) + change
        # Other threads may still be reading the rows that this one writes.
        tl.debug_barrier()
        tl.store(source[0] + places, turned, mask=inside)


@kernel("increment", "width")
def update(
    stacks: tl.tuple,
    mixed: tl.tuple,
    increment: tl.tensor,
    healthy: tl.tensor,
    order: tl.tensor,
    height: tl.tensor,
    width: tl.tensor,
    cells: tl.tensor,
    TRANSPOSED: tl.constexpr,
    SIZE: tl.constexpr,
    TILE: tl.constexpr,
    SPAN: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    """On one span of a cell, update and turn any momentum, and then turn the other stacks."""
    if tl.load(healthy) == 0:
        return
    matrix = tl.program_id(0) // cells
    if mixed is not None:
        old, new = locate(mixed[0], matrix, height, width), locate(mixed[1], matrix, height, width)
        mix = old, own(mixed[2], matrix), new, own(mixed[3], matrix)
        _turn(mix, increment, order, height, width, cells, TRANSPOSED, SIZE, TILE, SPAN, DEPTH)
    for index in tl.static_range(len(stacks)):
        one = (locate(stacks[index], matrix, height, width),)
        _turn(one, increment, order, height, width, cells, TRANSPOSED, SIZE, TILE, SPAN, DEPTH)


class _Launcher:
    """Launches the passes over the cells of stacks that are stored like `points`."""

    def __init__(self, points: Matrices, order: Tensor, cells: int) -> None:
        self.points = points
        self.order = order.contiguous()
        device = order.device
        self.size = size = max(DEPTH, triton.next_power_of_2(triton.cdiv(points.rows, cells)))
        self.grid = points.count * cells, triton.cdiv(points.columns, SPAN)
        self.options = {"num_warps": max(4, size // 8), "num_stages": 2 if size <= 32 else 1}
        self.quintics = constant(signs.QUINTICS, torch.float32, device)
        tiles = points.transposed, size, 64 if size <= 64 else 32, SPAN
        self._common = self.order, *points.shape[1:], cells, *tiles

    def squares(self) -> Tensor:
        """Room for a padded square matrix for each cell."""
        return self.points.like.new_empty(self.grid[0], self.size, self.size)

    def products(self, direction: Direction) -> Tensor:
        """A partial sum for each cell and span."""
        partial = self.points.like.new_empty(*self.grid, self.size, self.size)
        stacks = [
            each and stack_of(each)
            for each in (direction.gradient, direction.momentum, self.points)
        ]
        operands = *stacks, weights_of(direction, "followed"), partial
        products[self.grid](*operands, *self._common, **self.options)
        return partial

    def update(self, increments: Tensor, direction: Direction | None = None) -> None:
        """The one launch that writes to the operands."""
        stacks: Sequence[Matrices] = [self.points, *(direction.carried if direction else ())]
        mixed = None
        if direction and direction.momentum:
            assert direction.momentum in stacks
            stacks = [each for each in stacks if each is not direction.momentum]
            mixed = (
                stack_of(direction.momentum),
                stack_of(direction.gradient),
                *weights_of(direction, "stored"),
            )
        healthy = flag_of(direction.healthy if direction else None, self.points)
        operands = tuple(map(stack_of, stacks)), mixed, increments, healthy
        update[self.grid](*operands, *self._common, DEPTH, **self.options)


def _signs_as_products(partial: Tensor, step: CellStep) -> Tensor:
    """Products whose generators, under scales of 1, are the signs of those of `partial`."""
    slots, _ = cell_slots(step.points.rows, step.cells, partial.device)
    scales = step.scales.gather(1, step.order)[:, slots].flatten(0, 1)
    size = step.cell_size
    product = partial.sum(1, keepdim=True)
    real = product[:, 0, :size, :size]
    real.copy_(signs.skew_sign(generators(real, scales)) * 0.5**0.5)
    return product


def turn_cells(step: CellStep) -> None:
    """Three launches, for any number of matrices."""
    points = step.points
    scales = step.scales.contiguous()
    size = step.cell_size
    launcher = _Launcher(points, step.order, step.cells)
    partial = launcher.products(step.direction)
    if step.on_products:
        partial = partial.sum(1, keepdim=True)
        real = partial[:, 0, :size, :size].unflatten(0, (points.count, step.cells))
        real.copy_(step.on_products(real))
    quintics = len(signs.QUINTICS) if step.signed else 0
    if quintics and size > LARGEST_SIGNED_CELL:
        partial = _signs_as_products(partial, step)
        scales = torch.ones_like(scales)
        quintics = 0
    step_sizes = number_of(step.step_size * step.weight, points)
    increments = launcher.squares()
    operands = partial, increments, launcher.order, scales, step_sizes, launcher.quintics
    sizes = points.rows, step.cells, partial.shape[1], launcher.size, quintics
    squares.cayley[launcher.grid[:1]](*operands, GENERATOR_CAP, *sizes, **launcher.options)
    launcher.update(increments, step.direction)


def sign_cells(vectors: Tensor, order: Tensor, cell_count: int) -> None:
    """The same three passes, with the cell's own rows for both operands."""
    # With entries of at most 1, no Gram matrix overflows. This changes no sign.
    peaks = torch.linalg.vector_norm(vectors, torch.inf, (1, 2), keepdim=True)
    vectors /= peaks.clamp_(min=1e-37)
    launcher = _Launcher(stack := Matrices.of(vectors), order, cell_count)
    grams = launcher.products(Direction(stack)).sum(1)
    increments = launcher.squares()
    operands = grams, increments, launcher.quintics, launcher.size, len(signs.QUINTICS)
    squares.whiten[launcher.grid[:1]](*operands, **launcher.options)
    launcher.update(increments)

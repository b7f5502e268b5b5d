"""Single passes over the rows of matrices."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from geobis.kernels import reference
from geobis.kernels.gpu.parts import flag_of, kernel, locate, own, stack_of, weights_of
from geobis.kernels.matrices import Matrices
from geobis.kernels.operands import Direction

# The entries that a program takes at once. A narrow table has many rows in them.
BLOCK = 2048
# A longer row is shared among programs.
RUN = 8 * BLOCK


@kernel("width")
def multiply_rows(
    left: tl.tuple,
    right: tl.tuple,
    results: tl.tensor,
    height: tl.tensor,
    width: tl.tensor,
    run: tl.tensor,
    ROOT: tl.constexpr,
    ROWS: tl.constexpr,
    SPAN: tl.constexpr,
) -> None:
    """Some rows' products with their fellows over a run of spans, or their mean's `ROOT`."""
    blocks, runs = tl.cdiv(height, ROWS), tl.cdiv(width, run * SPAN)
    block, part = tl.program_id(0) // runs, tl.program_id(0) % runs
    matrix = block // blocks
    rows = block % blocks * ROWS + tl.arange(0, ROWS)
    one, other = locate(left, matrix, height, width), locate(right, matrix, height, width)
    total = tl.zeros((ROWS, SPAN), tl.float64)
    for span in range(part * run, tl.minimum((part + 1) * run, tl.cdiv(width, SPAN))):
        columns = span * SPAN + tl.arange(0, SPAN)
        places = rows[:, None].to(tl.int64) * width + columns[None, :]
        inside = (rows[:, None] < height) & (columns[None, :] < width)
        entries = tl.load(one + places, mask=inside, other=0.0).to(tl.float32).to(tl.float64)
        total += entries * tl.load(other + places, mask=inside, other=0.0).to(tl.float32)
    sums = tl.sum(total, 1)
    if ROOT:
        sums = tl.sqrt(sums / width).to(tl.float32)
    slots = (matrix.to(tl.int64) * height + rows) * runs + part
    tl.store(results + slots, sums, mask=rows < height)


def _multiply(left: Matrices, right: Matrices, root: bool) -> Tensor:
    count, height, width = left.shape
    dtype = torch.float32 if root else torch.float64
    span = min(BLOCK, triton.next_power_of_2(width))
    run = triton.cdiv(width if root else RUN, span)
    results = left.like.new_empty(count, height, triton.cdiv(width, run * span), dtype=dtype)
    programs = count * triton.cdiv(height, BLOCK // span) * results.shape[2]
    operands = stack_of(left), stack_of(right), results, height, width, run
    multiply_rows[(programs,)](*operands, root, BLOCK // span, span)
    return results.sum(2) if results.shape[2] > 1 else results[..., 0]


def row_sizes(matrices: Tensor) -> Tensor:
    rows = Matrices.of(matrices.contiguous().view(1, -1, matrices.shape[-1]))
    return _multiply(rows, rows, root=True).view(matrices.shape[:-1])


def row_products(left: Matrices, right: Matrices) -> Tensor:
    return _multiply(left, right, root=False)


@triton.jit
def _block(height: tl.tensor, width: tl.tensor, BLOCK: tl.constexpr) -> tl.tuple:
    """This program's matrix, its places there, and which of them are inside."""
    entries = height.to(tl.int64) * width
    blocks = tl.cdiv(entries, BLOCK)
    places = tl.program_id(0) % blocks * BLOCK + tl.arange(0, BLOCK)
    return tl.program_id(0) // blocks, places, places < entries


@triton.jit
def _by_row(
    numbers: tl.tensor, each: tl.tensor, matrix: tl.tensor, places: tl.tensor, width: tl.tensor
) -> tl.tensor:
    """The number for each place, where each matrix has `each`: one, or one for each row."""
    # The same for every thread, so most matrices are spared a division for each entry.
    if each == 1:
        values = tl.load(numbers + matrix) + tl.zeros(places.shape, numbers.dtype.element_ty)
    else:
        values = tl.load(numbers + matrix * each + tl.minimum(places // width, each - 1))
    return values.to(tl.float32)


def _blocks(stack: Matrices) -> tuple[int]:
    return (stack.count * triton.cdiv(stack.rows * stack.columns, BLOCK),)


@kernel("width")
def combine_block(
    targets: tl.tuple,
    sources: tl.tuple,
    keep: tl.tensor,
    gain: tl.tensor,
    healthy: tl.tensor,
    keeps: tl.tensor,
    gains: tl.tensor,
    height: tl.tensor,
    width: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    """targets ← keep·targets + gain·sources, on one block of entries."""
    matrix, places, inside = _block(height, width, BLOCK)
    target = locate(targets, matrix, height, width) + places
    total = tl.load(target, mask=inside, other=0.0) * _by_row(keep, keeps, matrix, places, width)
    if sources is not None:
        added = tl.load(locate(sources, matrix, height, width) + places, mask=inside, other=0.0)
        total += added * _by_row(gain, gains, matrix, places, width)
    if tl.load(healthy) != 0:
        tl.store(target, total, mask=inside)


def _each(numbers: Tensor, stack: Matrices) -> Tensor:
    return numbers.expand(stack.count, -1).contiguous()


def combine(
    targets: Matrices,
    keep: Tensor,
    sources: Matrices | None = None,
    gain: Tensor | None = None,
    healthy: Tensor | None = None,
) -> None:
    keep = _each(keep, targets)
    gain = keep if gain is None else _each(gain, targets)
    operands = stack_of(targets), sources and stack_of(sources), keep, gain
    sizes = keep.shape[1], gain.shape[1], *targets.shape[1:]
    combine_block[_blocks(targets)](*operands, flag_of(healthy, targets), *sizes, BLOCK)


@kernel("followed", "width")
def mix_block(
    gradients: tl.tuple,
    momenta: tl.tuple,
    points: tl.tuple,
    weights: tl.tuple,
    along: tl.tensor,
    followed: tl.tensor,
    healthy: tl.tensor,
    alongs: tl.tensor,
    height: tl.tensor,
    width: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    """Write both mixes of one block of entries."""
    matrix, places, inside = _block(height, width, BLOCK)
    momentum = locate(momenta, matrix, height, width) + places
    old = tl.load(momentum, mask=inside, other=0.0)
    new = tl.load(locate(gradients, matrix, height, width) + places, mask=inside, other=0.0)
    new = new.to(tl.float32)
    if points is not None:
        point = tl.load(locate(points, matrix, height, width) + places, mask=inside, other=0.0)
        new -= point * _by_row(along, alongs, matrix, places, width)
    result = old
    if tl.load(healthy) != 0:
        result = own(weights[0], matrix) * old + own(weights[1], matrix) * new
        stored = own(weights[2], matrix) * old + own(weights[3], matrix) * new
        tl.store(momentum, stored, mask=inside)
    tl.store(followed + matrix * height * width + places, result, mask=inside)


def mix(
    direction: Direction, points: Matrices | None = None, along: Tensor | None = None
) -> Matrices:
    gradient = direction.gradient
    if direction.momentum is None:
        return reference.mix(direction, points, along)
    followed = gradient.like.new_empty(gradient.stored.shape)
    stacks = [each and stack_of(each) for each in (gradient, direction.momentum, points)]
    weights = *weights_of(direction, "followed"), *weights_of(direction, "stored")
    along = None if along is None else _each(along, gradient)
    operands = *stacks, weights, along, followed, flag_of(direction.healthy, gradient)
    sizes = 0 if along is None else along.shape[1], *followed.shape[1:]
    mix_block[_blocks(gradient)](*operands, *sizes, BLOCK)
    return Matrices([followed], gradient.shape, gradient.transposed)


@kernel("width")
def adopt_block(
    masters: tl.tuple,
    halves: tl.tuple,
    changed: tl.tensor,
    height: tl.tensor,
    width: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    """Compare one block of a master with its half, and mend it."""
    matrix, places, inside = _block(height, width, BLOCK)
    master = locate(masters, matrix, height, width) + places
    rounded = tl.load(locate(halves, matrix, height, width) + places, mask=inside, other=0.0)
    exact = tl.load(master, mask=inside, other=0.0)
    if rounded.dtype == tl.bfloat16:
        # To the nearest, and a tie to the even. A cast would truncate in Triton's interpreter.
        bits = exact.to(tl.int32, bitcast=True)
        nearest = ((bits + 0x7FFF + (bits >> 16 & 1)) >> 16 << 16).to(tl.float32, bitcast=True)
    else:
        nearest = exact.to(rounded.dtype).to(tl.float32)
    differs = (nearest != rounded.to(tl.float32)) | (exact != exact)
    tl.store(master, rounded.to(tl.float32), mask=differs)
    tl.store(changed + tl.program_id(0), tl.max(differs.to(tl.int32), 0) > 0)


def adopt(masters: Matrices, halves: Matrices) -> Tensor:
    changed = masters.like.new_empty(_blocks(masters), dtype=torch.bool)
    operands = stack_of(masters), stack_of(halves), changed
    adopt_block[changed.shape](*operands, *masters.shape[1:], BLOCK)
    return changed.view(masters.count, -1)

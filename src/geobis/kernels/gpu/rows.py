"""Single passes over the rows of matrices."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from geobis.kernels.gpu.parts import locate
from geobis.kernels.matrices import Matrices

# The entries that a program takes at once. A narrow table has many rows in them.
BLOCK = 2048
RUN = 8 * BLOCK


@triton.jit
def multiply_rows(
    left: tl.tuple,
    right: tl.tuple,
    results: tl.tensor,
    count: tl.tensor,
    height: tl.tensor,
    width: tl.tensor,
    ROOT: tl.constexpr,
    ROWS: tl.constexpr,
    SPAN: tl.constexpr,
) -> None:
    """Some rows' products with their fellows, or the `ROOT` of their mean, in float64."""
    blocks = tl.cdiv(height, ROWS)
    matrix, rows = tl.program_id(0) // blocks, tl.program_id(0) % blocks * ROWS + tl.arange(0, ROWS)
    one = locate(left, matrix, count, height * width)
    other = locate(right, matrix, count, height * width)
    total = tl.zeros((ROWS, SPAN), tl.float64)
    for begin in range(0, width, SPAN):
        columns = begin + tl.arange(0, SPAN)
        places = rows[:, None].to(tl.int64) * width + columns[None, :]
        inside = (rows[:, None] < height) & (columns[None, :] < width)
        entries = tl.load(one + places, mask=inside, other=0.0).to(tl.float32).to(tl.float64)
        total += entries * tl.load(other + places, mask=inside, other=0.0).to(tl.float32)
    sums = tl.sum(total, 1)
    if ROOT:
        sums = tl.sqrt(sums / width).to(tl.float32)
    tl.store(results + matrix.to(tl.int64) * height + rows, sums, mask=rows < height)


def _multiply(left: Matrices, right: Matrices, results: Tensor, root: bool) -> Tensor:
    span = min(BLOCK, triton.next_power_of_2(left.columns))
    programs = left.count * triton.cdiv(left.rows, BLOCK // span)
    operands = tuple(left.parts), tuple(right.parts), results
    multiply_rows[(programs,)](*operands, *left.shape, root, BLOCK // span, span)
    return results


def row_sizes(matrices: Tensor) -> Tensor:
    rows = Matrices.of(matrices.contiguous().view(1, -1, matrices.shape[-1]))
    return _multiply(rows, rows, matrices.new_empty(matrices.shape[:-1]), root=True)


def row_products(left: Matrices, right: Matrices) -> Tensor:
    return _multiply(left, right, left.like.new_empty(left.shape[:2], dtype=torch.float64), False)


@triton.jit
def adopt_run(
    masters: tl.tuple,
    halves: tl.tuple,
    changed: tl.tensor,
    entries: tl.tensor,
    RUN: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Compare one run of a master with its half, and mend it."""
    matrix, count = tl.program_id(1), tl.num_programs(1)
    master, half = locate(masters, matrix, count, entries), locate(halves, matrix, count, entries)
    found = tl.zeros((BLOCK,), tl.int1)
    for begin in range(0, RUN, BLOCK):
        places = tl.program_id(0).to(tl.int64) * RUN + begin + tl.arange(0, BLOCK)
        rounded = tl.load(half + places, mask=places < entries, other=0.0)
        exact = tl.load(master + places, mask=places < entries, other=0.0)
        differs = exact.to(rounded.dtype).to(tl.float32) != rounded.to(tl.float32)
        tl.store(master + places, rounded.to(tl.float32), mask=differs)
        found |= differs
    slot = changed + matrix * tl.num_programs(0) + tl.program_id(0)
    tl.store(slot, tl.max(found.to(tl.int32), 0) > 0)


def adopt(masters: Matrices, halves: Matrices) -> Tensor:
    entries = masters.rows * masters.columns
    changed = masters.like.new_empty(masters.count, triton.cdiv(entries, RUN), dtype=torch.bool)
    adopt_run[changed.shape[::-1]](
        tuple(masters.parts), tuple(halves.parts), changed, entries, RUN, BLOCK
    )
    return changed

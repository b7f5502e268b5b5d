"""The products of a generator VXᵀ − XVᵀ with a few probes z, as V(Xᵀz) − X(Vᵀz).

Probes come four at a time, too few for `tl.dot`. `sums` holds Xᵀz and Vᵀz, in the shape
(count, 2, probes, columns).
"""

import triton
import triton.language as tl
from torch import Tensor

from geobis.kernels import reference
from geobis.kernels.gpu.parts import kernel, locate, stack_of, tile
from geobis.kernels.matrices import Matrices
from geobis.kernels.operands import AllReduce

TILE = 32
# Rows in one program, so that a thin matrix has many programs too.
SPAN = 4096


@triton.jit
def _weighted_rows(
    matrix: tl.tensor,
    columns: tl.tensor,
    weights: tl.tensor,
    pitch: tl.tensor,
    begin: tl.tensor,
    end: tl.tensor,
    height: tl.tensor,
    width: tl.tensor,
    TRANSPOSED: tl.constexpr,
    TILE: tl.constexpr,
) -> tl.tensor:
    """Four weighted sums of some rows, in these columns. The sets of weights are `pitch` apart."""
    total = tl.zeros((4, TILE, TILE), tl.float32)
    for top in range(begin, end, TILE):
        rows = top + tl.arange(0, TILE)
        places = tile(rows, columns, height, width, TRANSPOSED)
        inside = (rows[:, None] < height) & (columns[None, :] < width)
        entries = tl.load(matrix + places, mask=inside, other=0.0).to(tl.float32)
        four = weights + tl.arange(0, 4)[:, None] * pitch + rows[None, :]
        total += tl.load(four, mask=rows[None, :] < height, other=0.0)[:, :, None] * entries[None]
    return tl.sum(total, 1)


@kernel("width")
def sum_rows(
    points: tl.tuple,
    vectors: tl.tuple,
    probes: tl.tensor,
    sums: tl.tensor,
    pitch: tl.tensor,
    height: tl.tensor,
    width: tl.tensor,
    TRANSPOSED: tl.constexpr,
    TILE: tl.constexpr,
    SPAN: tl.constexpr,
) -> None:
    """One span's part of `sums`, for one tile of columns of one matrix, and four probes."""
    tiles = tl.cdiv(width, TILE)
    number = 4 * tl.num_programs(2)
    first = 4 * tl.program_id(2)
    matrix, begin = tl.program_id(0) // tiles, tl.program_id(1) * SPAN
    columns = tl.program_id(0) % tiles * TILE + tl.arange(0, TILE)
    point, vector = locate(points, matrix, height, width), locate(vectors, matrix, height, width)
    part = matrix.to(tl.int64) * tl.num_programs(1) + tl.program_id(1)
    lines = 2 * part * number + first + tl.arange(0, 4)
    target = sums + lines[:, None] * width + columns[None, :]
    inside = columns[None, :] < width
    own = probes + first * pitch
    end = tl.minimum(begin + SPAN, height)
    along = _weighted_rows(point, columns, own, pitch, begin, end, height, width, TRANSPOSED, TILE)
    tl.store(target, along, mask=inside)
    along = _weighted_rows(vector, columns, own, pitch, begin, end, height, width, TRANSPOSED, TILE)
    tl.store(target + number * width, along, mask=inside)


@kernel("width")
def measure_rows(
    points: tl.tuple,
    vectors: tl.tuple,
    sums: tl.tensor,
    results: tl.tensor,
    number: tl.tensor,
    height: tl.tensor,
    width: tl.tensor,
    BY_ROWS: tl.constexpr,
    SIZES: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    """For one tile of rows, write the products with each probe, or their root mean `SIZES`."""
    tiles = tl.cdiv(height, TILE)
    matrix = tl.program_id(0) // tiles
    rows = tl.program_id(0) % tiles * TILE + tl.arange(0, TILE)
    point, vector = locate(points, matrix, height, width), locate(vectors, matrix, height, width)
    places = matrix.to(tl.int64) * height + rows
    squares = tl.zeros((TILE,), tl.float64)
    for first in range(0, number, 4):
        own = sums + (2 * matrix.to(tl.int64) * number + first) * width
        # These are sums over columns, which are the rows of the transpose.
        products = _weighted_rows(vector, rows, own, width, 0, width, width, height, BY_ROWS, TILE)
        own += number * width
        products -= _weighted_rows(point, rows, own, width, 0, width, width, height, BY_ROWS, TILE)
        squares += tl.sum(products.to(tl.float64) * products.to(tl.float64), 0)
        if not SIZES:
            slots = places[None, :] * number + first + tl.arange(0, 4)[:, None]
            tl.store(results + slots, products, mask=rows[None, :] < height)
    if SIZES:
        tl.store(results + places, tl.sqrt(squares / number).to(tl.float32), mask=rows < height)


def probe_generators(
    points: Matrices,
    vectors: Matrices,
    probes: Tensor,
    over_rows: AllReduce | None = None,
    over_columns: AllReduce | None = None,
) -> Tensor:
    count, height, width = points.shape
    number = len(probes)
    stacks = stack_of(points), stack_of(vectors)
    transposed = points.transposed
    spans = triton.cdiv(height, SPAN)
    sums = probes.new_empty(count, spans, 2, number, width)
    sizes = height, width, transposed
    grid = count * triton.cdiv(width, TILE), spans, number // 4
    sum_rows[grid](*stacks, probes, sums, probes.stride(0), *sizes, TILE, SPAN)
    sums = sums.sum(1) if spans > 1 else sums[:, 0]
    sums = over_rows(sums) if over_rows else sums
    results = sums.new_empty(count, height, number if over_columns else 1)
    operands = *stacks, sums, results, number, height, width, not transposed, not over_columns
    measure_rows[(count * triton.cdiv(height, TILE),)](*operands, TILE)
    return reference.row_sizes(over_columns(results)) if over_columns else results[..., 0]

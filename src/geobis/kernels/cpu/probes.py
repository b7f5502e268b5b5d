"""The products of a generator VXᵀ − XVᵀ with a few probes z, as V(Xᵀz) − X(Vᵀz).

Probes come four at a time. `sums` holds Xᵀz and Vᵀz, in the shape (count, 2, probes, columns), with
the columns padded to whole strips. `addresses` has a row for X and one for V, whose type is that of
`element`.
"""

from typing import Any

import numpy as np

from geobis.kernels.cpu.simd import (
    add_totals,
    advance,
    kernel,
    lanes,
    load,
    load_strip,
    load_strip_until,
    load_until,
    part,
    pointer,
    prefetch,
    prefetch_strip,
    splat,
    splat_strip,
    start,
    store,
    strip_lanes,
)

# Rows that are summed in registers. The processor's prefetcher follows this many at once.
DEPTH = 16


@part
def _add_rows(
    rows: Any, depth: int, width: int, probes: Any, pitch: int, sums: Any, stride: int, column: int
) -> None:
    """Add one strip of some rows, weighted by each of four probes, to their four sums."""
    a, b = load_strip(sums, column), load_strip(sums, stride + column)
    c, d = load_strip(sums, 2 * stride + column), load_strip(sums, 3 * stride + column)
    whole = column + strip_lanes(rows) <= width
    for i in range(depth):
        row = advance(rows, i * width)
        prefetch_strip(row, DEPTH * width + column)
        strip = load_strip(row, column) if whole else load_strip_until(row, column, width)
        a += splat_strip(rows, probes[i]) * strip
        b += splat_strip(rows, probes[pitch + i]) * strip
        c += splat_strip(rows, probes[2 * pitch + i]) * strip
        d += splat_strip(rows, probes[3 * pitch + i]) * strip
    store(sums, column, a)
    store(sums, stride + column, b)
    store(sums, 2 * stride + column, c)
    store(sums, 3 * stride + column, d)


@part
def _add_band(
    rows: Any, depth: int, width: int, probes: Any, pitch: int, sums: Any, span: Any
) -> None:
    """`_add_rows` for all probes, and for the columns from `span[0]` to `span[1]`."""
    probe_count, stride = sums.shape
    for probe in range(0, probe_count, 4):
        weights, target = advance(probes, probe * pitch), advance(start(sums), probe * stride)
        for column in range(span[0], span[1], strip_lanes(target)):
            _add_rows(rows, depth, width, weights, pitch, target, stride, column)


@kernel
def sum_rows(
    first_task: int,
    last_task: int,
    addresses: Any,
    element: Any,
    probes: int,
    pitch: int,
    height: int,
    width: int,
    sums: Any,
) -> None:
    """Add to `sums`. A task is one strip of columns of one matrix."""
    step = strip_lanes(start(sums))
    strips = sums.shape[3] // step
    for index in range(first_task // strips, -(-last_task // strips)):
        begin = max(first_task - index * strips, 0) * step
        end = min(last_task - index * strips, strips) * step
        point, vectors = pointer(addresses[0, index], sums), pointer(addresses[1, index], element)
        for top in range(0, height, DEPTH):
            shared = min(DEPTH, height - top), width, advance(pointer(probes, sums), top), pitch
            _add_band(advance(point, top * width), *shared, sums[index, 0], (begin, end))
            _add_band(advance(vectors, top * width), *shared, sums[index, 1], (begin, end))


@part
def _add_dots(upper: Any, gap: int, width: int, sums: Any, stride: int, target: Any) -> None:
    """Add the dot products of two rows, `gap` apart, with four sums to `target[:8]`."""
    lower = advance(upper, gap)
    a0 = a1 = a2 = a3 = b0 = b1 = b2 = b3 = splat(sums, 0.0)
    for column in range(0, width, lanes(sums)):
        prefetch(lower, gap + column)
        prefetch(lower, 2 * gap + column)
        if column + lanes(sums) <= width:
            a, b = load(upper, column), load(lower, column)
        else:
            a, b = load_until(upper, column, width), load_until(lower, column, width)
        x0, x1 = load(sums, column), load(sums, stride + column)
        x2, x3 = load(sums, 2 * stride + column), load(sums, 3 * stride + column)
        a0, a1, a2, a3 = a0 + a * x0, a1 + a * x1, a2 + a * x2, a3 + a * x3
        b0, b1, b2, b3 = b0 + b * x0, b1 + b * x1, b2 + b * x2, b3 + b * x3
    add_totals(target, a0, a1, a2, a3)
    add_totals(advance(target, 4), b0, b1, b2, b3)


@kernel
def measure_rows(
    first_task: int,
    last_task: int,
    addresses: Any,
    element: Any,
    width: int,
    sums: Any,
    sizes: Any,
) -> None:
    """Fill `sizes` from `sums`. A task is two rows of one matrix."""
    _, _, probe_count, stride = sums.shape
    height = sizes.shape[1]
    dots = np.empty(16, sums.dtype)
    pairs = -(-height // 2)
    for task in range(first_task, last_task):
        index = task // pairs
        top = task % pairs * 2
        bottom = min(top + 1, height - 1)
        point = advance(pointer(addresses[0, index], sums), top * width)
        vectors = advance(pointer(addresses[1, index], element), top * width)
        upper_squares = lower_squares = 0.0
        for probe in range(0, probe_count, 4):
            dots[:] = 0.0
            first = advance(start(sums), (2 * index * probe_count + probe) * stride)
            second = advance(first, probe_count * stride)
            gap = (bottom - top) * width
            _add_dots(vectors, gap, width, first, stride, start(dots))
            _add_dots(point, gap, width, second, stride, advance(start(dots), 8))
            for slot in range(4):
                upper_squares += np.float64(dots[slot] - dots[8 + slot]) ** 2
                lower_squares += np.float64(dots[4 + slot] - dots[12 + slot]) ** 2
        sizes[index, top] = np.sqrt(upper_squares / probe_count)
        sizes[index, bottom] = np.sqrt(lower_squares / probe_count)


@part
def _dot_band(rows: Any, depth: int, length: int, probes: Any, sign: float, dots: Any) -> None:
    """Write each of some rows' products with each probe, times a sign, to `dots`."""
    probe_count, stride = probes.shape
    eight = advance(start(dots), probe_count * DEPTH)
    for probe in range(0, probe_count, 4):
        for top in range(0, depth, 2):
            for slot in range(8):
                eight[slot] = 0.0
            pair = advance(rows, top * length)
            gap = length if top + 1 < depth else 0
            _add_dots(pair, gap, length, advance(start(probes), probe * stride), stride, eight)
            for slot in range(8):
                dots[(probe + slot % 4) * DEPTH + top + slot // 4] = sign * eight[slot]


@kernel
def probe_transposed(
    first_task: int,
    last_task: int,
    addresses: Any,
    element: Any,
    probes: Any,
    height: int,
    width: int,
    products: Any,
) -> None:
    """Add to `products`, of shape (count, spans, probes, rows). A task is one span of columns.

    A column is stored whole, so its sums are at once complete, and one pass is enough.
    """
    _, spans, probe_count, stride = products.shape
    dots = np.empty(probe_count * DEPTH + 8, products.dtype)
    bands = -(-width // DEPTH)
    for task in range(first_task, last_task):
        index, span = task // spans, task % spans
        for band in range(span * bands // spans, (span + 1) * bands // spans):
            point = advance(pointer(addresses[0, index], products), band * DEPTH * height)
            vectors = advance(pointer(addresses[1, index], element), band * DEPTH * height)
            depth = min(DEPTH, width - band * DEPTH)
            shared = depth, height, start(dots), DEPTH, products[index, span], (0, stride)
            _dot_band(point, depth, height, probes, 1.0, dots)
            _add_band(vectors, *shared)
            _dot_band(vectors, depth, height, probes, -1.0, dots)
            _add_band(point, *shared)
    dots[0] = 0

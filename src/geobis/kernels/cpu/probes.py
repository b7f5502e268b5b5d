"""The products of a generator VXᵀ − XVᵀ with a few probes z, as V(Xᵀz) − X(Vᵀz).

Probes come four at a time. `sums` holds Xᵀz and Vᵀz, in the shape (count, 2, probes, columns), with
the columns padded to whole strips.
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
    pointer,
    splat,
    splat_strip,
    start,
    store,
    strip_lanes,
)

# Rows that are summed in registers. The processor's prefetcher follows this many at once.
DEPTH = 16


@kernel
def _add_rows(
    rows: Any, depth: int, width: int, probes: Any, pitch: int, sums: Any, stride: int, column: int
) -> None:
    """Add one strip of some rows, weighted by each of four probes, to their four sums."""
    a, b = load_strip(sums, column), load_strip(sums, stride + column)
    c, d = load_strip(sums, 2 * stride + column), load_strip(sums, 3 * stride + column)
    whole = column + strip_lanes(rows) <= width
    for i in range(depth):
        row = advance(rows, i * width)
        strip = load_strip(row, column) if whole else load_strip_until(row, column, width)
        a += splat_strip(rows, probes[i]) * strip
        b += splat_strip(rows, probes[pitch + i]) * strip
        c += splat_strip(rows, probes[2 * pitch + i]) * strip
        d += splat_strip(rows, probes[3 * pitch + i]) * strip
    store(sums, column, a)
    store(sums, stride + column, b)
    store(sums, 2 * stride + column, c)
    store(sums, 3 * stride + column, d)


@kernel
def sum_rows(
    first_task: int,
    last_task: int,
    points: Any,
    vectors: Any,
    probes: Any,
    pitch: int,
    height: int,
    width: int,
    sums: Any,
) -> None:
    """Fill `sums`. A task is one strip of columns of one matrix."""
    _, _, probe_count, stride = sums.shape
    step = strip_lanes(start(sums))
    strips = stride // step
    for index in range(first_task // strips, -(-last_task // strips)):
        begin = max(first_task - index * strips, 0) * step
        end = min(last_task - index * strips, strips) * step
        for operand in range(2):
            matrix = pointer(vectors[index] if operand else points[index], sums)
            own = advance(start(sums), (2 * index + operand) * probe_count * stride)
            for probe in range(probe_count):
                for column in range(begin, end, step):
                    store(own, probe * stride + column, splat_strip(own, 0.0))
            for top in range(0, height, DEPTH):
                rows, depth = advance(matrix, top * width), min(DEPTH, height - top)
                for probe in range(0, probe_count, 4):
                    weights = advance(pointer(probes, sums), probe * pitch + top)
                    target = advance(own, probe * stride)
                    for column in range(begin, end, step):
                        _add_rows(rows, depth, width, weights, pitch, target, stride, column)


@kernel
def _add_dots(upper: Any, lower: Any, width: int, sums: Any, stride: int, target: Any) -> None:
    """Add the dot products of two rows with four sums to `target[:8]`."""
    a0 = a1 = a2 = a3 = b0 = b1 = b2 = b3 = splat(sums, 0.0)
    for column in range(0, width, lanes(sums)):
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
    first_task: int, last_task: int, points: Any, vectors: Any, width: int, sums: Any, sizes: Any
) -> None:
    """Fill `sizes` from `sums`. A task is two rows of one matrix."""
    _, _, probe_count, stride = sums.shape
    height, dots = sizes.shape[1], np.empty(16, sums.dtype)
    pairs = -(-height // 2)
    for task in range(first_task, last_task):
        index, top = task // pairs, task % pairs * 2
        bottom = min(top + 1, height - 1)
        upper_squares = lower_squares = 0.0
        for probe in range(0, probe_count, 4):
            dots[:] = 0.0
            for operand in range(2):
                matrix = pointer(points[index] if operand else vectors[index], sums)
                other = advance(start(sums), ((2 * index + operand) * probe_count + probe) * stride)
                upper, lower = advance(matrix, top * width), advance(matrix, bottom * width)
                _add_dots(upper, lower, width, other, stride, advance(start(dots), 8 * operand))
            for slot in range(4):
                upper_squares += np.float64(dots[slot] - dots[8 + slot]) ** 2
                lower_squares += np.float64(dots[4 + slot] - dots[12 + slot]) ** 2
        sizes[index, top] = np.sqrt(upper_squares / probe_count)
        sizes[index, bottom] = np.sqrt(lower_squares / probe_count)

"""The partition step for one cell at a time, while its rows are in cache.

Rows are packed into zero-padded scratch, so the two products need no edge cases, and a width that
is a power of two does not pile every row onto the same cache sets. The rows of a
cell lie scattered, often in another core's cache, so each product prefetches what comes after it.
"""

from typing import Any

import numpy as np

from geobis.kernels.cpu.cayley import cayley_increment
from geobis.kernels.cpu.mixing import mix_row
from geobis.kernels.cpu.signs import SKEW_ROOM
from geobis.kernels.cpu.simd import (
    REGISTERS,
    add_totals,
    advance,
    kernel,
    lanes,
    load,
    load_strip,
    load_until,
    part,
    pointer,
    prefetch,
    prefetch_strip,
    splat,
    splat_strip,
    start,
    store,
    store_until,
    strip_lanes,
)

TILE = 4
# Rows of a tile whose sums are held at once. They must leave registers for the operands.
DOT_ROWS = REGISTERS // 8
# Columns in a pass of the product: one tile of momentum rows then stays in the first-level cache.
CHUNK = 1024


@part
def aligned(count: int, like: Any) -> Any:
    """Zeros that start on a cache line."""
    padded = np.zeros(count + 16, like.dtype)
    return padded[(-np.int64(padded.ctypes.data) % 64) // padded.itemsize :]


@part
def pack(source: Any, factor: float, target: Any, width: int) -> None:
    """Copy a multiple of a row, and pad it with zeros to whole vectors."""
    step = lanes(source)
    scale = splat(source, factor)
    whole = width - width % step
    for column in range(0, whole, step):
        store(target, column, scale * load(source, column))
    if whole < width:
        store(target, whole, scale * load_until(source, whole, width))


@part
def add_dot_tile(
    left: Any, right: Any, stride: int, width: int, target: Any, pitch: int, coming: Any
) -> None:
    """Add the dot products of `DOT_ROWS` rows of `left` with four of `right` to `target`."""
    a0 = a1 = a2 = a3 = b0 = b1 = b2 = b3 = splat(left, 0.0)
    c0 = c1 = c2 = c3 = d0 = d1 = d2 = d3 = splat(left, 0.0)
    for column in range(0, width, lanes(left)):
        prefetch(coming[0], column)
        prefetch(coming[1], column)
        x0, x1 = load(right, column), load(right, column + stride)
        x2, x3 = load(right, column + 2 * stride), load(right, column + 3 * stride)
        row = load(left, column)
        a0, a1, a2, a3 = a0 + row * x0, a1 + row * x1, a2 + row * x2, a3 + row * x3
        row = load(left, column + stride)
        b0, b1, b2, b3 = b0 + row * x0, b1 + row * x1, b2 + row * x2, b3 + row * x3
        if DOT_ROWS == 4:
            row = load(left, column + 2 * stride)
            c0, c1, c2, c3 = c0 + row * x0, c1 + row * x1, c2 + row * x2, c3 + row * x3
            row = load(left, column + 3 * stride)
            d0, d1, d2, d3 = d0 + row * x0, d1 + row * x1, d2 + row * x2, d3 + row * x3
    add_totals(target, a0, a1, a2, a3)
    add_totals(advance(target, pitch), b0, b1, b2, b3)
    if DOT_ROWS == 4:
        add_totals(advance(target, 2 * pitch), c0, c1, c2, c3)
        add_totals(advance(target, 3 * pitch), d0, d1, d2, d3)


@part
def add_increment(
    increment: Any,
    pitch: int,
    packed: Any,
    stride: int,
    matrix: Any,
    rows: Any,
    width: int,
    point: Any,
    coming: Any,
) -> None:
    """Write X + (R − I)X over the cell's rows: a small sum added last keeps its low bits."""
    size = len(rows)
    for column in range(0, width, strip_lanes(packed)):
        for i in range(0, size, TILE):
            first = second = third = fourth = splat_strip(packed, 0.0)
            factors = advance(increment, i * pitch)
            for row in range(i, min(i + TILE, len(coming))):
                prefetch_strip(point, coming[row] * width + column)
            for j in range(size):
                strip = load_strip(packed, j * stride + column)
                first += splat_strip(packed, factors[j]) * strip
                second += splat_strip(packed, factors[pitch + j]) * strip
                third += splat_strip(packed, factors[2 * pitch + j]) * strip
                fourth += splat_strip(packed, factors[3 * pitch + j]) * strip
            old = advance(packed, i * stride + column)
            first += load_strip(old, 0)
            store_until(advance(matrix, rows[i] * width), column, width, first)
            if i + 1 < size:
                second += load_strip(old, stride)
                store_until(advance(matrix, rows[i + 1] * width), column, width, second)
            if i + 2 < size:
                third += load_strip(old, 2 * stride)
                store_until(advance(matrix, rows[i + 2] * width), column, width, third)
            if i + 3 < size:
                fourth += load_strip(old, 3 * stride)
                store_until(advance(matrix, rows[i + 3] * width), column, width, fourth)


@kernel
def turn_cells(
    first_task: int,
    last_task: int,
    addresses: Any,
    weights: Any,
    step_sizes: Any,
    order: Any,
    scales: Any,
    cell_count: int,
    width: int,
    cap: float,
    quintics: Any,
    element: Any,
    held: Any,
    resuming: bool,
) -> None:
    """Turn the cells `first_task` to `last_task`, counted across matrices of one shape.

    Each matrix has a column of `addresses`: its gradient, its momentum (0 for none), its point and
    then what it carries. It has a row of the other arrays, with `weights` as for `mix_row`.
    The gradient has the type of `element`. If `held` has room, each cell stops at its products and
    leaves them there, until a second call is `resuming`.
    """
    height = order.shape[1]
    most = -(-height // cell_count)
    pitch = held.shape[-1]
    stride = width + -width % strip_lanes(start(scales)) + lanes(start(scales))
    room = 0 if quintics is None else SKEW_ROOM * (most + -most % strip_lanes(start(scales))) ** 2
    scratch = aligned((pitch + TILE) * stride + 2 * pitch * pitch + room, scales)
    precise = aligned(pitch * (2 * pitch + 1), step_sizes)
    packed = start(scratch)
    tile = advance(start(scratch), pitch * stride)
    product = advance(tile, TILE * stride)
    system = start(precise)
    spare, cell_scales = advance(product, pitch * pitch), advance(system, 2 * pitch * pitch)

    for task in range(first_task, last_task):
        index, cell = task // cell_count, task % cell_count
        begin = cell * height // cell_count
        end = (cell + 1) * height // cell_count
        rows = order[index, begin:end]
        size = end - begin
        gradient = pointer(addresses[0, index], element)
        momentum = pointer(addresses[1, index] or addresses[0, index], scales)
        point = pointer(addresses[2, index], scales)
        mix = advance(start(weights), 4 * index)

        for i in range(size):
            pack(advance(point, rows[i] * width), 1.0, advance(packed, i * stride), width)
            cell_scales[i] = scales[index, rows[i]]
        kept = advance(start(held), task * pitch * pitch)
        for entry in range(pitch * pitch):
            product[entry] = kept[entry] if resuming else 0.0
        for top in range(0, 0 if resuming else size, TILE):
            for i in range(top, min(top + TILE, size)):
                fresh, target = (
                    advance(gradient, rows[i] * width),
                    advance(tile, (i - top) * stride),
                )
                if addresses[1, index]:
                    mix_row(
                        advance(momentum, rows[i] * width), fresh, mix, target, width, None, None
                    )
                else:
                    pack(fresh, mix[1], target, width)
            for column in range(0, width, CHUNK):
                for j in range(0, size, TILE):
                    ahead = min(begin + top + TILE + min(j // TILE, TILE - 1), height - 1)
                    place = order[index, ahead] * width + column
                    for i in range(0, min(TILE, size - top), DOT_ROWS):
                        add_dot_tile(
                            advance(tile, i * stride + column),
                            advance(packed, j * stride + column),
                            stride,
                            min(CHUNK, width - column),
                            advance(product, (top + i) * pitch + j),
                            pitch,
                            (advance(momentum, place), advance(gradient, place)),
                        )
        if held.size and not resuming:
            # Beyond a short cell's size lie the products of an earlier cell's rows.
            for i in range(size):
                for j in range(size):
                    kept[i * pitch + j] = product[i * pitch + j]
            continue
        cayley_increment(
            product, size, pitch, cell_scales, step_sizes[index], cap, spare, system, quintics
        )
        for operand in range(2, len(addresses)):
            matrix = pointer(addresses[operand, index], scales)
            for i in range(size if operand > 2 else 0):
                pack(advance(matrix, rows[i] * width), 1.0, advance(packed, i * stride), width)
            coming = order[index, end : height if operand == len(addresses) - 1 else end]
            add_increment(product, pitch, packed, stride, matrix, rows, width, point, coming)
    # Numba frees an array after its last use, and pointers into it do not count as uses.
    scratch[0] = precise[0]

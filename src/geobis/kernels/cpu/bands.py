"""The partition step for matrices that are stored transposed, so that cells are made of columns.

A cell's entries then lie scattered over every stored row. So the passes go by *bands* of stored
rows, one vector deep. Transposed in cache, a band has each column in a vector, and a cell is a few
loads. The products, the solve and the update are three launches, with the operands of `turn_cells`.
"""

from typing import Any

from geobis.kernels.cpu.cayley import cayley_increment
from geobis.kernels.cpu.cells import aligned, pack
from geobis.kernels.cpu.mixing import mix_row
from geobis.kernels.cpu.signs import SKEW_ROOM
from geobis.kernels.cpu.simd import (
    advance,
    inlined,
    kernel,
    lanes,
    load,
    part,
    pointer,
    prefetch,
    splat,
    start,
    store,
    strip_lanes,
    transpose_tile,
)


@part
def _read_band(band: Any, stride: int, depth: int, height: int, columns: Any) -> None:
    """Write each column of `depth` rows to a vector, padded with zeros."""
    side = lanes(band)
    whole = height - height % side if depth == side else 0
    for left in range(0, whole, side):
        transpose_tile(advance(band, left), stride, advance(columns, left * side), side)
    for column in range(whole, height):
        for row in range(side):
            columns[column * side + row] = band[row * stride + column] if row < depth else 0.0


@part
def _write_band(columns: Any, depth: int, height: int, band: Any) -> None:
    side = lanes(band)
    whole = height - height % side if depth == side else 0
    for left in range(0, whole, side):
        transpose_tile(advance(columns, left * side), side, advance(band, left), height)
    for column in range(whole, height):
        for row in range(depth):
            band[row * height + column] = columns[column * side + row]


@inlined
def _take_cell(columns: Any, chosen: Any, size: int, pitch: int, cell: Any) -> None:
    side = lanes(cell)
    for i in range(size):
        store(cell, i * side, load(columns, chosen[i] * side))
    for i in range(size, pitch):
        store(cell, i * side, splat(cell, 0.0))


@inlined
def _add_product(
    factors: Any, pitch: int, vectors: Any, stride: int, depth: int, target: Any, spacing: int
) -> None:
    """To eight vectors `spacing` apart, add eight rows of factors times `depth` vectors."""
    a = b = c = d = e = f = g = h = splat(target, 0.0)
    for k in range(depth):
        vector = load(vectors, k * stride)
        a += splat(target, factors[k]) * vector
        b += splat(target, factors[pitch + k]) * vector
        c += splat(target, factors[2 * pitch + k]) * vector
        d += splat(target, factors[3 * pitch + k]) * vector
        e += splat(target, factors[4 * pitch + k]) * vector
        f += splat(target, factors[5 * pitch + k]) * vector
        g += splat(target, factors[6 * pitch + k]) * vector
        h += splat(target, factors[7 * pitch + k]) * vector
    store(target, 0, load(target, 0) + a)
    store(target, spacing, load(target, spacing) + b)
    store(target, 2 * spacing, load(target, 2 * spacing) + c)
    store(target, 3 * spacing, load(target, 3 * spacing) + d)
    store(target, 4 * spacing, load(target, 4 * spacing) + e)
    store(target, 5 * spacing, load(target, 5 * spacing) + f)
    store(target, 6 * spacing, load(target, 6 * spacing) + g)
    store(target, 7 * spacing, load(target, 7 * spacing) + h)


@kernel
def multiply(
    first_task: int,
    last_task: int,
    addresses: Any,
    weights: Any,
    order: Any,
    width: int,
    element: Any,
    products: Any,
) -> None:
    """Mix, and fill `products`: (count, spans, cells, pitch, pitch). A task is one span."""
    _, spans, cell_count, pitch, _ = products.shape
    height = order.shape[1]
    side = lanes(start(products))
    stride = height + -height % side + side
    bands = -(-width // side)
    scratch = aligned(3 * side * (stride + pitch), products)
    mixed = start(scratch)
    followed, points = advance(mixed, side * stride), advance(mixed, 2 * side * stride)
    left = advance(mixed, 3 * side * stride)
    right, lying = advance(left, side * pitch), advance(left, 2 * side * pitch)

    for task in range(first_task, last_task):
        index, span = task // spans, task % spans
        gradient = pointer(addresses[0, index], element)
        momentum = pointer(addresses[1, index] or addresses[2, index], products)
        point = pointer(addresses[2, index], products)
        mix = advance(start(weights), 4 * index)
        sums = advance(start(products), task * cell_count * pitch * pitch)
        for entry in range(cell_count * pitch * pitch):
            sums[entry] = 0.0
        for band in range(span * bands // spans, (span + 1) * bands // spans):
            top = band * side * height
            depth = min(side, width - band * side)
            for row in range(depth):
                place = top + row * height
                target = advance(mixed, row * stride)
                if addresses[1, index]:
                    old, new = advance(momentum, place), advance(gradient, place)
                    mix_row(old, new, mix, target, height, None, None)
                else:
                    pack(advance(gradient, place), mix[1], target, height)
            _read_band(mixed, stride, depth, height, followed)
            _read_band(advance(point, top), height, depth, height, points)
            for cell in range(cell_count):
                begin = cell * height // cell_count
                end = (cell + 1) * height // cell_count
                chosen = advance(start(order), index * height + begin)
                size = end - begin
                for line in range(height + begin, height + end):
                    prefetch(point, top + line * side)
                    prefetch(momentum, top + line * side)
                    prefetch(gradient, top + line * side)
                _take_cell(followed, chosen, size, pitch, left)
                _take_cell(points, chosen, size, pitch, right)
                for j in range(0, size, side):
                    transpose_tile(advance(right, j * side), side, lying, side)
                    for i in range(0, size, 8):
                        target = advance(sums, (cell * pitch + i) * pitch + j)
                        _add_product(
                            advance(left, i * side), side, lying, side, side, target, pitch
                        )
    scratch[0] = 0


@kernel
def solve(
    first_task: int,
    last_task: int,
    products: Any,
    step_sizes: Any,
    order: Any,
    scales: Any,
    cap: float,
    quintics: Any,
) -> None:
    """Add up each cell's spans, and write R − I over the first."""
    _, spans, cell_count, pitch, _ = products.shape
    height = order.shape[1]
    area = pitch * pitch
    room = 0 if quintics is None else SKEW_ROOM * (pitch + -pitch % strip_lanes(start(scales))) ** 2
    scratch, precise = aligned(area + room, scales), aligned(2 * area + pitch, step_sizes)
    cell_scales = advance(start(precise), 2 * area)
    for task in range(first_task, last_task):
        index, cell = task // cell_count, task % cell_count
        begin = cell * height // cell_count
        end = (cell + 1) * height // cell_count
        product = advance(start(products), (index * spans * cell_count + cell) * area)
        for span in range(1, spans):
            other = advance(product, span * cell_count * area)
            for entry in range(0, area, lanes(product)):
                store(product, entry, load(product, entry) + load(other, entry))
        for i in range(end - begin):
            cell_scales[i] = scales[index, order[index, begin + i]]
        spare = start(scratch)
        system = start(precise)
        step_size = step_sizes[index]
        cayley_increment(
            product, end - begin, pitch, cell_scales, step_size, cap, spare, system, quintics
        )
    scratch[0] = precise[0]


@kernel
def update(
    first_task: int, last_task: int, addresses: Any, order: Any, width: int, increments: Any
) -> None:
    """X ← X + (R − I)X, for each operand from the point on. A task is one band of one matrix."""
    _, spans, cell_count, pitch, _ = increments.shape
    height = order.shape[1]
    side = lanes(start(increments))
    bands = -(-width // side)
    scratch = aligned(side * (height + pitch + 8), increments)
    columns = start(scratch)
    old = advance(start(scratch), side * height)
    new = advance(old, side * pitch)

    for task in range(first_task, last_task):
        index = task // bands
        top = task % bands * side
        depth = min(side, width - top)
        factors = advance(start(increments), index * spans * cell_count * pitch * pitch)
        for operand in range(2, len(addresses)):
            band = advance(pointer(addresses[operand, index], increments), top * height)
            _read_band(band, height, depth, height, columns)
            for cell in range(cell_count):
                begin = cell * height // cell_count
                end = (cell + 1) * height // cell_count
                chosen = advance(start(order), index * height + begin)
                size = end - begin
                _take_cell(columns, chosen, size, pitch, old)
                for i in range(0, size, 8):
                    for slot in range(8):
                        store(new, slot * side, load(old, (i + slot) * side))
                        prefetch(band, (height + begin + i + slot) * side)
                    rows = advance(factors, (cell * pitch + i) * pitch)
                    _add_product(rows, pitch, old, side, size, new, side)
                    for slot in range(min(8, size - i)):
                        store(columns, chosen[i + slot] * side, load(new, slot * side))
            _write_band(columns, depth, height, band)
    scratch[0] = 0

"""Single passes over the rows of matrices."""

from typing import Any

import numpy as np

from geobis.kernels.cpu.simd import (
    advance,
    inlined,
    kernel,
    lanes,
    load_strip,
    load_strip_until,
    load_until,
    load_wide,
    part,
    pointer,
    prefetch,
    splat,
    splat_strip,
    start,
    store_until,
    strip_lanes,
    total,
    transpose_tile,
)

BAND = 64
RUN = 2**14


@part
def _squares(row: Any, width: int, factor: float) -> float:
    step = strip_lanes(row)
    scale = splat_strip(row, factor)
    whole = width - width % step
    strip = load_strip_until(row, whole, width) * scale
    squares = strip * strip
    for column in range(0, whole, step):
        strip = load_strip(row, column) * scale
        squares += strip * strip
    return total(squares) / factor**2


@part
def row_squares(row: Any, width: int) -> float:
    """The sum of a row's squares, whatever their scale and number."""
    result = 0.0
    # A longer sum in float32 would drop its small terms.
    for begin in range(0, width, RUN):
        run = advance(row, begin)
        length = min(RUN, width - begin)
        squares = _squares(run, length, 1.0)
        if not 1e-30 < squares < 1e30:
            # Squares may have left the range of float32, so sum them again, scaled.
            squares = _squares(run, length, 2.0**80 if squares < 1.0 else 2.0**-80)
        result += squares
    return result


@kernel
def row_sizes(first_row: int, last_row: int, address: int, width: int, sizes: Any) -> None:
    """The root mean square of each row."""
    for index in range(first_row, last_row):
        row = advance(pointer(address, sizes), index * width)
        sizes[index] = np.sqrt(row_squares(row, width) / width)


@inlined
def run_of(task: int, height: int, width: int) -> tuple[int, int, int, int]:
    """A matrix, a row, and the offset and length of a run. Long rows are shared by threads."""
    runs = -(-width // RUN)
    line = task // runs
    begin = task % runs * RUN
    return line // height, line % height, line % height * width + begin, min(RUN, width - begin)


@inlined
def own(numbers: Any, index: int, row: int) -> float:
    """A number that is given for each row, or for each matrix."""
    return numbers[index, min(row, numbers.shape[1] - 1)]


@kernel
def row_products(
    first_task: int, last_task: int, addresses: Any, width: int, like: Any, sums: Any
) -> None:
    """Dot products in float64, of each run of the two stacks of `addresses`."""
    step = lanes(start(sums))
    for task in range(first_task, last_task):
        index, _, offset, length = run_of(task, sums.shape[1], width)
        left = advance(pointer(addresses[0, index], like), offset)
        right = advance(pointer(addresses[1, index], like), offset)
        even = odd = splat(start(sums), 0.0)
        for column in range(0, length, 2 * step):
            even += load_wide(left, column, length) * load_wide(right, column, length)
            odd += load_wide(left, column + step, length) * load_wide(right, column + step, length)
        start(sums)[task] = total(even + odd)


@kernel
def combine(
    first_task: int,
    last_task: int,
    addresses: Any,
    height: int,
    width: int,
    like: Any,
    keep: Any,
    gain: Any,
) -> None:
    """Write a sum of the two stacks of `addresses` over the first."""
    for task in range(first_task, last_task):
        index, row, offset, length = run_of(task, height, width)
        target = advance(pointer(addresses[0, index], like), offset)
        source = advance(pointer(addresses[1, index], like), offset)
        old, new = splat(target, own(keep, index, row)), splat(target, own(gain, index, row))
        for column in range(0, length, lanes(target)):
            kept = old * load_until(target, column, length)
            store_until(target, column, length, kept + new * load_until(source, column, length))


@kernel
def peaks(
    first_share: int, last_share: int, table: Any, entries: int, magnitude: Any, found: Any
) -> None:
    """Each tensor's largest magnitude in equal shares of all the entries.

    `table` has the addresses, and then the sizes. Entries are read as unsigned integers and masked
    by `magnitude`. That keeps their order, with NaN above infinity.
    """
    begin, end = first_share * entries // len(found), last_share * entries // len(found)
    for tensor in range(table.shape[1]):
        run = advance(pointer(table[0, tensor], found), max(begin, 0))
        largest = found.dtype.type(0)
        for entry in range(min(end, table[1, tensor]) - max(begin, 0)):
            largest = max(largest, found.dtype.type(run[entry] & magnitude))
        found[first_share, tensor] = largest
        begin, end = begin - table[1, tensor], end - table[1, tensor]


@kernel
def adopt(first_task: int, last_task: int, addresses: Any, entries: int, changed: Any) -> None:
    """Compare runs of float32 masters with their bfloat16 halves, bit for bit, and mend them."""
    words = np.empty(0, np.uint32)
    halves = np.empty(0, np.uint16)
    runs = changed.shape[1]
    for task in range(first_task, last_task):
        index = task // runs
        begin = task % runs * RUN
        master = advance(pointer(addresses[0, index], words), begin)
        half = advance(pointer(addresses[1, index], halves), begin)
        length = entries - begin
        differences = np.uint16(0)
        for entry in range(min(RUN, length)):
            differences = np.uint16(differences | _rounded(master[entry]) ^ half[entry])
        changed[index, task % runs] = differences != 0
        for entry in range(min(RUN, length) if differences else 0):
            if _rounded(master[entry]) != half[entry]:
                master[entry] = np.uint32(half[entry]) << 16


@inlined
def _rounded(word: Any) -> Any:
    """The upper half of a float32's bits, rounded to the nearest, and to even on a tie."""
    return np.uint16(np.uint32(word + np.uint32(0x7FFF) + (word >> 16 & 1)) >> 16)


@kernel
def transpose(
    first_task: int, last_task: int, addresses: Any, height: int, width: int, like: Any
) -> None:
    """Transpose bands of `BAND` source columns, from the first stack to the second."""
    bands = -(-width // BAND)
    side = lanes(start(like))
    for task in range(first_task, last_task):
        index = task // bands
        left = task % bands * BAND
        right = min(left + BAND, width)
        reading, writing = pointer(addresses[0, index], like), pointer(addresses[1, index], like)
        for top in range(0, height, side):
            for column in range(left, right, side):
                if top + side <= height and column + side <= width:
                    # The tile below lies on other pages, where the processor does not look ahead.
                    for row in range(top + side, top + 2 * side):
                        prefetch(reading, row * width + column)
                    transpose_tile(
                        advance(reading, top * width + column),
                        width,
                        advance(writing, column * height + top),
                        height,
                    )
                    continue
                for j in range(column, min(column + side, width)):
                    for i in range(top, min(top + side, height)):
                        writing[j * height + i] = reading[i * width + j]

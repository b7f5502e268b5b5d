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
    load_wide,
    pointer,
    prefetch,
    splat,
    splat_strip,
    start,
    strip_lanes,
    total,
    transpose_tile,
)

BAND = 64
RUN = 2**14


@kernel
def _squares(row: Any, width: int, factor: float) -> float:
    step, scale = strip_lanes(row), splat_strip(row, factor)
    whole = width - width % step
    strip = load_strip_until(row, whole, width) * scale
    squares = strip * strip
    for column in range(0, whole, step):
        strip = load_strip(row, column) * scale
        squares += strip * strip
    return total(squares) / factor**2


@kernel
def row_squares(row: Any, width: int) -> float:
    """The sum of a row's squares, whatever their scale and number."""
    result = 0.0
    # A longer sum in float32 would drop its small terms.
    for begin in range(0, width, RUN):
        run, length = advance(row, begin), min(RUN, width - begin)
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


@kernel
def row_products(
    first_row: int, last_row: int, addresses: Any, width: int, like: Any, products: Any
) -> None:
    """Dot products in float64, of rows counted across the two stacks of `addresses`."""
    height, step = products.shape[1], lanes(start(products))
    for task in range(first_row, last_row):
        index, row = task // height, task % height
        left = advance(pointer(addresses[0, index], like), row * width)
        right = advance(pointer(addresses[1, index], like), row * width)
        even = odd = splat(start(products), 0.0)
        for column in range(0, width, 2 * step):
            even += load_wide(left, column, width) * load_wide(right, column, width)
            odd += load_wide(left, column + step, width) * load_wide(right, column + step, width)
        products[index, row] = total(even + odd)


@kernel
def scale_rows(
    first_row: int, last_row: int, addresses: Any, width: int, factors: Any, divide: bool
) -> None:
    """Write each row of the first stack of `addresses`, times or over its factor, to the second."""
    height = factors.shape[1]
    for task in range(first_row, last_row):
        index, row = task // height, task % height
        source = advance(pointer(addresses[0, index], factors), row * width)
        target = advance(pointer(addresses[1, index], factors), row * width)
        factor = factors[index, row]
        if divide:
            for column in range(width):
                target[column] = source[column] / factor
        else:
            for column in range(width):
                target[column] = source[column] * factor


@kernel
def peaks(first_task: int, last_task: int, table: Any, magnitude: Any, found: Any) -> None:
    """The largest magnitude in each run of `RUN` entries, counted across tensors.

    A row of `table` is a tensor's address, its entries and its first run. Entries are read as
    unsigned integers and masked by `magnitude`. That keeps their order, with NaN above infinity.
    """
    for tensor in range(len(table)):
        address, entries, first = table[tensor, 0], table[tensor, 1], table[tensor, 2]
        for task in range(max(first, first_task), min(first - (-entries // RUN), last_task)):
            begin = (task - first) * RUN
            run, largest = advance(pointer(address, found), begin), found.dtype.type(0)
            for entry in range(min(RUN, entries - begin)):
                largest = max(largest, found.dtype.type(run[entry] & magnitude))
            found[task] = largest


@kernel
def adopt(first_task: int, last_task: int, addresses: Any, entries: int, changed: Any) -> None:
    """Compare runs of float32 masters with their bfloat16 halves, bit for bit, and mend them."""
    words, halves, runs = np.empty(0, np.uint32), np.empty(0, np.uint16), changed.shape[1]
    for task in range(first_task, last_task):
        index, begin = task // runs, task % runs * RUN
        master = advance(pointer(addresses[0, index], words), begin)
        half, length = advance(pointer(addresses[1, index], halves), begin), entries - begin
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
    first_task: int, last_task: int, sources: Any, targets: Any, height: int, width: int, like: Any
) -> None:
    """Transpose bands of `BAND` source columns, counted across the matrices at these addresses."""
    bands = -(-width // BAND)
    side = lanes(start(like))
    for task in range(first_task, last_task):
        index, left = task // bands, task % bands * BAND
        right = min(left + BAND, width)
        reading, writing = pointer(sources[index], like), pointer(targets[index], like)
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

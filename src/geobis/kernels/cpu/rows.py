"""Single passes over the rows of matrices."""

from typing import Any

import numpy as np

from geobis.kernels.cpu.simd import (
    advance,
    kernel,
    lanes,
    load_strip,
    load_strip_until,
    pointer,
    prefetch,
    splat_strip,
    start,
    strip_lanes,
    total,
    transpose_tile,
)
from geobis.kernels.cpu.threads import in_parallel

BAND = 64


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
def row_sizes(first_row: int, last_row: int, places: Any, sizes: Any) -> None:
    """The root mean square of each row. A place is (address, width, first row, last row)."""
    for place in range(len(places)):
        address, width, begin = places[place, 0], places[place, 1], places[place, 2]
        for index in range(max(begin, first_row), min(places[place, 3], last_row)):
            row = advance(pointer(address, sizes), (index - begin) * width)
            squares = _squares(row, width, 1.0)
            if not 1e-30 < squares < 1e30:
                # Squares may have left the range of float32, so sum them again, scaled.
                squares = _squares(row, width, 2.0**80 if squares < 1.0 else 2.0**-80)
            sizes[index] = np.sqrt(squares / width)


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


def measure_in_parallel(addresses: Any, width: int, sizes: Any) -> None:
    """Launch `row_sizes` on matrices of one shape, each with its row of `sizes`."""
    places = np.empty((len(addresses), 4), np.int64)
    places[:, 0], places[:, 1] = addresses, width
    places[:, 2] = np.arange(0, sizes.size, sizes.shape[1])
    places[:, 3] = places[:, 2] + sizes.shape[1]
    in_parallel(row_sizes, sizes.size, sizes.size * width, places, sizes.reshape(-1))


def transpose_in_parallel(sources: Any, targets: Any, height: int, width: int, like: Any) -> None:
    """Launch `transpose` on sources of this shape, whose entries have the type of `like`'s."""
    tasks, work = len(sources) * -(-width // BAND), len(sources) * height * width
    in_parallel(transpose, tasks, work, sources, targets, height, width, like)

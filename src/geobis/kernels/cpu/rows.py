"""Single passes over the rows of matrices."""

from typing import Any

import numpy as np

from geobis.kernels.cpu.simd import (
    advance,
    kernel,
    lanes,
    load_strip,
    load_strip_until,
    splat_strip,
    start,
    strip_lanes,
    total,
    transpose_tile,
)

BAND = 64


@kernel
def row_sizes(first_row: int, last_row: int, rows: Any, sizes: Any) -> None:
    """The root mean square of each row."""
    width = rows.shape[1]
    step = strip_lanes(start(rows))
    whole = width - width % step
    for index in range(first_row, last_row):
        row = advance(start(rows), index * width)
        strip = load_strip_until(row, whole, width)
        squares = strip * strip
        for column in range(0, whole, step):
            strip = load_strip(row, column)
            squares += strip * strip
        result = np.float64(total(squares))
        if not 1e-30 < result < 1e30:
            # Squares may have left the range of float32, so sum them again, scaled.
            factor = 2.0**80 if result < 1.0 else 2.0**-80
            strip = load_strip_until(row, whole, width) * splat_strip(row, factor)
            squares = strip * strip
            for column in range(0, whole, step):
                strip = load_strip(row, column) * splat_strip(row, factor)
                squares += strip * strip
            result = total(squares) / factor**2
        sizes[index] = np.sqrt(result / width)


@kernel
def transpose(first_task: int, last_task: int, source: Any, target: Any) -> None:
    """Transpose bands of `BAND` source columns, counted across the batch."""
    _, height, width = source.shape
    bands = -(-width // BAND)
    side = lanes(start(source))
    for task in range(first_task, last_task):
        index, left = task // bands, task % bands * BAND
        right = min(left + BAND, width)
        reading = advance(start(source), index * height * width)
        writing = advance(start(target), index * height * width)
        for top in range(0, height, side):
            for column in range(left, right, side):
                if top + side <= height and column + side <= width:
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

"""The sign of each cell of a table's rows. Cells are as in `cells`."""

from typing import Any

import numpy as np

from geobis.kernels.cpu.cells import (
    CHUNK,
    DOT_ROWS,
    TILE,
    add_dot_tile,
    add_increment,
    aligned,
    pack,
)
from geobis.kernels.cpu.rows import row_squares
from geobis.kernels.cpu.signs import WHITENING_ROOM, whiten
from geobis.kernels.cpu.simd import advance, kernel, lanes, start, strip_lanes


@kernel
def sign_cells(
    first_task: int,
    last_task: int,
    vectors: Any,
    order: Any,
    quintics: Any,
    cell_count: int,
) -> None:
    """Replace rows by their cell's sign."""
    _, height, width = vectors.shape
    most = -(-height // cell_count)
    strip = strip_lanes(start(vectors))
    stride = width + -width % strip + lanes(start(vectors))
    widest = most + -most % strip
    scratch = aligned((most + TILE) * stride + WHITENING_ROOM * widest * widest, vectors)
    packed = start(scratch)
    room = advance(start(scratch), (most + TILE) * stride)

    for task in range(first_task, last_task):
        index, cell = task // cell_count, task % cell_count
        begin = cell * height // cell_count
        end = (cell + 1) * height // cell_count
        rows = order[index, begin:end]
        size = end - begin
        matrix = advance(start(vectors), index * height * width)
        pitch = size + -size % strip
        squares = 0.0
        for row in rows:
            squares += row_squares(advance(matrix, row * width), width)
        # The rows of a larger cell may still lie in the last slot.
        scratch[size * stride : (size + 1) * stride] = 0
        factor = min(1 / np.sqrt(squares), np.finfo(vectors.dtype).max)
        for i in range(size):
            pack(advance(matrix, rows[i] * width), factor, advance(packed, i * stride), width)
        for entry in range(WHITENING_ROOM * pitch * pitch):
            room[entry] = 0.0
        for column in range(0, width, CHUNK):
            for i in range(0, size, DOT_ROWS):
                left = advance(packed, i * stride + column)
                span = min(CHUNK, width - column)
                for j in range(0, i + DOT_ROWS, TILE):
                    right = advance(packed, j * stride + column)
                    target = advance(room, i * pitch + j)
                    add_dot_tile(left, right, stride, span, target, pitch, (left, left))
        for i in range(size):
            for j in range(i + 1):
                room[j * pitch + i] = room[i * pitch + j]
        increment = whiten(room, size, pitch, quintics)
        for i in range(size):
            increment[i * pitch + i] -= 1.0
        coming = order[index, end:]
        add_increment(increment, pitch, packed, stride, matrix, rows, width, matrix, coming)
    # Numba frees an array after its last use, and pointers into it do not count as uses.
    scratch[0] = 0

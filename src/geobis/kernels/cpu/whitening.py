"""Multiplying the rows of each cell by a function of a Gram matrix. Cells are as in `cells`."""

from typing import Any

import numpy as np

from geobis.kernels.cpu.cayley import invert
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
    grams: Any,
    squares: Any,
) -> None:
    """Replace rows by their cell's sign. Note its squared norm, and its Gram matrix over that."""
    (_, height, width), (_, cell_count, most, _) = vectors.shape, grams.shape
    strip = strip_lanes(start(vectors))
    stride, widest = width + -width % strip + lanes(start(vectors)), most + -most % strip
    scratch = aligned((most + TILE) * stride + WHITENING_ROOM * widest * widest, vectors)
    packed, room = start(scratch), advance(start(scratch), (most + TILE) * stride)

    for task in range(first_task, last_task):
        index, cell = task // cell_count, task % cell_count
        begin, end = cell * height // cell_count, (cell + 1) * height // cell_count
        rows, size, gram = order[index, begin:end], end - begin, grams[index, cell]
        matrix, pitch = advance(start(vectors), index * height * width), size + -size % strip
        squares[index, cell] = 0.0
        for row in rows:
            squares[index, cell] += row_squares(advance(matrix, row * width), width)
        # The rows of a larger cell may still lie in the last slot.
        scratch[size * stride : (size + 1) * stride] = 0
        factor = min(1 / np.sqrt(squares[index, cell]), np.finfo(vectors.dtype).max)
        for i in range(size):
            pack(advance(matrix, rows[i] * width), factor, advance(packed, i * stride), width)
        for entry in range(WHITENING_ROOM * pitch * pitch):
            room[entry] = 0.0
        for column in range(0, width, CHUNK):
            for i in range(0, size, DOT_ROWS):
                left, span = advance(packed, i * stride + column), min(CHUNK, width - column)
                for j in range(0, i + DOT_ROWS, TILE):
                    right = advance(packed, j * stride + column)
                    target = advance(room, i * pitch + j)
                    add_dot_tile(left, right, stride, span, target, pitch, (left, left))
        for i in range(size):
            for j in range(i + 1):
                gram[i, j] = gram[j, i] = room[j * pitch + i] = room[i * pitch + j]
        increment = whiten(room, size, pitch, quintics)
        for i in range(size):
            increment[i * pitch + i] -= 1.0
        coming = order[index, end:]
        add_increment(increment, pitch, packed, stride, matrix, rows, width, matrix, coming)
    # Numba frees an array after its last use, and pointers into it do not count as uses.
    scratch[0] = 0


@kernel
def shrink_cells(
    first_task: int, last_task: int, matrices: Any, grams: Any, order: Any, share: float
) -> None:
    """Add share·(2(I + Γ)⁻¹ − I) times each cell's rows to them."""
    (_, height, width), (_, cell_count, most, _) = matrices.shape, grams.shape
    strip = strip_lanes(start(matrices))
    stride, pitch = width + -width % strip + lanes(start(matrices)), most + -most % strip
    scratch = aligned(most * stride + pitch * pitch, matrices)
    packed, system = start(scratch), advance(start(scratch), most * stride)

    for task in range(first_task, last_task):
        index, cell = task // cell_count, task % cell_count
        begin, end = cell * height // cell_count, (cell + 1) * height // cell_count
        rows, size, gram = order[index, begin:end], end - begin, grams[index, cell]
        matrix = advance(start(matrices), index * height * width)
        scratch[most * stride :] = 0
        for i in range(size):
            pack(advance(matrix, rows[i] * width), 1.0, advance(packed, i * stride), width)
            for j in range(size):
                system[i * pitch + j] = gram[i, j] + (i == j)
        invert(system, size, pitch)
        for i in range(size):
            for j in range(size):
                system[i * pitch + j] = share * (2 * system[i * pitch + j] - (i == j))
        add_increment(
            system, pitch, packed, stride, matrix, rows, width, matrix, order[index, end:]
        )
    scratch[0] = 0

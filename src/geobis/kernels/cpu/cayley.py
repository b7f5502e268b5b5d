"""One cell's Cayley rotation, in float64. Matrices have rows `pitch` apart, a multiple of 8."""

from typing import Any

import numpy as np

from geobis.kernels.cpu.simd import advance, kernel, lanes, load, splat, store

# Pivots that are eliminated in one pass over the rows, which is bound by its stores.
PANEL = 4


@kernel
def _eliminate(matrix: Any, size: int, pitch: int, pivot: int, begin: int, end: int) -> None:
    """One step of Gauss–Jordan, on the rows `begin` to `end`."""
    source, step = advance(matrix, pivot * pitch), lanes(matrix)
    inverse = 1.0 / source[pivot]
    # With this entry, the row operations below also write the inverse's own column.
    source[pivot] += 1.0
    for index in range(begin, end):
        if index != pivot:
            row = advance(matrix, index * pitch)
            factor = splat(matrix, row[pivot] * inverse)
            for column in range(0, size, step):
                store(row, column, load(row, column) - factor * load(source, column))
    source[pivot] = 1.0
    for column in range(0, size, step):
        store(source, column, splat(matrix, inverse) * load(source, column))


@kernel
def _eliminate_panel(matrix: Any, size: int, pitch: int, top: int) -> None:
    """`PANEL` steps of Gauss–Jordan: among the pivots' own rows, then on the others at once."""
    for pivot in range(top, top + PANEL):
        _eliminate(matrix, size, pitch, pivot, top, top + PANEL)
    panel = advance(matrix, top * pitch)
    for pivot in range(top, top + PANEL):
        matrix[pivot * pitch + pivot] += 1.0
    for index in range(size):
        if not top <= index < top + PANEL:
            row = advance(matrix, index * pitch)
            a, b = splat(row, row[top]), splat(row, row[top + 1])
            c, d = splat(row, row[top + 2]), splat(row, row[top + 3])
            for column in range(0, size, lanes(row)):
                upper = a * load(panel, column) + b * load(panel, pitch + column)
                lower = c * load(panel, 2 * pitch + column) + d * load(panel, 3 * pitch + column)
                store(row, column, load(row, column) - (upper + lower))
    for pivot in range(top, top + PANEL):
        matrix[pivot * pitch + pivot] -= 1.0


@kernel
def _invert(matrix: Any, size: int, pitch: int) -> None:
    """Gauss–Jordan in place. The identity plus a skew matrix has pivots of at least 1."""
    whole = size - size % PANEL
    for top in range(0, whole, PANEL):
        _eliminate_panel(matrix, size, pitch, top)
    for pivot in range(whole, size):
        _eliminate(matrix, size, pitch, pivot, 0, size)


@kernel
def cayley_increment(
    product: Any,
    size: int,
    pitch: int,
    spread: Any,
    lengths: Any,
    offset: float,
    step_size: float,
    cap: float,
    system: Any,
) -> None:
    """Replace the products M_i·X_j by R − I, with R the Cayley rotation of the cell's step."""
    squares = 0.0
    for i in range(size):
        row, own_spread, own_length = advance(system, i * pitch), spread[i], lengths[i]
        # The roots have a loop of their own, over whole vectors, so that it vectorises.
        for j in range(i + -i % 8):
            left, right = own_spread * lengths[j], spread[j] * own_length
            row[j] = 1.0 / (np.sqrt(left * left + right * right) + offset)
        row[i] = 0.0
        for j in range(i):
            entry = (np.float64(product[i * pitch + j]) - product[j * pitch + i]) * row[j]
            row[j], system[j * pitch + i] = entry, -entry
            squares += 2.0 * entry * entry
    half = 0.5 * min(step_size, cap / np.sqrt(squares))
    for i in range(size):
        for j in range(size):
            system[i * pitch + j] *= half
        system[i * pitch + i] = 1.0
    _invert(system, size, pitch)
    for i in range(size):
        system[i * pitch + i] -= 1.0
        for j in range(size):
            product[i * pitch + j] = 2.0 * system[i * pitch + j]

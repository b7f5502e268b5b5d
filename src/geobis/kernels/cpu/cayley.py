"""One cell's Cayley rotation. Matrices have rows `pitch` apart, a multiple of a vector."""

from typing import Any

import numpy as np

from geobis.kernels.cpu.signs import take_skew_sign
from geobis.kernels.cpu.simd import (
    advance,
    hypot,
    lanes,
    load,
    load_until,
    part,
    splat,
    store,
    total,
    transpose_tile,
)

# Pivots that are eliminated in one pass over the rows, which is bound by its stores.
PANEL = 4
# Up to this Frobenius norm a step is solved in the matrix's own precision, and beyond in float64.
SHORT_STEP = 1.0
# The square of a smaller angle is subnormal in float32, and some processors crawl on those.
SMALLEST_ANGLE = 1e-19


@part
def _eliminate(matrix: Any, size: int, pitch: int, pivot: int, begin: int, end: int) -> None:
    """One step of Gauss–Jordan, on the rows `begin` to `end`."""
    source = advance(matrix, pivot * pitch)
    step = lanes(matrix)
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


@part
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


@part
def invert(matrix: Any, size: int, pitch: int) -> None:
    """Gauss–Jordan in place. I plus a skew or positive matrix has pivots of at least 1."""
    whole = size - size % PANEL
    for top in range(0, whole, PANEL):
        _eliminate_panel(matrix, size, pitch, top)
    for pivot in range(whole, size):
        _eliminate(matrix, size, pitch, pivot, 0, size)


@part
def _squares(row: Any, size: int) -> float:
    squares = splat(row, 0.0)
    for column in range(0, size, lanes(row)):
        squares += load_until(row, column, size) * load_until(row, column, size)
    return total(squares)


@part
def _increment(
    generator: Any, half: float, system: Any, size: int, pitch: int, result: Any
) -> None:
    """Write 2(I + half·generator)⁻¹ − 2I, solved in the precision of `system`."""
    for entry in range(size * pitch):
        value = half * generator[entry]
        system[entry] = value if abs(value) > SMALLEST_ANGLE else 0.0
    for i in range(size):
        system[i * pitch + i] = 1.0
    invert(system, size, pitch)
    for i in range(size):
        system[i * pitch + i] -= 1.0
    for entry in range(size * pitch):
        result[entry] = system[entry] + system[entry]


@part
def cayley_increment(
    product: Any,
    size: int,
    pitch: int,
    scales: Any,
    step_size: float,
    cap: float,
    spare: Any,
    precise: Any,
    quintics: Any,
) -> None:
    """Replace the products F_i·X_j by R − I, with R the Cayley rotation of the cell's step.

    `spare` has room for a matrix of the product's type, and `precise` for two of float64. Unless
    `quintics` is None, they take the generator to its sign first, in the room after `spare`.
    """
    side = lanes(product)
    generator = advance(precise, pitch * pitch)
    for i in range(0, size, side):
        for j in range(0, size, side):
            transpose_tile(
                advance(product, i * pitch + j), pitch, advance(spare, j * pitch + i), pitch
            )
    squares = 0.0
    for i in range(size):
        row = advance(generator, i * pitch)
        own = scales[i]
        forward, backward = advance(product, i * pitch), advance(spare, i * pitch)
        for j in range(size):
            row[j] = (np.float64(forward[j]) - backward[j]) / hypot(own, scales[j])
        row[i] = 0.0
        squares += _squares(row, size)
    if quintics is not None:  # noqa: SIM102 (Numba drops this branch when it compiles for None.)
        if squares > 0:
            room = advance(spare, pitch * pitch)
            take_skew_sign(generator, size, pitch, np.sqrt(squares), room, quintics)
            squares = float(size)
    half = 0.5 * min(step_size, cap / np.sqrt(squares))
    if 4 * half * half * squares > SHORT_STEP**2:
        _increment(generator, half, precise, size, pitch, product)
        return
    _increment(generator, half, spare, size, pitch, product)
    # The diagonal of R rounds to nearly 1, and would make the rows grow. They have length 1.
    for i in range(size):
        row = advance(product, i * pitch)
        row[i] = 0.0
        rest = _squares(row, size)
        row[i] = -rest / (1.0 + np.sqrt(1.0 - rest))

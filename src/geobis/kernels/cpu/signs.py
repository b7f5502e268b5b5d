"""The matrix sign of a cell, from its Gram matrix. `geobis.kernels.signs` has it in PyTorch.

The small square matrices here have rows `pitch` apart, a multiple of a strip, padded with zeros.
"""

from typing import Any

import numpy as np

from geobis.kernels.cpu.simd import (
    advance,
    flush,
    load_strip,
    part,
    splat_strip,
    store,
    strip_lanes,
    total,
)

# The matrices that `whiten` needs room for, and those that `take_skew_sign` does.
WHITENING_ROOM, SKEW_ROOM = 4, 5
# Beside entries near 1 this is nothing, and products of smaller ones would be subnormal.
NEGLIGIBLE = 1e-18


@part
def _multiply(left: Any, right: Any, factor: float, target: Any, size: int, pitch: int) -> None:
    scale, least = splat_strip(left, factor), splat_strip(left, NEGLIGIBLE)
    for column in range(0, size, strip_lanes(left)):
        for i in range(0, size, 4):
            first = second = third = fourth = splat_strip(left, 0.0)
            rows, place = advance(left, i * pitch), advance(target, i * pitch + column)
            for j in range(size):
                strip = load_strip(right, j * pitch + column)
                first += splat_strip(left, rows[j]) * strip
                second += splat_strip(left, rows[pitch + j]) * strip
                third += splat_strip(left, rows[2 * pitch + j]) * strip
                fourth += splat_strip(left, rows[3 * pitch + j]) * strip
            store(place, 0, flush(scale * first, least))
            store(place, pitch, flush(scale * second, least))
            store(place, 2 * pitch, flush(scale * third, least))
            store(place, 3 * pitch, flush(scale * fourth, least))


@part
def _add(source: Any, factor: float, target: Any, keep: float, entries: int) -> None:
    new, old = splat_strip(source, factor), splat_strip(source, keep)
    for entry in range(0, entries, strip_lanes(source)):
        store(target, entry, old * load_strip(target, entry) + new * load_strip(source, entry))


@part
def whiten(room: Any, size: int, pitch: int, quintics: Any) -> Any:
    """The Q for which QF is the sign of F, if `room` starts with FFᵀ and ‖F‖ is 1 or 0."""
    area, entries = pitch * pitch, size * pitch
    gram = room
    factor = advance(room, area)
    whole, spare = advance(room, 2 * area), advance(room, 3 * area)
    squares = splat_strip(room, 0.0)
    for entry in range(0, entries, strip_lanes(room)):
        squares += load_strip(gram, entry) * load_strip(gram, entry)
    bound = np.sqrt(total(squares)) or 1.0
    _add(gram, 0.0, gram, 1 / bound, entries)
    for step in range(len(quintics)):
        if step:
            _multiply(factor, gram, 1.0, spare, size, pitch)
            _multiply(spare, factor, 1.0, gram, size, pitch)
        _multiply(gram, gram, quintics[step, 2], factor, size, pitch)
        _add(gram, quintics[step, 1], factor, 1.0, entries)
        for i in range(size):
            factor[i * pitch + i] += quintics[step, 0]
        if step:
            _multiply(factor, whole, 1.0, spare, size, pitch)
            whole, spare = spare, whole
        else:
            _add(factor, bound**-0.5, whole, 0.0, entries)
    return whole


@part
def take_skew_sign(
    generator: Any, size: int, stride: int, norm: float, room: Any, quintics: Any
) -> None:
    """Replace a skew matrix of this norm, whose rows are `stride` apart, by its sign."""
    pitch = size + -size % strip_lanes(room)
    unit = advance(room, WHITENING_ROOM * pitch * pitch)
    for entry in range(SKEW_ROOM * pitch * pitch):
        room[entry] = 0.0
    for i in range(size):
        for j in range(size):
            unit[i * pitch + j] = generator[i * stride + j] * (1 / norm)
    _multiply(unit, unit, -1.0, room, size, pitch)
    _multiply(whiten(room, size, pitch, quintics), unit, 1.0, room, size, pitch)
    for i in range(size):
        for j in range(size):
            generator[i * stride + j] = (room[i * pitch + j] - room[j * pitch + i]) / 2

"""Scoring, evaluating and applying plane rotations."""

from typing import Any

import numpy as np

from geobis.kernels.cpu.simd import (
    advance,
    hypot,
    kernel,
    load_strip,
    load_strip_until,
    part,
    prefetch_strip,
    splat_strip,
    start,
    store,
    store_until,
    strip_lanes,
    total,
)

# Rows by which a panel is prefetched. Its pieces lie too far apart for the processor to guess.
LOOKAHEAD = 16


@part
def _row_of_task(task: int, height: int) -> tuple[int, int, int]:
    """A matrix, a row and its first pair. Long rows alternate with short, to balance threads."""
    index, turn = task // height, task % height
    row = height - 1 - turn // 2 if turn % 2 else turn // 2
    return index, row, row * (2 * height - row - 1) // 2


@kernel
def pair_scores(
    first_task: int,
    last_task: int,
    product: Any,
    transposed: Any,
    scales: Any,
    row_norms: Any,
    scores: Any,
) -> None:
    """Exact block norms, one task a row."""
    for task in range(first_task, last_task):
        index, i, base = _row_of_task(task, scales.shape[1])
        upper, lower = product[index, i, i + 1 :], transposed[index, i, i + 1 :]
        others = scales[index, i + 1 :]
        own_scale = scales[index, i]
        norms = row_norms[index, i + 1 :]
        own_norm = row_norms[index, i]
        target = scores[index, base:]
        for j in range(len(upper)):
            length = hypot(own_norm, norms[j]) / hypot(own_scale, others[j])
            target[j] = abs(upper[j] - lower[j]) * length


@kernel
def proxy_scores(
    first_task: int, last_task: int, sizes: Any, scales: Any, row_norms: Any, scores: Any
) -> None:
    """Expected block norms, one task a row."""
    for task in range(first_task, last_task):
        index, i, base = _row_of_task(task, scales.shape[1])
        other_sizes = sizes[index, i + 1 :]
        own_size = np.float64(sizes[index, i])
        others = scales[index, i + 1 :]
        own_scale = scales[index, i]
        norms = row_norms[index, i + 1 :]
        own_norm = np.float64(row_norms[index, i])
        target = scores[index, base:]
        for j in range(len(others)):
            typical = (own_size * norms[j]) ** 2 + (own_norm * other_sizes[j]) ** 2
            squared_length = own_norm**2 + np.float64(norms[j]) ** 2
            target[j] = np.sqrt(typical * squared_length) / hypot(own_scale, others[j])


@kernel
def pair_products(
    first_pair: int, last_pair: int, vectors: Any, point: Any, first: Any, second: Any, result: Any
) -> None:
    """V_i·X_j − X_i·V_j for each pair."""
    width = point.shape[1]
    others, rows = start(vectors), start(point)
    step = strip_lanes(rows)
    whole = width - width % step
    for pair in range(first_pair, last_pair):
        vector_i, row_i = advance(others, first[pair] * width), advance(rows, first[pair] * width)
        vector_j, row_j = advance(others, second[pair] * width), advance(rows, second[pair] * width)
        forward = load_strip_until(vector_i, whole, width) * load_strip_until(row_j, whole, width)
        backward = load_strip_until(row_i, whole, width) * load_strip_until(vector_j, whole, width)
        coming = second[min(pair + 1, last_pair - 1)] * width
        for column in range(0, whole, step):
            prefetch_strip(rows, coming + column)
            prefetch_strip(others, coming + column)
            forward += load_strip(vector_i, column) * load_strip(row_j, column)
            backward += load_strip(row_i, column) * load_strip(vector_j, column)
        result[pair] = total(forward - backward)


@kernel
def rotate_pairs(
    first_panel: int, last_panel: int, point: Any, first: Any, second: Any, shears: Any
) -> None:
    """Apply the whole list to one packed panel of columns at a time, which stays in cache."""
    height, width = point.shape
    rows = start(point)
    step = strip_lanes(rows)
    scratch = np.empty((height + 1) * step, point.dtype)
    panel = advance(start(scratch), (-np.int64(scratch.ctypes.data) % 64) // scratch.itemsize)
    for column in range(first_panel * step, min(last_panel * step, width), step):
        for row in range(height):
            prefetch_strip(rows, (row + LOOKAHEAD) * width + column)
            store(panel, row * step, load_strip_until(advance(rows, row * width), column, width))
        # A draw lists the pairs of one first row together, so that row stays in registers.
        held = 0
        upper = load_strip(panel, 0)
        for pair in range(len(first)):
            if first[pair] != held:
                store(panel, held * step, upper)
                held = first[pair]
                upper = load_strip(panel, first[pair] * step)
            tangent, sine = splat_strip(panel, shears[0, pair]), splat_strip(panel, shears[1, pair])
            lower = load_strip(panel, second[pair] * step)
            upper += tangent * lower
            lower -= sine * upper
            store(panel, second[pair] * step, lower)
            upper += tangent * lower
        store(panel, held * step, upper)
        for row in range(height):
            prefetch_strip(rows, (row + LOOKAHEAD) * width + column)
            store_until(advance(rows, row * width), column, width, load_strip(panel, row * step))
    # Numba frees an array after its last use, and pointers into it do not count as uses.
    scratch[0] = 0

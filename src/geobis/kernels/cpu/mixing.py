"""Mixing the momentum and the gradient, in one pass."""

from typing import Any

import numpy as np

from geobis.kernels.cpu.rows import own, run_of
from geobis.kernels.cpu.simd import (
    advance,
    flush,
    fused,
    inlined,
    kernel,
    lanes,
    load,
    load_until,
    part,
    pointer,
    splat,
    start,
    store,
    store_until,
)

# A dead unit's momentum decays into subnormal numbers, on which some processors crawl.
NEGLIGIBLE = 1e-32


@kernel
def between(ends: Any, shares: Any) -> Any:
    """For each share, that much of the first four ends, and the rest of the last four."""
    weights = np.empty((len(shares), 4))
    for row in range(len(shares)):
        for slot in range(4):
            weights[row, slot] = ends[4 + slot] + shares[row] * (ends[slot] - ends[4 + slot])
    return weights


@inlined
def _mix(old: Any, new: Any, weights: Any, least: Any) -> Any:
    a, b, c, d = weights
    return flush(fused(a, old, b * new), least), flush(fused(c, old, d * new), least)


@part
def mix_row(
    momentum: Any, gradient: Any, weights: Any, followed: Any, width: int, point: Any, along: Any
) -> None:
    """Write one row's two mixes. `weights` are the followed mix's two, then the stored one's.

    Unless `along` is None, the gradient first loses that multiple of the point.
    """
    a, b = splat(momentum, weights[0]), splat(momentum, weights[1])
    factors = a, b, splat(momentum, weights[2]), splat(momentum, weights[3])
    least = splat(momentum, NEGLIGIBLE)
    step = lanes(momentum)
    whole = width - width % step
    for column in range(0, whole, step):
        new = load(gradient, column)
        if along is not None:
            new -= splat(momentum, along) * load(point, column)
        first, second = _mix(load(momentum, column), new, factors, least)
        store(followed, column, first)
        store(momentum, column, second)
    if whole < width:
        new = load_until(gradient, whole, width)
        if along is not None:
            new -= splat(momentum, along) * load_until(point, whole, width)
        first, second = _mix(load_until(momentum, whole, width), new, factors, least)
        store_until(followed, whole, width, first)
        store_until(momentum, whole, width, second)


@kernel
def mix_rows(
    first_task: int,
    last_task: int,
    addresses: Any,
    weights: Any,
    along: Any,
    height: int,
    width: int,
    element: Any,
    like: Any,
) -> None:
    """Mix runs. `addresses` has the gradients, the momenta, the results, and the points or 0."""
    for task in range(first_task, last_task):
        index, row, offset, length = run_of(task, height, width)
        gradient = advance(pointer(addresses[0, index], element), offset)
        momentum = advance(pointer(addresses[1, index], like), offset)
        target = advance(pointer(addresses[2, index], like), offset)
        point = advance(pointer(addresses[3, index] or addresses[1, index], like), offset)
        share = own(along, index, row) if addresses[3, index] else 0.0
        mix_row(
            momentum, gradient, advance(start(weights), 4 * index), target, length, point, share
        )

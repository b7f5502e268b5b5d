"""The momentum's update, in one pass."""

from typing import Any

from geobis.kernels.cpu.simd import (
    advance,
    flush,
    kernel,
    lanes,
    load,
    load_until,
    pointer,
    splat,
    start,
    store,
    store_until,
)

# A dead unit's momentum decays into subnormal numbers, on which some processors crawl.
NEGLIGIBLE = 1e-32


@kernel
def update_row(momentum: Any, gradient: Any, rates: Any, followed: Any, width: int) -> None:
    """Update one row, and write what the step follows. `rates` are decay, gain, pace and growth."""
    decay, gain = splat(momentum, rates[0]), splat(momentum, rates[1])
    pace, keep = splat(momentum, rates[2]), splat(momentum, (1 - rates[2]) * rates[3])
    least, step = splat(momentum, NEGLIGIBLE), lanes(momentum)
    whole = width - width % step
    for column in range(0, whole, step):
        old = load(momentum, column)
        value = flush(decay * old + gain * load(gradient, column), least)
        store(followed, column, value)
        store(momentum, column, flush(keep * old + pace * value, least))
    if whole < width:
        old = load_until(momentum, whole, width)
        value = flush(decay * old + gain * load_until(gradient, whole, width), least)
        store_until(followed, whole, width, value)
        store_until(momentum, whole, width, flush(keep * old + pace * value, least))


@kernel
def update_rows(first_row: int, last_row: int, addresses: Any, rates: Any, followed: Any) -> None:
    """Update rows counted across a batch, with a row of `addresses` and `rates` for each matrix."""
    _, height, width = followed.shape
    for row in range(first_row, last_row):
        index, offset = row // height, row % height * width
        momentum = advance(pointer(addresses[index, 0], followed), offset)
        gradient = advance(pointer(addresses[index, 1], followed), offset)
        target = advance(start(followed), row * width)
        update_row(momentum, gradient, advance(start(rates), 4 * index), target, width)

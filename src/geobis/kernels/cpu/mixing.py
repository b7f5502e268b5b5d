"""Mixing the momentum and the gradient, in one pass."""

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
def mix_row(momentum: Any, gradient: Any, weights: Any, followed: Any, width: int) -> None:
    """Write one row's two mixes. `weights` are the followed mix's two, then the stored one's."""
    follow_old, follow_new = splat(momentum, weights[0]), splat(momentum, weights[1])
    store_old, store_new = splat(momentum, weights[2]), splat(momentum, weights[3])
    least, step = splat(momentum, NEGLIGIBLE), lanes(momentum)
    whole = width - width % step
    for column in range(0, whole, step):
        old, new = load(momentum, column), load(gradient, column)
        store(followed, column, flush(follow_old * old + follow_new * new, least))
        store(momentum, column, flush(store_old * old + store_new * new, least))
    if whole < width:
        old, new = load_until(momentum, whole, width), load_until(gradient, whole, width)
        store_until(followed, whole, width, flush(follow_old * old + follow_new * new, least))
        store_until(momentum, whole, width, flush(store_old * old + store_new * new, least))


@kernel
def mix_rows(
    first_row: int, last_row: int, momenta: Any, gradients: Any, weights: Any, followed: Any
) -> None:
    """Mix rows counted across a stack. Each matrix has two addresses, and a row of `weights`."""
    _, height, width = followed.shape
    for row in range(first_row, last_row):
        index, offset = row // height, row % height * width
        momentum = advance(pointer(momenta[index], followed), offset)
        gradient = advance(pointer(gradients[index], followed), offset)
        target = advance(start(followed), row * width)
        mix_row(momentum, gradient, advance(start(weights), 4 * index), target, width)

"""The dense step of a table, with no copy of it.

In every space, all that a step needs is a sum of three rows: the point x, the gradient g and the
momentum m. So one pass finds their dot products, in float64, and a second writes the sums. Only
the weights differ, and `geobis.geometry` has their formulas in PyTorch. On the hyperboloid the
three rows leave out the first coordinate, the time. A table holds r·x, so `rows` ends in 1/r.
"""

from typing import Any

import numpy as np

from geobis.kernels.cpu.mixing import NEGLIGIBLE
from geobis.kernels.cpu.rows import own
from geobis.kernels.cpu.simd import (
    add_totals,
    advance,
    flush,
    inlined,
    kernel,
    lanes,
    load_until,
    load_wide,
    part,
    pointer,
    splat,
    start,
    store_narrow,
    store_until,
    total,
)

# A tag's length names its space. As part of its type, that is known when a kernel is compiled.
SPACES = {"sphere": (0,), "lorentz": (0, 0), "poincare": (0, 0, 0)}
SPHERE, LORENTZ, POINCARE = range(3)
RETRACTIONS = ("cayley", "exp", "qr", "polar")
CAYLEY, EXPONENTIAL = range(2)
# One row's arithmetic is a long chain, so each stage takes a block of rows, which overlap.
BLOCK = 16
# A row's numbers in scratch: its dot products, and in time the weights of what is written.
XX, XG, GG, XM, GM, MM = range(6)
CAREFUL, TIME, NUMBERS = 8, 9, 10
# A squared norm is summed anew where the dot products would lose more than this share of it.
CANCELLATION = 0.01


@inlined
def _with_dots(sums: Any, rows: Any, has_momentum: bool, column: int, end: int) -> Any:
    xx, xg, gg, xm, gm, mm = sums
    x, g = load_wide(rows[0], column, end), load_wide(rows[1], column, end)
    if has_momentum:
        m = load_wide(rows[2], column, end)
        xm, gm, mm = xm + x * m, gm + g * m, mm + m * m
    return xx + x * x, xg + x * g, gg + g * g, xm, gm, mm


@inlined
def _add_dots(rows: Any, has_momentum: bool, width: int, dots: Any) -> None:
    zero = splat(dots, 0.0)
    step = lanes(dots)
    sums = zero, zero, zero, zero, zero, zero
    whole = width & -step
    for column in range(0, whole, step):
        sums = _with_dots(sums, rows, has_momentum, column, column + step)
    if whole < width:
        sums = _with_dots(sums, rows, has_momentum, whole, width)
    add_totals(dots, sums[XX], sums[XG], sums[GG], sums[XM])
    if has_momentum:
        add_totals(advance(dots, GM), sums[GM], sums[MM], zero, zero)
    dots[XX], dots[XG], dots[XM] = dots[XX] * rows[3] ** 2, dots[XG] * rows[3], dots[XM] * rows[3]


@part
def _summed(
    rows: Any, width: int, weights: Any, keep: float, gain: float, like: Any
) -> tuple[float, float]:
    """x·y and y·y for y = keep·x + gain·f, where f is the rows' sum with these weights."""
    a, b, c = splat(like, weights[0]), splat(like, weights[1]), splat(like, weights[2])
    xy = yy = splat(like, 0.0)
    for column in range(0, width, lanes(like)):
        x = splat(like, rows[3]) * load_wide(rows[0], column, width)
        g = load_wide(rows[1], column, width)
        f = a * x + b * g + c * load_wide(rows[2], column, width)
        y = splat(like, keep) * x + splat(like, gain) * f
        xy, yy = xy + x * y, yy + y * y
    return total(xy), total(yy)


@inlined
def _products(rows: Any, width: int, weights: Any, dots: Any) -> tuple[float, float]:
    """x·f and f·f, where f is the rows' sum with these weights. It marks a row that cancels."""
    a, b, c = weights
    alone = a * a * dots[XX] + b * b * dots[GG] + c * c * dots[MM]
    squares = alone + 2 * (a * b * dots[XG] + a * c * dots[XM] + b * c * dots[GM])
    if squares < CANCELLATION * alone:
        dots[CAREFUL] = 1
        return _summed(rows, width, weights, 0.0, 1.0, dots)
    return a * dots[XX] + b * dots[XG] + c * dots[XM], squares


@inlined
def _in_frame(space: int, rows: Any, dots: Any) -> tuple[float, float]:
    """The weights of x and g in the gradient's coordinates."""
    if space == SPHERE:
        return -dots[XG], 1.0
    if space == LORENTZ:
        return advance(rows[1], -1)[0] + dots[XG] / (1.0 + advance(rows[0], -1)[0] * rows[3]), 1.0
    return 0.0, (1 - dots[XX]) / 2


@inlined
def _expm1(t: float) -> float:
    """A short step takes the series, which is exact to rounding and spares a call."""
    if t > 1 / 32:
        return np.expm1(t)
    tail = 1 / 120 + t * (1 / 720 + t * (1 / 5040 + t * (1 / 40320)))
    return t + t * t * (1 / 2 + t * (1 / 6 + t * (1 / 24 + t * tail)))


@inlined
def _travel(
    space: int, retraction: int, rows: Any, xx: float, xf: float, length: float, distance: float
) -> tuple[float, float]:
    """The weights of x and f in the new row, before its projection."""
    if space == SPHERE:
        if retraction == EXPONENTIAL:
            return np.cos(distance), -np.sin(distance) / length
        return 1 - distance**2 / 4 if retraction == CAYLEY else 1.0, -distance / length
    # Both hyperbolic functions from one exponential, which keeps a short step's digits.
    grown = _expm1(distance)
    inverse = 1 / length
    along = -xf * inverse
    if space == LORENTZ:
        half = grown / (2 * (1 + grown))
        sinh, cosh = half * (grown + 2), 1 + half * grown
        return cosh + sinh * along / (1.0 + advance(rows[0], -1)[0] * rows[3]), -sinh * inverse
    shift = grown / (grown + 2)
    cross = 1 + 2 * shift * along
    factor = 1 / (cross + xx * shift**2)
    return (cross + shift**2) * factor, -(1 - xx) * shift * factor * inverse


@part
def _write_wide(rows: Any, has_momentum: bool, width: int, weights: Any) -> None:
    """`weights` are those of x, g and m in f and in the new m, then of x and f in the new x."""
    a, b, c = splat(weights, weights[0]), splat(weights, weights[1]), splat(weights, weights[2])
    d, e, h = splat(weights, weights[3]), splat(weights, weights[4]), splat(weights, weights[5])
    keep, gain = splat(weights, weights[6]), splat(weights, weights[7])
    for column in range(0, width, lanes(weights)):
        x, g = load_wide(rows[0], column, width), load_wide(rows[1], column, width)
        m = load_wide(rows[2], column, width)
        store_narrow(rows[0], column, width, keep * x + gain * (a * x + b * g + c * m))
        if has_momentum:
            stored = flush(d * x + e * g + h * m, splat(weights, NEGLIGIBLE))
            store_narrow(rows[2], column, width, stored)


@inlined
def _write_vector(rows: Any, has_momentum: bool, factors: Any, column: int, end: int) -> None:
    a, b, c, d, e, h = factors
    x, g = load_until(rows[0], column, end), load_until(rows[1], column, end)
    m = load_until(rows[2], column, end)
    # A small sum added last keeps its low bits.
    store_until(rows[0], column, end, x + (a * x + b * g + c * m))
    if has_momentum:
        store_until(rows[2], column, end, flush(d * x + e * g + h * m, splat(rows[0], NEGLIGIBLE)))


@inlined
def _write(rows: Any, has_momentum: bool, width: int, weights: Any) -> None:
    """The same in the table's own precision, for a row whose terms do not cancel."""
    like = rows[0]
    gain = weights[7]
    step = lanes(rows[0])
    a = splat(like, weights[6] - 1 + gain * weights[0])
    b, c = splat(like, gain * weights[1]), splat(like, gain * weights[2])
    factors = a, b, c, splat(like, weights[3]), splat(like, weights[4]), splat(like, weights[5])
    whole = width & -step
    for column in range(0, whole, step):
        _write_vector(rows, has_momentum, factors, column, column + step)
    if whole < width:
        _write_vector(rows, has_momentum, factors, whole, width)


@inlined
def _rows(addresses: Any, radii: Any, index: int, row: int, offset: int, like: Any) -> Any:
    """With no momentum, the gradient stands in for it, and gets no weight."""
    point = advance(pointer(addresses[2, index], like), offset)
    gradient = advance(pointer(addresses[0, index], like), offset)
    momentum = advance(pointer(addresses[1, index] or addresses[0, index], like), offset)
    return point, gradient, momentum, 1 / own(radii, index, row)


@kernel
def frame_sizes(
    first_task: int, last_task: int, tag: Any, addresses: Any, radii: Any, width: int, sizes: Any
) -> None:
    """The root mean square of each gradient row's coordinates. A task is a block of one table."""
    space = len(tag) - 1
    height = sizes.shape[1]
    scratch = np.empty(BLOCK * NUMBERS)
    skipped = int(space == LORENTZ)
    blocks = -(-height // BLOCK)
    for task in range(first_task, last_task):
        index = task // blocks
        top = task % blocks * BLOCK
        scratch[:] = 0.0
        bottom = min(top + BLOCK, height)
        for row in range(top, bottom):
            rows = _rows(addresses, radii, index, row, row * width + skipped, sizes)
            _add_dots(rows, False, width - skipped, advance(start(scratch), (row - top) * NUMBERS))
        for row in range(top, bottom):
            rows = _rows(addresses, radii, index, row, row * width + skipped, sizes)
            dots = advance(start(scratch), (row - top) * NUMBERS)
            along, stretch = _in_frame(space, rows, dots)
            _, squares = _products(rows, width - skipped, (along, stretch, 0.0), dots)
            sizes[index, row] = np.sqrt(squares * (1 / width))
    # Numba frees an array after its last use, and pointers into it do not count as uses.
    scratch[0] = 0


@inlined
def _mixes(space: int, rows: Any, mix: Any, dots: Any) -> Any:
    """The weights of x, g and m in what is followed, and in the new momentum."""
    along, stretch = _in_frame(space, rows, dots)
    normal = dots[XM] if space == SPHERE else 0.0
    followed = mix[1] * along - mix[0] * normal, mix[1] * stretch, mix[0]
    return followed, (mix[3] * along - mix[2] * normal, mix[3] * stretch, mix[2])


@kernel
def mix_in_frame(
    first_row: int, last_row: int, tag: Any, addresses: Any, radii: Any, weights: Any, followed: Any
) -> None:
    """Mix rows counted across tables, whose `addresses` and `weights` are as for `turn_cells`."""
    space = len(tag) - 1
    _, height, width = followed.shape
    scratch = np.empty(NUMBERS)
    skipped = int(space == LORENTZ)
    dots = start(scratch)
    span = width - skipped
    for task in range(first_row, last_row):
        index = task // height
        offset = task % height * width + skipped
        momentum, scratch[:] = addresses[1, index], 0.0
        rows = _rows(addresses, radii, index, task % height, offset, followed)
        _add_dots(rows, momentum != 0, span, dots)
        first, second = _mixes(space, rows, advance(start(weights), 4 * index), dots)
        a, b, c = splat(dots, first[0] * rows[3]), splat(dots, first[1]), splat(dots, first[2])
        d, e, h = splat(dots, second[0] * rows[3]), splat(dots, second[1]), splat(dots, second[2])
        target = advance(start(followed), task * width + skipped)
        least = splat(dots, NEGLIGIBLE)
        for column in range(0, span, lanes(dots)):
            x, g = load_wide(rows[0], column, span), load_wide(rows[1], column, span)
            m = load_wide(rows[2], column, span)
            store_narrow(target, column, span, a * x + b * g + c * m)
            if momentum:
                store_narrow(rows[2], column, span, flush(d * x + e * g + h * m, least))
        if space == LORENTZ:
            advance(target, -1)[0] = 0.0
    scratch[0] = 0


@inlined
def _weigh(
    space: int, retraction: int, rows: Any, width: int, mix: Any, limits: Any, numbers: Any
) -> None:
    """Replace a row's dot products by the weights for `_write`, and find its new time."""
    rate, longest, bound = limits
    followed, stored = _mixes(space, rows, mix, numbers)
    xx = numbers[XX]
    xf, ff = _products(rows, width, followed, numbers)
    # A row with nothing to follow keeps its bits.
    keep, gain = 1.0, 0.0
    if space == LORENTZ:
        numbers[TIME] = advance(rows[0], -1)[0]
    if ff > 0:
        length = np.sqrt(ff)
        keep, gain = _travel(space, retraction, rows, xx, xf, length, min(rate * length, longest))
        alone = keep * keep * xx + gain * gain * ff
        squares = alone + 2 * keep * gain * xf
        if squares < alone / 2:
            numbers[CAREFUL] = 1
            _, squares = _summed(rows, width, followed, keep, gain, numbers)
        if space == SPHERE or squares > bound * bound:
            factor = (1.0 if space == SPHERE else bound) / np.sqrt(squares)
            keep = factor * keep
            gain = factor * gain
            squares = factor * factor * squares
        # A long step would leave the old row's rounding in a much smaller new one.
        if not (0.5 < keep < 2 and abs(gain) < 1e30):
            numbers[CAREFUL] = 1
        if space == LORENTZ:
            numbers[TIME] = np.sqrt(1 + squares) / rows[3]
    numbers[0], numbers[1], numbers[2] = followed[0] * rows[3], followed[1], followed[2]
    numbers[3], numbers[4], numbers[5] = stored[0] * rows[3], stored[1], stored[2]
    numbers[6], numbers[7] = keep, gain / rows[3]


@kernel
def move_rows(
    first_task: int,
    last_task: int,
    tag: Any,
    addresses: Any,
    radii: Any,
    weights: Any,
    scales: Any,
    retraction: int,
    width: int,
    step_size: float,
    longest: float,
    bound: float,
) -> None:
    """Step blocks of rows, in tables whose `addresses` and `weights` are as for `turn_cells`."""
    space = len(tag) - 1
    height = scales.shape[1]
    scratch = np.empty(BLOCK * NUMBERS)
    skipped = int(space == LORENTZ)
    blocks = -(-height // BLOCK)
    for task in range(first_task, last_task):
        index = task // blocks
        top = task % blocks * BLOCK
        mix, scratch[:] = advance(start(weights), 4 * index), 0.0
        bottom = min(top + BLOCK, height)
        has_momentum = addresses[1, index] != 0
        for row in range(top, bottom):
            rows = _rows(addresses, radii, index, row, row * width + skipped, scales)
            numbers = advance(start(scratch), (row - top) * NUMBERS)
            _add_dots(rows, has_momentum, width - skipped, numbers)
        for row in range(top, bottom):
            rows = _rows(addresses, radii, index, row, row * width + skipped, scales)
            numbers = advance(start(scratch), (row - top) * NUMBERS)
            limits = step_size / scales[index, row], longest, bound
            _weigh(space, retraction, rows, width - skipped, mix, limits, numbers)
        for row in range(top, bottom):
            # Masked stores are slow, so the time is written with the rest, and then put right.
            rows = _rows(addresses, radii, index, row, row * width, scales)
            numbers = advance(start(scratch), (row - top) * NUMBERS)
            if numbers[CAREFUL]:
                _write_wide(rows, has_momentum, width, numbers)
            else:
                _write(rows, has_momentum, width, numbers)
            if space == LORENTZ:
                rows[0][0] = numbers[TIME]
                if has_momentum:
                    rows[2][0] = 0.0
    scratch[0] = 0

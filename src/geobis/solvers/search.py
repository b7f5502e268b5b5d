"""A search along a curve, for a step that lowers the loss and flattens its slope (Wolfe's)."""

import math
from collections.abc import Callable
from typing import Generic, NamedTuple, TypeVar

Found = TypeVar("Found")

SUFFICIENT_DECREASE = 1e-4
FLATTENING = 0.9
MOST_TRIALS = 40


class Trial(NamedTuple, Generic[Found]):
    """The loss and its slope at a step of this size."""

    size: float
    loss: float
    slope: float
    found: Found


def search(
    start: Trial[Found],
    attempt: Callable[[float], Trial[Found] | None],
    rounding: float,
    size: float,
) -> tuple[Trial[Found], float]:
    """The first good trial, or else the best one, or else the start; and the next first size.

    `attempt` gives None once it may not evaluate, and a later search goes on from that size. Losses
    within `rounding` count as equal, and then the slopes decide.
    """
    low, high = start, None
    for _ in range(MOST_TRIALS):
        if (trial := attempt(size)) is None:
            return (low, 1.0 if high else size) if low.loss < start.loss else (start, size)
        lower = trial.loss <= start.loss + SUFFICIENT_DECREASE * size * start.slope
        level = trial.loss <= start.loss + rounding and trial.slope <= -FLATTENING * start.slope
        if not (math.isfinite(trial.loss + trial.slope) and (lower or level)):
            # Its point is of no more use, and takes memory.
            trial = high = trial._replace(found=start.found)
        elif trial.slope >= FLATTENING * start.slope:
            return trial, 1.0
        else:
            low = trial
        if high and (high.size - low.size) * -start.slope < rounding / 16:
            break
        size = _between(low, high) if high else 4 * size
    return low if low.loss < start.loss else start, 1.0


def _between(low: Trial[Found], high: Trial[Found]) -> float:
    """The least point of a parabola through both, kept clear of the ends."""
    width = high.size - low.size
    fall = -low.slope * width
    rise = high.loss - low.loss + fall
    share = fall / (2 * rise) if 0 < rise < math.inf else 0.25
    return low.size + width * min(max(share, 0.05), 0.9)

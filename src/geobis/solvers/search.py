"""A search along a curve, for a step that lowers the loss and flattens its slope (Wolfe's)."""

import math
from collections.abc import Callable
from typing import Generic, NamedTuple, TypeVar

Found = TypeVar("Found")

SUFFICIENT_DECREASE, FLATTENING = 1e-4, 0.9
MOST_TRIALS = 40


class Trial(NamedTuple, Generic[Found]):
    """The loss and its slope at a step of this size."""

    size: float
    loss: float
    slope: float
    found: Found


def search(
    start: Trial[Found], attempt: Callable[[float], Trial[Found] | None], rounding: float
) -> Trial[Found]:
    """The first good trial, or else the best one, or else the start.

    `attempt` gives None once it may not evaluate. Losses within `rounding` count as equal, and
    then the slopes decide.
    """
    low, high, size = start, None, 1.0
    for _ in range(MOST_TRIALS):
        if (trial := attempt(size)) is None:
            break
        lower = trial.loss <= start.loss + SUFFICIENT_DECREASE * size * start.slope
        level = trial.loss <= start.loss + rounding and trial.slope <= -FLATTENING * start.slope
        if not (math.isfinite(trial.loss + trial.slope) and (lower or level)):
            high = trial
        elif trial.slope >= FLATTENING * start.slope:
            return trial
        else:
            low = trial
        if high and (high.size - low.size) * -start.slope < rounding / 16:
            break
        size = _between(low, high) if high else 4 * size
    return low if low.loss < start.loss else start


def _between(low: Trial[Found], high: Trial[Found]) -> float:
    """The least point of a parabola through both, kept clear of the ends."""
    width = high.size - low.size
    fall = -low.slope * width
    rise = high.loss - low.loss + fall
    share = fall / (2 * rise) if 0 < rise < math.inf else 0.25
    return low.size + width * min(max(share, 0.05), 0.9)

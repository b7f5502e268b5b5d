"""95% intervals over seeds, by Student's t."""

import math
from collections.abc import Sequence
from statistics import fmean, stdev

from scipy.stats import t


def mean_interval(values: Sequence[float]) -> tuple[float, float]:
    """The mean, and half of its interval's width. That is 0 for a single value."""
    if not all(map(math.isfinite, values)):
        return math.nan, math.nan
    if (count := len(values)) == 1:
        return values[0], 0.0
    return fmean(values), float(t.ppf(0.975, count - 1)) * stdev(values) / math.sqrt(count)


def geometric_interval(values: Sequence[float]) -> tuple[float, float, float]:
    """The geometric mean of positive values, and the two ends of its interval."""
    mean, half = mean_interval([math.log(value) if value > 0 else math.nan for value in values])
    return math.exp(mean), math.exp(mean - half), math.exp(mean + half)

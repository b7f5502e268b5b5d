"""The variance of the sampled step, its bounds, and the budget rule.

Throughout, blocks have norms v, cosines ρ, and inclusion probabilities π and π_bc; K is the
budget, a = Σv² and b = (Σv)². Results are plain floats, computed in float64.
"""

from geobis.analysis.budget import convergence_bound, optimal_budget
from geobis.analysis.variances import (
    alignment_sum,
    coherence_bound,
    lower_bound,
    second_moment,
    variance,
)

__all__ = [
    "alignment_sum",
    "coherence_bound",
    "convergence_bound",
    "lower_bound",
    "optimal_budget",
    "second_moment",
    "variance",
]

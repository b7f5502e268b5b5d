"""How many blocks to draw, and what progress to expect."""

import math
from collections.abc import Sequence


def _require(fix: str, positive: bool, **values: float) -> None:
    for name, value in values.items():
        if not 0 <= value < math.inf or (positive and value == 0):
            raise ValueError(f"{name}={value!r} is out of range. {fix}")


def optimal_budget(a: float, b: float, fixed_cost: float, block_cost: float, blocks: int) -> float:
    """K* = √(C0·b / (C1·a)), clipped to [1, blocks]: the minimum of (C0 + C1·K)(a + b/K).

    Under an exact-K design, count the selection in C0, and multiply b by the design's measured
    variance over Bernoulli's.

    Examples:
        >>> optimal_budget(a=1.0, b=400.0, fixed_cost=9.0, block_cost=1.0, blocks=1000)
        60.0
    """
    _require("Give a finite number that is not negative.", False, a=a, b=b, fixed_cost=fixed_cost)
    _require("Give a finite, positive number.", True, block_cost=block_cost, blocks=blocks)
    best = math.sqrt(fixed_cost / block_cost * (b / a)) if a else 1.0
    return min(max(best, 1.0), float(blocks))


def dense_is_cheaper(budget: float, blocks: float, costs: Sequence[float]) -> bool:
    """Whether a step at this budget costs at least as much as the dense step.

    Without a measured dense cost the break-even is taken at half of the blocks.
    """
    if len(costs) == 2:
        return budget >= blocks / 2
    return budget >= blocks or costs[0] + costs[1] * budget >= costs[2]


def convergence_bound(
    gap: float, lr: float, steps: int, smoothness: float, second_moment: float
) -> float:
    """The paper's bound on the mean squared gradient norm: 2·gap/(lr·T) + L·lr·Ḡ.

    Args:
        gap: The first loss minus the infimum.
        lr: The constant learning rate, at most 1/L.
        steps: The number of steps, T.
        smoothness: The loss's smoothness L along the retraction.
        second_moment: The mean second moment Ḡ of the sampled step.

    Examples:
        >>> convergence_bound(gap=5.0, lr=0.1, steps=100, smoothness=2.0, second_moment=10.0)
        3.0
    """
    _require(
        "Give a finite number that is not negative.", False, gap=gap, second_moment=second_moment
    )
    _require("Give a finite, positive number.", True, lr=lr, steps=steps, smoothness=smoothness)
    if lr * smoothness > 1:
        raise ValueError(f"lr={lr} is above 1/smoothness, where the bound fails. Lower lr.")
    return 2 * gap / (lr * steps) + smoothness * lr * second_moment

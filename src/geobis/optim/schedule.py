"""The budget rule K*, from moving averages of a = Σv² and b = (Σv)²."""

from collections.abc import Sequence

from torch import Tensor

from geobis.analysis.budget import optimal_budget
from geobis.geometry.base import Blocks
from geobis.kernels import backend
from geobis.kernels.operands import widen
from geobis.optim.rules import Rule
from geobis.optim.tracks import Work

# The averages change slowly, so after the first steps they are refreshed only this often.
REFRESH_INTERVAL = 10
# The weight of the past, for each step since the last refresh. Early in a run b falls fast, and a
# longer memory would go on paying for blocks that no longer help.
SMOOTHING = 0.8


def scheduled_budget(
    works: Sequence[Work],
    parts: Sequence[Blocks],
    rule: Rule,
    costs: Sequence[float],
    pooled: int,
    count: int,
) -> float:
    """K* for one of `pooled` matrices that share a budget, and have `count` blocks in all."""
    state, key = works[0].state, works[0].track.key("schedule")
    step = state["step"]
    if key not in state or step < REFRESH_INTERVAL or step % REFRESH_INTERVAL == 0:
        fresh = _measure(works, parts, rule, pooled)
        past = SMOOTHING ** (REFRESH_INTERVAL if step > REFRESH_INTERVAL else 1)
        state[key] = [
            past * old + (1 - past) * new
            for old, new in zip(state.get(key, fresh), fresh, strict=True)
        ]
    a, b = state[key]
    return optimal_budget(a, b, costs[0], costs[1], count // pooled)


def _measure(
    works: Sequence[Work], parts: Sequence[Blocks], rule: Rule, pooled: int
) -> tuple[float, float]:
    squares, sums = 0.0, []
    for work, part in zip(works, parts, strict=True):
        scores = widen(part.scores())
        squares += float(scores.square().sum()) * _hidden_noise(work, rule)
        sums += scores.sum(-1).tolist()
    return squares, sum(sums) ** 2 / pooled if pooled > 1 else sum(part**2 for part in sums)


def _hidden_noise(work: Work, rule: Rule) -> float:
    """The gradient's mean square over the momentum's.

    Momentum hides minibatch noise from the scores, though the steps still add that noise up.
    """
    step = work.state["step"]
    averaged = _mean_square(backend(work.followed).row_sizes(work.followed))
    raw = _mean_square(work.sizes) * rule.momentum_weight(step) ** 2
    # A young momentum averages fewer gradients by this factor, so it cannot yet show their noise.
    youth = (1 + rule.decay**step) / (1 - rule.decay**step)
    return youth * (max(raw / averaged, 1.0) if averaged else 1.0)


def _mean_square(sizes: Tensor) -> float:
    return float(widen(sizes).square().mean())

"""The budget rule K*, from moving averages of a = Σv² and b = (Σv)², for the blocks' scores v."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

from torch import Tensor

from geobis.analysis.budget import optimal_budget
from geobis.blocks.base import Blocks
from geobis.kernels.widths import widen
from geobis.optim.sampled.bucket import Bucket

if TYPE_CHECKING:
    from geobis.optim.rule import Rule

# The averages change slowly, so after the first steps they are refreshed only this often.
REFRESH_INTERVAL = 10
# The weight of the past, for each step since the last refresh. Early in a run b falls fast, and a
# longer memory would go on paying for blocks that no longer help.
SMOOTHING = 0.8


def scheduled_budget(
    buckets: Sequence[Bucket], parts: Sequence[Blocks], rule: "Rule", pooled: int, count: int
) -> float:
    """K* for one of `pooled` matrices that share a budget, and have `count` blocks in all."""
    first = buckets[0]
    state = first.states[0]
    key = first.plan.key("schedule", per_side=True)
    if key not in state or first.step < REFRESH_INTERVAL or first.step % REFRESH_INTERVAL == 0:
        noises = [_hidden_noise(*pair, rule) for pair in zip(buckets, parts, strict=True)]
        fresh = _measure(parts, noises, pooled)
        past = SMOOTHING ** (REFRESH_INTERVAL if first.step > REFRESH_INTERVAL else 1)
        pairs = zip(state.get(key, fresh), fresh, strict=True)
        state[key] = [past * old + (1 - past) * new for old, new in pairs]
    a, b = state[key]
    fixed_cost, block_cost, *_ = first.options["costs"]
    return optimal_budget(a, b, fixed_cost, block_cost, count // pooled)


def _measure(parts: Sequence[Blocks], noises: Sequence[float], pooled: int) -> tuple[float, float]:
    a = 0.0
    sums = []
    for part, noise in zip(parts, noises, strict=True):
        scores = widen(part.scores())
        a += float(scores.square().sum()) * noise
        sums += scores.sum(-1).tolist()
    b = sum(sums) ** 2 / pooled if pooled > 1 else sum(each**2 for each in sums)
    return a, b


def _hidden_noise(bucket: Bucket, blocks: Blocks, rule: "Rule") -> float:
    """The gradient's mean square over the momentum's.

    Momentum hides minibatch noise from the scores, though the steps still add that noise up.
    """
    step = bucket.step
    averaged = _mean_square(bucket.tangent_sizes(blocks.direction.gradient))
    raw = _mean_square(bucket.gradient_sizes()) * rule.momentum_weight(step) ** 2
    # A young momentum averages fewer gradients by this factor, so it cannot yet show their noise.
    youth = (1 + rule.decay**step) / (1 - rule.decay**step)
    return youth * (max(raw / averaged, 1.0) if averaged else 1.0)


def _mean_square(sizes: Tensor) -> float:
    return float(widen(sizes).square().mean())

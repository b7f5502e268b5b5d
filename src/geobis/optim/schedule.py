"""The budget rule K*, from moving averages of a = Σv² and b = (Σv)²."""

from collections.abc import Sequence

from torch import Tensor

from geobis.analysis.budget import optimal_budget
from geobis.geometry.base import Blocks
from geobis.kernels.operands import widen
from geobis.optim.batch import Batch
from geobis.optim.rule import Rule

# The averages change slowly, so after the first steps they are refreshed only this often.
REFRESH_INTERVAL = 10
# The weight of the past, for each step since the last refresh. Early in a run b falls fast, and a
# longer memory would go on paying for blocks that no longer help.
SMOOTHING = 0.8


def scheduled_budget(
    batches: Sequence[Batch],
    parts: Sequence[Blocks],
    rule: Rule,
    pooled: int,
    count: int,
) -> float:
    """K* for one of `pooled` matrices that share a budget, and have `count` blocks in all."""
    first = batches[0]
    state, key, step = first.states[0], first.this_pass.key("schedule", per_side=True), first.step
    if key not in state or step < REFRESH_INTERVAL or step % REFRESH_INTERVAL == 0:
        noises = [_hidden_noise(*pair, rule) for pair in zip(batches, parts, strict=True)]
        fresh = _measure(parts, noises, pooled)
        past = SMOOTHING ** (REFRESH_INTERVAL if step > REFRESH_INTERVAL else 1)
        state[key] = [
            past * old + (1 - past) * new
            for old, new in zip(state.get(key, fresh), fresh, strict=True)
        ]
    (a, b), costs = state[key], first.options["costs"]
    return optimal_budget(a, b, costs[0], costs[1], count // pooled)


def _measure(parts: Sequence[Blocks], noises: Sequence[float], pooled: int) -> tuple[float, float]:
    squares, sums = 0.0, []
    for part, noise in zip(parts, noises, strict=True):
        scores = widen(part.scores())
        squares += float(scores.square().sum()) * noise
        sums += scores.sum(-1).tolist()
    return squares, sum(sums) ** 2 / pooled if pooled > 1 else sum(part**2 for part in sums)


def _hidden_noise(batch: Batch, blocks: Blocks, rule: Rule) -> float:
    """The gradient's mean square over the momentum's.

    Momentum hides minibatch noise from the scores, though the steps still add that noise up.
    """
    step = batch.step
    averaged = _mean_square(batch.tangent_sizes(blocks.blend.gradient))
    raw = _mean_square(batch.gradient_sizes()) * rule.momentum_weight(step) ** 2
    # A young momentum averages fewer gradients by this factor, so it cannot yet show their noise.
    youth = (1 + rule.decay**step) / (1 - rule.decay**step)
    return youth * (max(raw / averaged, 1.0) if averaged else 1.0)


def _mean_square(sizes: Tensor) -> float:
    return float(widen(sizes).square().mean())

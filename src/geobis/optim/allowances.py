"""How much a step may draw: the plan's budget, or the scheduled K*."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor

from geobis.analysis.budget import dense_is_cheaper, optimal_budget
from geobis.designs.base import Allowance
from geobis.designs.budgets import count_blocks
from geobis.designs.catalogue import DESIGNS
from geobis.geometry.base import Blocks
from geobis.kernels import backend
from geobis.kernels.operands import widen
from geobis.optim.planning import PROXY_FLOOR
from geobis.optim.rules import Rule
from geobis.optim.tracks import Work

# The averages change slowly, so after the first steps they are refreshed only this often.
REFRESH_INTERVAL = 10
SCHEDULE_SMOOTHING = 0.7


def choose_allowance(
    works: Sequence[Work], parts: Sequence[Blocks], rule: Rule, group: Mapping[str, Any]
) -> tuple[str, Allowance]:
    """The design of this step, and what it may spend on each matrix, or on the pool."""
    plan = works[0].track.plan
    if plan.design == "dense" or DESIGNS[plan.design].partitions:
        return plan.design, Allowance(0, cell_size=plan.cell_size)
    # A pool is one population with all the matrices' blocks, and all their budgets.
    copies = [part.matrices if group["share_budget"] else 1 for part in parts]
    count = sum(times * part.count for times, part in zip(copies, parts, strict=True))

    if plan.budget == "scheduled":
        each = _scheduled_budget(works, parts, rule, group["costs"], sum(copies), count)
        if dense_is_cheaper(each, count / sum(copies), group["costs"]):
            return "dense", Allowance(0)
        budget = max(round(each * sum(copies)), math.ceil((plan.floor or 0) * count))
    else:
        budgets = [
            _for_blocks(work.track.plan.budget, part)
            for work, part in zip(works, parts, strict=True)
        ]
        budget = sum(times * each for times, each in zip(copies, budgets, strict=True))
    if (limit := DESIGNS[plan.design].limit) and plan.budget == "scheduled":
        budget = min(budget, limit // (1 if group["share_budget"] else parts[0].matrices))
    floor = PROXY_FLOOR * budget / count if plan.floor is None else min(plan.floor, budget / count)
    return plan.design, Allowance(budget, floor)


def _for_blocks(budget: Any, blocks: Blocks) -> int:
    # A sparse gradient may touch fewer rows than the budget.
    return count_blocks(
        min(budget, blocks.count) if isinstance(budget, int) else budget, blocks.count
    )


def _mean_square(sizes: Tensor) -> float:
    return float(widen(sizes).square().mean())


def _scheduled_budget(
    works: Sequence[Work],
    parts: Sequence[Blocks],
    rule: Rule,
    costs: Sequence[float],
    pooled: int,
    count: int,
) -> float:
    """K* for one matrix, from moving averages of a = Σv² and b = (Σv)²."""
    state, key = works[0].state, works[0].track.key("schedule")
    if (
        key not in state
        or state["step"] < REFRESH_INTERVAL
        or state["step"] % REFRESH_INTERVAL == 0
    ):
        squares, sums = 0.0, []
        for work, part in zip(works, parts, strict=True):
            scores = widen(part.scores())
            # Momentum hides minibatch noise from the scores, though the steps still add it up.
            # So a is scaled to the raw gradient's second moment.
            averaged = _mean_square(backend(work.momentum).row_sizes(work.momentum))
            raw = _mean_square(work.sizes) * rule.momentum_weight(work.state["step"]) ** 2
            squares += float(scores.square().sum()) * (
                max(raw / averaged, 1.0) if averaged else 1.0
            )
            sums += scores.sum(-1).tolist()
        fresh = squares, (sum(sums) ** 2 / pooled if pooled > 1 else sum(part**2 for part in sums))
        past = state.get(key, fresh)
        state[key] = [
            SCHEDULE_SMOOTHING * old + (1 - SCHEDULE_SMOOTHING) * new
            for old, new in zip(past, fresh, strict=True)
        ]
    a, b = state[key]
    return optimal_budget(a, b, costs[0], costs[1], count // pooled)

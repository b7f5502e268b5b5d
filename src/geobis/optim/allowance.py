"""How much a step may draw: the plan's budget, or the scheduled K*."""

import math
from collections.abc import Sequence
from typing import Any

from geobis.analysis.budget import dense_is_cheaper
from geobis.designs.base import Allowance
from geobis.designs.budgets import count_blocks
from geobis.designs.catalogue import DESIGNS
from geobis.geometry.base import Blocks
from geobis.optim.batch import Batch
from geobis.optim.binding.plans import PROXY_FLOOR
from geobis.optim.rule import Rule
from geobis.optim.schedule import scheduled_budget


def choose_allowance(
    batches: Sequence[Batch], parts: Sequence[Blocks], rule: Rule
) -> tuple[str, Allowance]:
    """The design of this step, and what it may spend on each matrix, or on the pool."""
    plan, group = batches[0].plan, batches[0].options
    # A pool is one population with all the matrices' blocks, and all their budgets.
    copies = [part.matrices if group["share_budget"] else 1 for part in parts]
    count = sum(times * part.count for times, part in zip(copies, parts, strict=True))

    if plan.budget == "scheduled":
        each = scheduled_budget(batches, parts, rule, sum(copies), count)
        if dense_is_cheaper(each, count / sum(copies), group["costs"]):
            return "dense", Allowance(0)
        budget = max(round(each * sum(copies)), math.ceil((plan.floor or 0) * count))
        if limit := DESIGNS[plan.design].limit:
            budget = min(budget, limit // (1 if group["share_budget"] else parts[0].matrices))
    else:
        budget = sum(
            times * _for_blocks(batch.plan.budget, part)
            for times, batch, part in zip(copies, batches, parts, strict=True)
        )
    floor = PROXY_FLOOR * budget / count if plan.floor is None else min(plan.floor, budget / count)
    return plan.design, Allowance(budget, floor)


def _for_blocks(budget: Any, blocks: Blocks) -> int:
    # A sparse gradient may touch fewer rows than the budget.
    return count_blocks(
        min(budget, blocks.count) if isinstance(budget, int) else budget, blocks.count
    )

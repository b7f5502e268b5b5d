"""How much a step may draw: the plan's budget, or the scheduled K*."""

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING

from geobis.analysis.budget import dense_is_cheaper
from geobis.blocks.base import Blocks
from geobis.designs.base import Budget
from geobis.designs.budgets import count_blocks
from geobis.designs.catalogue import DESIGNS
from geobis.optim.planning.plans import PROXY_FLOOR
from geobis.optim.sampled.bucket import Bucket
from geobis.optim.sampled.schedule import scheduled_budget

if TYPE_CHECKING:
    from geobis.optim.rule import Rule


def choose_budget(
    buckets: Sequence[Bucket], parts: Sequence[Blocks], rule: "Rule"
) -> tuple[str, Budget]:
    """The design of this step, and what it may spend on each matrix, or on the pool."""
    plan, options = buckets[0].plan, buckets[0].options
    if plan.design == "dense" or DESIGNS[plan.design].partitions:
        return plan.design, Budget(0, cell_size=plan.cell_size)

    # A pool is one population with all the matrices' blocks, and all their budgets.
    copies = [part.matrices if options["share_budget"] else 1 for part in parts]
    matrices = sum(copies)
    count = sum(times * part.count for times, part in zip(copies, parts, strict=True))

    if plan.budget == "scheduled":
        each = scheduled_budget(buckets, parts, rule, matrices, count)
        if dense_is_cheaper(each, count / matrices, options["costs"]):
            return "dense", Budget(0)
        blocks = max(round(each * matrices), math.ceil((plan.floor or 0) * count))
        if limit := DESIGNS[plan.design].limit:
            blocks = min(blocks, limit // (1 if options["share_budget"] else parts[0].matrices))
    else:
        blocks = sum(times * _planned(part) for times, part in zip(copies, parts, strict=True))

    share = blocks / count
    floor = PROXY_FLOOR * share if plan.floor is None else min(plan.floor, share)
    return plan.design, Budget(blocks, floor)


def _planned(blocks: Blocks) -> int:
    budget = blocks.plan.budget
    # A sparse gradient may touch fewer rows than the budget.
    if isinstance(budget, int):
        budget = min(budget, blocks.count)
    return count_blocks(budget, blocks.count)

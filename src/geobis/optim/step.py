"""The step on a manifold. Under every rule, a constrained weight moves here and nowhere else."""

from collections.abc import Callable, Sequence

from torch import Tensor

from geobis.designs.base import Allowance, Draw, Population
from geobis.designs.catalogue import DESIGNS
from geobis.designs.pooled import Pooled
from geobis.geometry.base import Blocks
from geobis.optim.batch import Batch
from geobis.optim.plan.allowance import choose_allowance
from geobis.optim.rules.base import Rule

#: Sees each batch's blocks, all of them together, and what was drawn, before anything moves.
Observer = Callable[[Sequence[Blocks], Population, str, Allowance, Draw], None]


def step(batches: Sequence[Batch], rule: Rule, observer: Observer | None = None) -> None:
    """Step one batch, or several that share a budget."""
    parts = [batch.blocks(rule.advance(batch)) for batch in batches]
    for batch in batches:
        if batch.has_gain:
            batch.grow(rule.advance_gain(batch))
    blocks = Pooled(parts) if batches[0].options["share_budget"] else parts[0]
    design, allowance = choose_allowance(batches, parts, rule)
    draw = DESIGNS[design].draw(blocks, allowance, batches[0].stream())
    if observer is not None:
        observer(parts, blocks, design, allowance, draw)
    moves = isinstance(rule.lr, Tensor) or rule.lr > 0
    if moves:
        # This moves the points, and carries the momentum along.
        draw.apply(blocks, rule.lr)
    else:
        for part in parts:
            part.settle()
    for batch in batches:
        batch.store(moves)

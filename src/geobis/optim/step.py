"""The step on a manifold: update the moments, draw, evaluate the drawn blocks, move."""

from collections.abc import Mapping, Sequence
from typing import Any

from geobis.analysis.statistics import step_statistics
from geobis.designs.catalogue import DESIGNS
from geobis.designs.pooled import Pooled
from geobis.geometry.base import Blocks
from geobis.kernels import backend
from geobis.optim.allowances import choose_allowance
from geobis.optim.rules import Rule
from geobis.optim.tracks import Work

# The weight of the past in the proxy scores.
PROXY_SMOOTHING = 0.9


def step(works: Sequence[Work], rule: Rule, group: Mapping[str, Any]) -> dict[str, float]:
    """Step one parameter, or several that share a budget. Returns statistics, if asked for."""
    parts = [_tangent_blocks(work, rule) for work in works]
    blocks = Pooled(parts) if group["share_budget"] else parts[0]
    design, allowance = choose_allowance(works, parts, rule, group)
    draw = DESIGNS[design].draw(blocks, allowance, works[0].stream(group["seed"]))
    statistics = step_statistics(parts, blocks, design, allowance, draw) if group["statistics"] else {}
    if rule.lr:
        draw.apply(blocks, rule.lr)
    for work in works:
        work.store(moved=rule.lr > 0)
    return statistics


def _tangent_blocks(work: Work, rule: Rule) -> Blocks:
    track, kernels = work.track, backend(work.point)
    if update := rule.update(work):
        kernels.update_momentum(work.momentum, update)
    direction = rule.direction(work)
    if track.plan.proxy:
        sizes = kernels.row_sizes(work.momentum)
        smoothed = work.state.setdefault(track.key("proxy_sizes"), sizes)
        direction = direction._replace(proxy_sizes=smoothed.lerp_(sizes, 1 - PROXY_SMOOTHING))
    return track.geometry.blocks(work.point, direction, track.plan.split)

"""The step on a manifold: update the moments, draw, evaluate the drawn blocks, move."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch

from geobis.analysis.statistics import step_statistics
from geobis.designs.base import Sample
from geobis.designs.catalogue import DESIGNS
from geobis.designs.pooled import Pooled
from geobis.geometry.base import Blocks
from geobis.kernels import backend
from geobis.kernels.operands import gated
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
    stream = works[0].track.stream(group["seed"], works[0].state["step"])
    draw = DESIGNS[design].draw(blocks, allowance, stream)
    statistics = (
        step_statistics(parts, blocks, design, allowance, draw) if group["statistics"] else {}
    )
    if isinstance(draw, Sample) and works[0].healthy is not None:
        draw = draw._replace(probabilities=gated(works[0].healthy, draw.probabilities, torch.inf))
    if rule.lr:
        draw.apply(blocks, rule.lr)
    for work in works:
        work.store(moved=rule.lr > 0)
    return statistics


def _tangent_blocks(work: Work, rule: Rule) -> Blocks:
    track = work.track
    work.take_in(rule.update(work))
    direction = rule.direction(work)
    if track.plan.proxy:
        sizes = backend(work.point).row_sizes(work.followed)
        # Only the ratios of scores matter, so the average needs no correction for its start at 0.
        past = work.state.setdefault(track.key("proxy_sizes"), torch.zeros_like(sizes))
        past.copy_(gated(work.healthy, past.lerp(sizes, 1 - PROXY_SMOOTHING), past))
        direction = direction._replace(proxy_sizes=past)
    return track.geometry.blocks(work.point, direction, track.plan.split)

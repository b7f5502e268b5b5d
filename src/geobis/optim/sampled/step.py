"""The sampled step: Algorithm 1 of the papers, on buckets."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

from torch import Tensor

from geobis.analysis.statistics import step_statistics
from geobis.blocks.base import Blocks
from geobis.designs.catalogue import DESIGNS
from geobis.designs.pooled import Pooled
from geobis.kernels import working_type
from geobis.optim.inputs import StepInputs
from geobis.optim.masters import Masters
from geobis.optim.sampled.bucket import Bucket
from geobis.optim.sampled.budget import choose_budget
from geobis.optim.sampled.drift import correct_drift
from geobis.optim.sampled.sharded import ShardedBucket, shard_group
from geobis.optim.sampled.sparse import SparseBucket, has_sparse_rows
from geobis.optim.sampled.touched import TouchedBucket, may_be_cut
from geobis.optim.weights import States, Weight
from geobis.optim.writes import Change

if TYPE_CHECKING:
    from geobis.optim.rule import Rule

# The weight of the past in the proxy scores.
PROXY_SMOOTHING = 0.9


def sampled_step(buckets: Sequence[Bucket], rule: "Rule") -> dict[str, float]:
    """Step one bucket, or several that share a budget. Returns any statistics."""
    first = buckets[0]
    parts = [tangent_blocks(bucket, rule) for bucket in buckets]
    blocks = Pooled(parts) if first.options["share_budget"] else parts[0]
    design, budget = choose_budget(buckets, parts, rule)
    draw = DESIGNS[design].draw(blocks, budget, first.stream())
    statistics = {}
    if first.options["statistics"]:
        statistics = step_statistics(parts, blocks, design, budget, draw)
    if first.moves:
        draw.apply(blocks, first.lr)
    return statistics


def tangent_blocks(bucket: Bucket, rule: "Rule") -> Blocks:
    """Advance the rule's state, and split its direction into blocks."""
    manifold, plan = bucket.manifold, bucket.plan
    direction = rule.advance(bucket)
    # A fused kernel updates the momentum while it moves the points.
    if not (bucket.fused and bucket.moves):
        direction = manifold.update_momentum(bucket.points, direction, plan)
    if plan.proxy:
        # Only the ratios of scores matter, so the average needs no correction for its start.
        sizes = bucket.points.kernels.row_sizes(direction.gradient.tensor)
        smoothed = bucket.numbers("proxy_sizes").lerp_(sizes, 1 - PROXY_SMOOTHING)
        direction = direction._replace(proxy_sizes=smoothed)
    return manifold.blocks(bucket.points, direction, plan)


class SampledWeights:
    """Takes that step for one list of like weights, or for several lists that share a budget."""

    def __init__(
        self, lists: Sequence[Sequence[Weight]], states: States, changes: Mapping[Tensor, Change]
    ) -> None:
        self._weights = [weight for like in lists for weight in like]
        self._masters = [Masters(like, changes, has_sparse_rows(like[0])) for like in lists]
        #: For each of the weights' plans in turn, the bucket of each list.
        self._turns = list(zip(*(_buckets(like, states) for like in lists), strict=True))

    def step(self, inputs: StepInputs) -> dict[str, float]:
        """Step each part and each side in turn. Returns any statistics, by the weights' names."""
        first = self._turns[0][0]
        for masters in self._masters:
            masters.begin(inputs)
        if not first.plan.is_last_side:
            inputs = inputs._replace(gradients=self._own_gradients(inputs))

        rule = inputs.rules[self._weights[0].group]
        statistics = [_take_turn(buckets, rule, inputs) for buckets in self._turns]

        if first.moves:
            for masters in self._masters:
                masters.end(inputs)
        return self._named(statistics) if statistics[0] else {}

    def _own_gradients(self, inputs: StepInputs) -> dict[Tensor, Tensor]:
        """Copies of the gradients. The first side turns them, and `.grad` must stay as it is."""
        copies = {}
        for weight in self._weights:
            gradient = inputs.gradients[weight.parameter].detach().to_dense()
            copies[weight.parameter] = gradient.to(working_type(gradient.dtype), copy=True)
        return copies

    def _named(self, statistics: Sequence[dict[str, float]]) -> dict[str, float]:
        report = {}
        for buckets, found in zip(self._turns, statistics, strict=True):
            for bucket in buckets:
                for weight in bucket.weights:
                    error = weight.constraint.violation(weight.parameter)
                    for key, value in {**found, "constraint_error": error}.items():
                        report[f"{weight.name}/{bucket.plan.key(key, per_side=True)}"] = value
        return report


def _take_turn(buckets: Sequence[Bucket], rule: "Rule", inputs: StepInputs) -> dict[str, float]:
    for bucket in buckets:
        bucket.gather(inputs)
    # A gain's slope is measured before the points move, and the gain is applied after.
    gains = [rule.advance_gain(bucket) if bucket.has_gain else None for bucket in buckets]
    statistics = sampled_step(buckets, rule)
    for bucket, gain in zip(buckets, gains, strict=True):
        if bucket.moves:
            correct_drift(bucket)
        if bucket.moves and gain is not None:
            bucket.grow(gain)
        bucket.scatter()
    return statistics


def _buckets(like: Sequence[Weight], states: States) -> list[Bucket]:
    """A bucket for each of these weights' plans."""
    first = like[0]
    if processes := shard_group(first, states.get(first.parameter, {})):
        return [ShardedBucket(like, plan, processes) for plan in first.plans]
    if len(like) == 1 and may_be_cut(first):
        return [TouchedBucket(like, first.plans[0])]
    kind = SparseBucket if has_sparse_rows(first) else Bucket
    return [kind(like, plan) for plan in first.plans]

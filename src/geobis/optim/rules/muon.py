"""Muon: the matrix sign of the momentum, taken cell by cell."""

from collections.abc import Mapping
from typing import Any, ClassVar

import torch
from torch import Tensor

from geobis.kernels.operands import Direction
from geobis.optim.free import FreeBucket
from geobis.optim.options import is_on, optional_options
from geobis.optim.rules.adam import GAIN_SLOTS, AdamRule
from geobis.optim.rules.sgd import SGDRule
from geobis.optim.sampled.bucket import Bucket
from geobis.optim.tiled.heads import HEAD_SLOTS, step_heads
from geobis.optim.weights import Slot, each_tile
from geobis.updates.scales import rounding_of


class MuonRule(SGDRule):
    """SGD's momentum under a sign. Gains get Adam, and so do free weights that are not whitened.

    A fixed norm takes its settings from here, and its formula from `updates.muon`.
    """

    slots: ClassVar = {**SGDRule.slots, **GAIN_SLOTS, "whiteners": Slot(each_tile)}
    free_slots = AdamRule.free_slots
    signed = True

    def __init__(self, group: Mapping[str, Any]) -> None:
        self.adam = AdamRule({**group, "nesterov": False, "memory": 0.0})
        # Where an optimizer has betas, OneCycleLR and CyclicLR take the first for its momentum.
        is_cycled = "max_momentum" in group
        super().__init__({**group, "momentum": self.adam.decay} if is_cycled else group)
        self.takes_sparse = False
        self.whitens = is_on(group, "whiten")
        self.seed = group["seed"]

    @classmethod
    def slots_of(cls, group: Mapping[str, Any]) -> dict[str, Slot]:
        slots = super().slots_of(group)
        if group["manifold"] == "euclidean" and group.get("whiten"):
            return HEAD_SLOTS
        if optional_options(group).get("half_state"):
            large = ("momentum", "whiteners")
            return slots | {name: slots[name]._replace(dtype=torch.bfloat16) for name in large}
        return slots

    def advance(self, bucket: Bucket) -> Direction:
        # A sign makes a full step out of anything, so a point with no tangent gradient must rest.
        rounding = rounding_of(bucket.weights[0].parameter.dtype)
        moving = bucket.manifold.moving(bucket.points, bucket.gradient, bucket.step, rounding)
        return bucket.direction(self.followed, self.stored, signed=True, moving=moving)

    def advance_gain(self, bucket: Bucket) -> Tensor:
        return bucket.lr * self.adam.relative_gain_step(bucket)

    def step_free(self, bucket: FreeBucket) -> None:
        needed = HEAD_SLOTS.keys() if self.whitens else {"exp_avg", "exp_avg_sq"}
        for state in bucket.states if bucket.is_first_step else ():
            if not state.keys() >= needed:
                # Whatever it has is of the other step, and its count would not fit new moments.
                for key in ("step", *HEAD_SLOTS, *self.free_slots):
                    state.pop(key, None)
        if self.whitens:
            step_heads(bucket, self)
        else:
            self.adam.step_free(bucket)

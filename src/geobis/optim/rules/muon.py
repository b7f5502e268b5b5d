"""Muon: the matrix sign of the momentum, taken cell by cell."""

from collections.abc import Mapping
from typing import Any, ClassVar

import torch
from torch import Tensor

from geobis.geometry.base import Direction
from geobis.optim.batch import Batch
from geobis.optim.binding.members import Slot, State, each_tile
from geobis.optim.binding.options import is_on, optional_options
from geobis.optim.rule import FreeStep
from geobis.optim.rules.adam import GAIN_SLOTS, AdamRule, gain_operands
from geobis.optim.rules.sgd import SGDRule
from geobis.optim.tiled.heads import HEAD_SLOTS, bind_heads


class MuonRule(SGDRule):
    """SGD's momentum under a sign. Gains get Adam, and so do free weights that are not whitened.

    A fixed norm takes its settings from here, and its formula from `updates.muon`.
    """

    slots: ClassVar = {**SGDRule.slots, **GAIN_SLOTS, "whiteners": Slot(each_tile)}
    free_slots = AdamRule.free_slots
    signed = True

    def __init__(self, group: Mapping[str, Any]) -> None:
        super().__init__(group)
        self.adam = AdamRule({**group, "nesterov": False, "memory": 0.0})
        self.whitens, self.seed = is_on(group, "whiten"), group["seed"]

    @classmethod
    def slots_of(cls, group: Mapping[str, Any]) -> dict[str, Slot]:
        slots = super().slots_of(group)
        if group["manifold"] == "euclidean" and group.get("whiten"):
            return HEAD_SLOTS
        if optional_options(group).get("half_state"):
            large = ("momentum", "whiteners")
            return slots | {name: slots[name]._replace(dtype=torch.bfloat16) for name in large}
        return slots

    def advance(self, batch: Batch) -> Direction:
        operands = batch.points, batch.gradient, batch.step, batch.stage.split.rounding
        stirred = batch.geometry.stirred(*operands)
        return Direction(batch.blend(*self.mixes), signed=True, stirred=stirred)

    def advance_gain(self, batch: Batch) -> Tensor:
        return batch.lr * self.adam.relative_gain_step(*gain_operands(batch))

    def bind_free(
        self, weights: list[Tensor], gradients: list[Tensor], states: list[State]
    ) -> FreeStep:
        needed = HEAD_SLOTS if self.whitens else self.free_slots
        for state in states:
            if not state.keys() >= needed.keys():
                # Whatever it has is of the other step, and its count would not fit new moments.
                for key in ("step", *HEAD_SLOTS, *self.free_slots):
                    state.pop(key, None)
        if self.whitens:
            return bind_heads(weights, gradients, states)
        step = self.adam.bind_free(weights, gradients, states)
        return lambda rule, *operands: step(rule.adam, *operands)

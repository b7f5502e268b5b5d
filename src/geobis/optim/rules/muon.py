"""Muon: the matrix sign of the momentum, taken cell by cell."""

from collections.abc import Mapping
from typing import Any, ClassVar

from torch import Tensor

from geobis.geometry.base import Direction
from geobis.kernels.matrices import Matrices
from geobis.optim.batch import Batch
from geobis.optim.binding.members import Slot, State, short_side_squared
from geobis.optim.rule import FreeStep
from geobis.optim.rules.adam import GAIN_SLOTS, AdamRule
from geobis.optim.rules.sgd import SGDRule


class MuonRule(SGDRule):
    """SGD's momentum under a sign. Gains and free weights get Adam."""

    slots: ClassVar = {
        **SGDRule.slots,
        **GAIN_SLOTS,
        "whitener": Slot(short_side_squared),
        # Each shard has its own, and only a state of the weight's shape is saved shard by shard.
        "shard_whitener": Slot(),
    }
    free_slots = AdamRule.free_slots
    signed = True

    def __init__(self, group: Mapping[str, Any]) -> None:
        super().__init__(group)
        self._adam = AdamRule({**group, "nesterov": False, "memory": 0.0})

    def advance(self, batch: Batch) -> Direction:
        operands = batch.points, batch.gradient, batch.step, batch.stage.split.rounding
        stirred, whitener = batch.geometry.stirred(*operands), None
        if batch.geometry.folds and batch.plan.design != "dense":
            if batch.stage.group is None:
                whitener = Matrices.of(batch.numbers("whitener"))
            else:
                whitener = batch.matrices("shard_whitener").local
        return Direction(batch.blend(*self.mixes), signed=True, stirred=stirred, whitener=whitener)

    def advance_gain(self, batch: Batch) -> Tensor:
        return batch.lr * self._adam.relative_gain_step(batch)

    def bind_free(
        self, weights: list[Tensor], gradients: list[Tensor], states: list[State]
    ) -> FreeStep:
        step = self._adam.bind_free(weights, gradients, states)
        return lambda rule, *operands: step(rule._adam, *operands)

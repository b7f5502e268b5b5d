"""What a rule is.

A rule says what to follow, as plain data: how to mix the momentum and the gradient, and what to
divide by. It never learns how blocks are drawn or applied, and no kernel learns of the rule.
"""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any

from torch import Tensor

from geobis.geometry.base import Direction
from geobis.optim.batch import Batch, State
from geobis.optim.guard import Clearance
from geobis.optim.plan.options import check_number, is_on


class Rule(ABC):
    """A group's hyperparameters, read afresh at each step, since schedulers overwrite them."""

    #: Whether its direction has entries of about 1, whatever the size of the gradient.
    normalised = False
    #: The momentum's decay, and the weight with which it takes in a gradient.
    decay: float
    gain: float

    def __init__(self, group: Mapping[str, Any]) -> None:
        check_number("lr", group["lr"])
        check_number("weight_decay", group["weight_decay"])
        self.lr, self.weight_decay = float(group["lr"]), float(group["weight_decay"])
        self.maximize = is_on(group, "maximize")
        #: Every weight of the gradient takes this sign.
        self.sign = -1.0 if self.maximize else 1.0

    def momentum_weight(self, step: int) -> float:
        """The momentum's size after this many equal gradients of size 1."""
        return self.gain * (1 - self.decay**step) / (1 - self.decay)

    @abstractmethod
    def advance(self, batch: Batch) -> Direction:
        """Update the rule's own state, and say what to follow."""

    @abstractmethod
    def step_euclidean(
        self,
        weights: list[Tensor],
        gradients: list[Tensor],
        states: list[State],
        clearance: Clearance,
    ) -> None:
        """Step unconstrained weights as `torch.optim` does."""

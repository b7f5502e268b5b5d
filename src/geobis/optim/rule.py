"""What a rule is.

A rule says what to follow: how to mix the momentum and the gradient, and what to divide by. It
never learns how blocks are drawn or applied, and no kernel learns of the rule. It declares its
state and its traits, and nothing else in the library tells one rule from another.
"""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any, ClassVar

from torch import Tensor

from geobis.kernels.operands import Direction
from geobis.optim.free import FreeBucket
from geobis.optim.options import check_number, is_on
from geobis.optim.sampled.bucket import Bucket
from geobis.optim.weights import Slot


class Rule(ABC):
    """A group's hyperparameters, except its rate, and the formulas that use them.

    It is built anew at each step, so all that must last goes into a slot.
    """

    #: The tensors that it keeps for a constrained weight, and for a Euclidean one, by name.
    slots: ClassVar[dict[str, Slot]] = {}
    free_slots: ClassVar[dict[str, Slot]] = {}
    #: Whether its direction has `scales`, so that a step's size does not follow the gradient's.
    normalised = False
    #: Whether its direction is `signed`.
    signed = False
    #: Whether `step_free` writes nothing when `bucket.inputs.healthy` is false. If it does not say
    #: so, the host waits for a GPU's verdict on the gradients, and never calls it with bad ones.
    gates_free_step = False
    #: Whether `step_free` takes sparse gradients, and changes only their rows. Else they are dense.
    takes_sparse = False
    #: The momentum's decay, and the weight with which it takes in a gradient. Set them if there
    #: is a momentum: `budget="scheduled"` reads them.
    decay = 0.0
    intake = 1.0

    def __init__(self, group: Mapping[str, Any]) -> None:
        """Read and check the hyperparameters. A bad one is a `ValueError`."""
        weight_decay = group.get("weight_decay", 0.0)
        check_number("weight_decay", weight_decay)
        #: `step_free` must apply this. It never touches a constrained weight.
        self.weight_decay = float(weight_decay)
        self.maximize = is_on(group, "maximize")
        #: Both steps must multiply the gradient by this, to honour `maximize`.
        self.sign = -1.0 if self.maximize else 1.0
        if group.get("gain") and type(self).advance_gain is Rule.advance_gain:
            raise ValueError("gain is not an option of this optimizer. Leave it out.")

    @classmethod
    def slots_of(cls, group: Mapping[str, Any]) -> dict[str, Slot]:
        """The slots for the weights of this group."""
        return cls.free_slots if group["manifold"] == "euclidean" else cls.slots

    def momentum_weight(self, step: Any) -> Any:
        """The momentum's size after this many equal gradients of size 1: a number, or a tensor."""
        return self.intake * (1 - self.decay**step) / (1 - self.decay)

    @abstractmethod
    def advance(self, bucket: Bucket) -> Direction:
        """Update the rule's own numbers, and return `bucket.direction(...)`."""

    @abstractmethod
    def step_free(self, bucket: FreeBucket) -> None:
        """Step the bucket's Euclidean weights in place."""

    def advance_gain(self, bucket: Bucket) -> Tensor:
        """For the option `gain`: update its state, and say what to add to each log-radius."""
        raise NotImplementedError

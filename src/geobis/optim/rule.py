"""What a rule is.

A rule says what to follow, as plain data: how to mix the momentum and the gradient, and what to
divide by. It never learns how blocks are drawn or applied, and no kernel learns of the rule. It
declares its state and its traits, and nothing else knows one rule from another.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping
from typing import Any, ClassVar

import torch
from torch import Tensor

from geobis.geometry.base import Direction
from geobis.geometry.layout import local_part
from geobis.kernels import backend
from geobis.kernels.matrices import is_wrapper
from geobis.optim.batch import Batch
from geobis.optim.binding.members import Slot, State
from geobis.optim.binding.options import check_number, is_on
from geobis.optim.guard import Clearance

# A schedule that ends at zero may miss it by a rounding error of its first rate.
RATE_ROUNDING = 1e-6

#: Steps unconstrained weights in place, from (rule, weights, gradients, states, lr, clearance).
FreeStep = Callable[[Any, list[Tensor], list[Tensor], list[State], Any, Clearance], None]


def rate_of(group: Mapping[str, Any], capturing: bool = False) -> Any:
    """A float. Inside a CUDA graph a tensor stays one, so that replays follow a schedule."""
    lr = group["lr"]
    if isinstance(lr, Tensor) and capturing:
        if not backend(lr).ASYNCHRONOUS:
            raise ValueError("lr cannot be read in a CUDA graph. Give a float32 tensor on the GPU.")
        return lr.clamp(min=0).view(())
    if "initial_lr" in group and -RATE_ROUNDING * group["initial_lr"] < lr < 0:
        return 0.0
    check_number("lr", lr)
    return float(lr)


def lay_out(
    weights: list[Tensor], gradients: list[Tensor], states: list[State], keys: Iterable[str]
) -> bool:
    """Give free weights these states, laid out as they are. Says if a fused step can take them."""
    # A fused kernel walks memory, so all its operands must be laid out alike.
    fused = True
    for weight, gradient, state in zip(weights, gradients, states, strict=True):
        local = local_part(weight)
        fused &= local.device.type in ("cpu", "cuda") and local.is_floating_point()
        fused &= (
            not (is_wrapper(local) or gradient.is_sparse) and local.stride() == gradient.stride()
        )
        for key in keys:
            if key not in state:
                state[key] = torch.zeros_like(weight)
            # A loaded state may come from a model that was stored otherwise.
            elif state[key].stride() != weight.stride():
                state[key] = torch.empty_like(weight).copy_(state[key])
            fused &= local_part(state[key]).stride() == local.stride()
    return fused


class Rule(ABC):
    """A group's hyperparameters but its rate, and the formulas that use them."""

    #: Its state for a constrained weight, and for a Euclidean one.
    slots: ClassVar[dict[str, Slot]] = {}
    free_slots: ClassVar[dict[str, Slot]] = {}
    #: Whether it gives scales, so that its direction has entries of about 1 for any gradient.
    normalised = False
    #: Whether its direction is a sign.
    signed = False
    #: The momentum's decay, and the weight with which it takes in a gradient.
    decay: float
    intake: float

    def __init__(self, group: Mapping[str, Any]) -> None:
        check_number("weight_decay", group["weight_decay"])
        self.weight_decay = float(group["weight_decay"])
        self.maximize = is_on(group, "maximize")
        #: Every weight of the gradient takes this sign.
        self.sign = -1.0 if self.maximize else 1.0

    @classmethod
    def slots_of(cls, group: Mapping[str, Any]) -> dict[str, Slot]:
        """Its state for the weights of this group."""
        return cls.free_slots if group["manifold"] == "euclidean" else cls.slots

    def momentum_weight(self, step: Any) -> Any:
        """The momentum's size after this many equal gradients of size 1: a number, or a tensor."""
        return self.intake * (1 - self.decay**step) / (1 - self.decay)

    @abstractmethod
    def advance(self, batch: Batch) -> Direction:
        """Update the rule's own state, and say what to follow."""

    @abstractmethod
    def advance_gain(self, batch: Batch) -> Tensor:
        """Update the gains' own state, and say how far the logarithm of each is to move."""

    @abstractmethod
    def bind_free(
        self, weights: list[Tensor], gradients: list[Tensor], states: list[State]
    ) -> FreeStep:
        """Make the state of unconstrained weights, and give a step for tensors like these."""

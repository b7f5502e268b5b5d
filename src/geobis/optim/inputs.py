"""What one call of `optimizer.step()` hands to all that it steps."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

from torch import Tensor

from geobis.optim.weights import States, Weight

if TYPE_CHECKING:
    from geobis.optim.rule import Rule


class StepInputs(NamedTuple):
    #: Each parameter's state, and its gradient in a form that the kernels can read.
    states: States
    gradients: Mapping[Tensor, Tensor]
    #: Each group's rule and rate, by the group's position. In a CUDA graph a rate may be a tensor.
    rules: Mapping[int, "Rule"]
    rates: Mapping[int, Any]
    #: A bound on every entry of the gradients.
    peak: float
    #: On a GPU, a flag on the device says whether the gradients are good, and gates every write.
    healthy: Tensor | None = None
    #: The opposite of that flag, as PyTorch's fused steps take it.
    found_inf: Tensor | None = None
    #: In a CUDA graph, the device counts the steps. This is how far it is ahead of the host.
    elapsed: Tensor | None = None
    #: Launch also what only later steps need, so that all is compiled before a graph is captured.
    rehearses: bool = False

    def rate_of(self, weight: Weight) -> Any:
        """The learning rate of one weight."""
        rate = self.rates[weight.group]
        return rate if weight.rate_share == 1 else rate * weight.rate_share

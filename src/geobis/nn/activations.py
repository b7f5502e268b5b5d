"""An activation that keeps the norm of every input and of every gradient."""

import torch
from torch import Tensor, nn


@torch.fx.wrap
def _halves(input: Tensor, dim: int) -> list[Tensor]:
    if input.shape[dim] % 2:
        raise ValueError(
            f"MaxMin pairs the channels, but dim={dim} of its input has {input.shape[dim]}. Give "
            "the layer before it an even number of outputs."
        )
    return list(input.chunk(2, dim))


class MaxMin(nn.Module):
    """Pairs the two halves of the channels, and puts the larger of each pair first.

    Args:
        dim: The axis of the channels. Give -1 for features that come last, as in a sequence.

    Examples:
        >>> MaxMin()(torch.tensor([[1.0, 4.0, 3.0, 2.0]]))
        tensor([[3., 4., 1., 2.]])
    """

    def __init__(self, dim: int = 1) -> None:
        super().__init__()
        self.dim = dim

    def forward(self, input: Tensor) -> Tensor:
        first, second = _halves(input, self.dim)
        # Unlike maximum and minimum, this keeps a gradient's norm at a tie.
        swapped = second > first
        return torch.cat([second.where(swapped, first), first.where(swapped, second)], self.dim)

    def extra_repr(self) -> str:
        return f"dim={self.dim}"

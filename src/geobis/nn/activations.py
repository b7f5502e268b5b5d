"""An activation that keeps the norm of every input and of every gradient."""

import torch
from torch import Tensor, nn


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
        if input.shape[self.dim] % 2:
            raise ValueError(
                f"MaxMin pairs the channels, but dim={self.dim} of its input has "
                f"{input.shape[self.dim]}. Give the layer before it an even number of outputs."
            )
        first, second = input.chunk(2, self.dim)
        # Unlike maximum and minimum, this has a quick backward pass that keeps the norm at a tie.
        swapped = (second > first).to(input.dtype)
        return torch.cat([first.lerp(second, swapped), second.lerp(first, swapped)], self.dim)

    def extra_repr(self) -> str:
        return f"dim={self.dim}"

"""The step of an output layer: Adam with one divisor for each row, whitened along the width.

An output layer, or *head*, has a gradient that is dominated by a few directions of its input.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from geobis.kernels.operands import AllReduce
from geobis.kernels.precision import rough_type
from geobis.kernels.transposing import transposed
from geobis.updates.scales import positive
from geobis.updates.whitening import alone, corrected, measured

# A row's norm could overflow beyond this.
LARGEST_ENTRY = 1e15


class HeadState(NamedTuple):
    momentum: Tensor
    #: The running root mean square of each row's norm.
    row_rms: Tensor
    #: The head's columns are cut into equal strips, and each strip has one whitener.
    whiteners: Tensor


def head_direction(
    gradient: Tensor,
    state: HeadState,
    step: Tensor,
    draw: Tensor,
    betas: tuple[float, float],
    eps: float,
    all_reduce: AllReduce = alone,
) -> tuple[Tensor, HeadState]:
    """The direction to descend, whose entries are about as large as Adam's, and the new state."""
    first, second = betas
    width = gradient.shape[1]
    gradient = gradient.clamp(-LARGEST_ENTRY, LARGEST_ENTRY)
    momentum = state.momentum.lerp(gradient, 1 - first)
    sizes = torch.linalg.vector_norm(gradient, dim=1)
    row_rms = (state.row_rms * second**0.5).hypot(sizes * (1 - second) ** 0.5)
    divisors = (row_rms * (width * (1 - second**step)).rsqrt()).add_(eps)
    followed = momentum.lerp(gradient, 1 - first).div_(divisors[:, None])

    count, side, _ = state.whiteners.shape
    if padding := count * side - width:
        followed = torch.nn.functional.pad(followed, (0, padding))
    strips = followed.T.unflatten(0, (count, side))
    rough = rough_type(gradient.device, gradient.dtype)
    whitened = state.whiteners.to(rough) @ strips.to(rough)
    cells = measured(whitened, draw, all_reduce)
    whiteners = corrected(state.whiteners, cells)

    # Whitening turns the step, and leaves its length as it was.
    before = all_reduce(torch.linalg.vector_norm(strips, dim=(1, 2), keepdim=True).square())
    direction = whitened * (before / positive(cells.lines * cells.squares)).sqrt()
    direction = transposed(direction.view(1, count * side, len(gradient)))[0, :, :width]
    return direction, HeadState(momentum, row_rms, whiteners)

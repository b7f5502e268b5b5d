"""All the distances between two sets of points, in memory that follows their number."""

import math
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from geobis.kernels import is_accelerated
from geobis.numerics.refusals import is_recording

# The most entries that a piece has, once its points are broadcast. It then stays in cache.
PIECE_ENTRIES = 2**18
# On a GPU, fewer launches count for more.
LARGE_PIECE_ENTRIES = 2**25


def in_pieces(
    distance: Callable[[Tensor, Tensor], Tensor], x: Tensor, y: Tensor, axes: int
) -> Tensor:
    """`distance(x, y)`, for tensors of equally many axes. The last `axes` hold a point."""
    shape = torch.broadcast_shapes(x.shape, y.shape)
    limit = LARGE_PIECE_ENTRIES if is_accelerated(x) else PIECE_ENTRIES
    if is_recording() or shape.numel() <= max(limit, 2 * (x.numel() + y.numel())):
        return distance(x, y)

    axis = max(range(len(shape) - axes), key=lambda at: shape[at])
    length = max(limit * shape[axis] // shape.numel(), 1)
    count = math.ceil(shape[axis] / length)
    pieces = [
        each.split(length, axis) if each.shape[axis] > 1 else [each] * count for each in (x, y)
    ]
    keeps_graph = torch.is_grad_enabled() and (x.requires_grad or y.requires_grad)
    # Autograd would keep every piece's temporaries. `torch.func` allows no checkpoint.
    if keeps_graph and all(torch.func.debug_unwrap(each) is each for each in (x, y)):
        distance = partial(checkpoint, distance, use_reentrant=False, preserve_rng_state=False)
    return torch.cat([distance(*pair) for pair in zip(*pieces, strict=True)], axis)

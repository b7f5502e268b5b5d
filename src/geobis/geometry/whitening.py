"""The sign of a whole matrix F, from the signs of its cells and one dense product.

Cells cannot see each other, so each cell's sign holds F's strongest directions again. A symmetric
whitener P on the short side takes those out first. Each step's cells correct their own rows of P by
their Gram matrices. As the cells are drawn anew each time, P follows (FFᵀ)^(−½).
"""

import math

import torch
from torch import Tensor

from geobis.kernels import backend
from geobis.kernels.matrices import Matrices
from geobis.kernels.precision import rough_type

# The share of a full correction that the whitener takes in a step.
CORRECTION = 0.4
# It then moves this share towards the identity, which bounds how far it can stretch.
RELAXATION = 0.02 * CORRECTION
# Evening out lengthens no line of a sign by much more than the root of 1 over this.
SHORTEST_LINE = 1e-2


def sign_of_cells(followed: Tensor, memory: Matrices | None, order: Tensor, cells: int) -> Tensor:
    """The signs, with their short lines evened out in length. They may overwrite `followed`."""
    kernels, tall = backend(followed), followed.shape[1] > followed.shape[2]
    turned = followed.mT if tall else followed
    if memory is None:
        kernels.sign_cells(signs := turned.contiguous(), order, cells)
    else:
        (count, side, _), held = turned.shape, memory.read()
        place = held.view(count, -1)[:, : side * side].unflatten(1, (side, side))
        whitener, rough = _valid(place, memory), rough_type(followed.device, followed.dtype)
        signs = (whitener.to(rough) @ turned.to(rough)).to(followed.dtype)
        _correct(whitener, kernels.sign_cells(signs, order, cells), order)
        place.copy_(whitener)
        memory.write(held)
    squares = signs.square().sum(1, keepdim=True)
    floor = squares.mean(2, keepdim=True).mul_(SHORTEST_LINE).clamp_(min=1e-30)
    signs *= squares.add_(floor).rsqrt_()
    if tall:
        kernels.transpose(Matrices.of(signs), Matrices.of(followed))
    return followed if tall else signs


def _valid(place: Tensor, memory: Matrices) -> Tensor:
    """The whiteners, contiguous, and the identity where there is none yet."""
    whitener = place.contiguous()
    diagonal = whitener.diagonal(dim1=1, dim2=2)
    if memory.rows == 1:
        # That of a shard lies among the weight's entries, and may have been cut anew when loaded.
        whitener *= ((whitener - whitener.mT).abs_().amax((1, 2)) < 1e-4)[:, None, None]
        whitener *= (diagonal > 0).all(1)[:, None, None]
    diagonal += diagonal == 0
    return whitener


def _correct(whitener: Tensor, grams: Tensor, order: Tensor) -> None:
    kernels, side = backend(whitener), whitener.shape[1]
    traces = grams.diagonal(dim1=2, dim2=3).sum((1, 2)).clamp_(min=1e-30)
    kernels.shrink_cells(whitener, grams * (side / traces).view(-1, 1, 1, 1), order, CORRECTION)
    # P + Pᵀ, at the identity's norm.
    stack, mirror = Matrices.of(whitener), Matrices.of(torch.empty_like(whitener))
    kernels.transpose(stack, mirror)
    squares = stack.inner(stack) + stack.inner(mirror)
    factors = squares.rsqrt_() * ((1 - RELAXATION) * math.sqrt(side / 2))
    kernels.combine(stack, factors, mirror, factors)
    whitener.diagonal(dim1=1, dim2=2).add_(RELAXATION)

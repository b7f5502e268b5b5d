"""Whiteners: symmetric matrices that learn to give all of a tile's directions the same length.

A whitener P follows (FFᵀ)^(−½) for the tiles F that it meets, with no decomposition. Each step
draws *cells*, a few disjoint sets of rows. Each cell measures how far its rows of P·F are from
orthonormal, and corrects its rows of P.
"""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from geobis.kernels.precision import rough_type
from geobis.kernels.transposing import transposed
from geobis.updates.scales import positive

# The share of a full correction that a whitener takes in a step.
CORRECTION = 0.4
# It then moves this share towards the identity, so that it forgets, and shrinks nothing to zero.
RELAXATION = 0.008
# A row that is stretched this far is stretched no more. Dead units would take the whole norm.
LONGEST_STRETCH = 2.5
# The inverse is good for eigenvalues down to this share of a matrix's norm, and too small below.
LEAST_EIGENVALUE = 1 / 32

#: Adds up a tensor over the processes that share some matrices.
AddUp = Callable[[Tensor], Tensor]


def alone(sums: Tensor) -> Tensor:
    """The `AddUp` of a single process."""
    return sums


def whiten(tiles: Tensor, whiteners: Tensor, draws: Tensor) -> tuple[Tensor, Tensor]:
    """The tiles, whitened on both sides to entries of about 1, and the corrected whiteners.

    Args:
        tiles: Of shape (tiles, side, side).
        whiteners: Of shape (2, tiles, side, side): the left ones, and the right ones.
        draws: The cells of each round of correction: (rounds, tiles, cells, rows of a cell).
    """
    # No product then overflows or vanishes, whatever the gradient's size.
    sizes = torch.linalg.vector_norm(tiles, 1, (1, 2), keepdim=True)
    tiles = (tiles / positive(sizes)).to(rough_type(tiles.device, tiles.dtype))
    for cells in draws:
        left, right = whiteners.to(tiles.dtype)
        whitened = left @ tiles @ right
        whiteners, lines, squares = corrected(
            whiteners, torch.stack([whitened, transposed(whitened)]), cells
        )
    # A line is a row or a column that is not all zeros, as the padding of a ragged tile is.
    return whitened * (lines[1] / squares[0]).sqrt(), whiteners


def corrected(
    whiteners: Tensor, whitened: Tensor, cells: Tensor, add_up: AddUp = alone
) -> tuple[Tensor, Tensor, Tensor]:
    """Whiteners under which the rows of each cell would have been nearer to orthonormal.

    Returns them, the number of rows that were not zero, and those rows' mean squared length.
    """
    side = whiteners.shape[-1]
    starts = torch.arange(0, whiteners.numel() // side, side, device=cells.device)
    places = starts.view(*whiteners.shape[:-2], 1, 1) + cells
    rows = _rows(whitened, places)
    grams = add_up(rows @ rows.mT)

    lengths = grams.diagonal(dim1=-2, dim2=-1)
    live = lengths > 0
    lines = live.sum((-2, -1), keepdim=True)
    totals = lengths.sum((-2, -1), keepdim=True, dtype=whiteners.dtype)
    squares = positive(totals / lines.clamp(min=1))
    may_stretch = whiteners.diagonal(dim1=-2, dim2=-1) < LONGEST_STRETCH
    targets = live & may_stretch.flatten()[places]
    errors = _relative_errors((grams / squares[..., None]).to(grams.dtype), targets)

    changes = (errors @ _rows(whiteners, places).to(errors.dtype)).to(whiteners.dtype)
    flat = whiteners.reshape(-1, side)
    moved = flat.index_add(0, places.flatten(), changes.view(-1, side), alpha=CORRECTION)
    return _settled(moved.view_as(whiteners)), lines, squares


def _rows(stack: Tensor, places: Tensor) -> Tensor:
    """The rows at these places, which count on through the stack."""
    return stack.flatten(0, -2).index_select(0, places.flatten()).unflatten(0, places.shape)


def _relative_errors(grams: Tensor, targets: Tensor) -> Tensor:
    """About (I + Γ)⁻¹(T − Γ) for a diagonal T. Its eigenvalues are near [−1, 1] for any Γ."""
    identity = torch.eye(grams.shape[-1], dtype=grams.dtype, device=grams.device)
    system = grams + identity
    norms = torch.linalg.matrix_norm(system, keepdim=True)
    inverse = _inverse((system / norms).flatten(0, -3), identity).view_as(system)
    return inverse @ ((identity * targets[..., None] - grams) / norms)


def _inverse(systems: Tensor, identity: Tensor) -> Tensor:
    """Three of Newton's steps from the identity, each scaled as Chebyshev's polynomials ask.

    That takes four products. A solver is several times slower, and no CUDA graph captures it.
    """
    # No eigenvalue of I − inverse·system is larger than this.
    error = (1 - LEAST_EIGENVALUE) / (1 + LEAST_EIGENVALUE)
    start, factor = 1 + error, 2 / (2 - error**2)
    inverse = torch.add(identity * (2 * factor * start), systems, alpha=-factor * start**2)
    for _ in range(2):
        error = factor - 1
        factor = 2 / (2 - error**2)
        inverse = inverse.baddbmm(inverse @ systems, inverse, beta=2 * factor, alpha=-factor)
    return inverse


def _settled(whiteners: Tensor) -> Tensor:
    """Symmetric again, at the identity's norm, and a little nearer to it."""
    symmetric = whiteners + transposed(whiteners)
    norms = torch.linalg.matrix_norm(symmetric, keepdim=True)
    symmetric /= norms / ((1 - RELAXATION) * math.sqrt(whiteners.shape[-1]))
    symmetric.diagonal(dim1=-2, dim2=-1).add_(RELAXATION)
    return symmetric

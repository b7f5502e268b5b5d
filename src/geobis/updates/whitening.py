"""Whiteners: symmetric matrices that learn to give all of a tile's directions the same length.

A *tile* is a square piece of a matrix. A whitener P tracks (FFᵀ)^(−½) as its tile F changes from
step to step, with no decomposition. Each step draws *cells*, a few disjoint sets of rows. Each cell
measures how far its rows of P·F are from orthonormal, and corrects its rows of P.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from geobis.kernels.operands import AllReduce
from geobis.kernels.precision import rough_type
from geobis.kernels.transposing import transposed
from geobis.updates.scales import positive

# The share of a full correction that a whitener takes in a step.
CORRECTION = 0.4
# A whitener then moves this share of the way to the identity. So it forgets old gradients, and
# shrinks no direction to zero.
RELAXATION = 0.008
# A whitener stretches a row by at most about this factor. Otherwise the rows of dead units would
# take the whitener's whole norm.
LONGEST_STRETCH = 2.5
# `_inverses` is accurate for eigenvalues down to this share of a matrix's norm. For smaller ones
# its result is too small.
LEAST_EIGENVALUE = 1 / 32


def alone(sums: Tensor) -> Tensor:
    """The `AllReduce` of a single process."""
    return sums


class Cells(NamedTuple):
    """Measurements of whitened matrices' cells. Γ is a cell's Gram matrix divided by `squares`."""

    #: The rows of each cell: their indices among all the rows of the stack, and their entries.
    places: Tensor
    rows: Tensor
    #: For each matrix, how many of those rows are not zero, and their mean squared length.
    lines: Tensor
    squares: Tensor
    grams: Tensor
    #: About (I + Γ)⁻¹.
    inverses: Tensor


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
    for draw in draws:
        left, right = whiteners.to(tiles.dtype)
        whitened = left @ tiles @ right
        cells = measured(torch.stack([whitened, transposed(whitened)]), draw)
        whiteners = corrected(whiteners, cells)

    # The whiteners lag, and a direction that has just grown would take the whole step. So in each
    # cell of rows a singular value σ becomes 2σ/(1 + σ²), which is near 1 around 1, and never more.
    damped = (2 * cells.inverses[0]) @ cells.rows[0]
    whitened.flatten(0, 1).index_copy_(0, cells.places[0].flatten(), damped.flatten(0, 2))

    # The padding of a ragged tile is zeros, and does not count among its entries.
    norms = torch.linalg.matrix_norm(whitened, keepdim=True, dtype=whiteners.dtype)
    factors = cells.lines.prod(0, dtype=norms.dtype).sqrt() / positive(norms)
    return whitened * factors, whiteners


def measured(whitened: Tensor, draw: Tensor, all_reduce: AllReduce = alone) -> Cells:
    """Measure the cells in `draw`: row numbers of shape (matrices, cells, rows of a cell)."""
    *stack, side, _ = whitened.shape
    starts = torch.arange(0, math.prod(stack) * side, side, device=draw.device)
    places = starts.view(*stack, 1, 1) + draw
    rows = _rows(whitened, places)
    products = all_reduce(rows @ rows.mT)
    lengths = products.diagonal(dim1=-2, dim2=-1)
    lines = (lengths > 0).sum((-2, -1), keepdim=True)
    squares = positive(lengths.sum((-2, -1), keepdim=True) / lines.clamp(min=1))
    grams = products / squares[..., None]
    return Cells(places, rows, lines, squares, grams, _inverses(grams))


def corrected(whiteners: Tensor, cells: Cells) -> Tensor:
    """Whiteners under which the rows of each cell would have been nearer to orthonormal."""
    # Each row aims at a squared length of 1, unless it is zero or may not be stretched.
    may_stretch = whiteners.diagonal(dim1=-2, dim2=-1) < LONGEST_STRETCH
    aims = (cells.grams.diagonal(dim1=-2, dim2=-1) > 0) & may_stretch.flatten()[cells.places]
    errors = -cells.grams
    errors.diagonal(dim1=-2, dim2=-1).add_(aims)
    changes = cells.inverses @ errors @ _rows(whiteners, cells.places).to(errors.dtype)
    changes = changes.flatten(0, -2).to(whiteners.dtype)
    moved = whiteners.flatten(0, -2).index_add(0, cells.places.flatten(), changes, alpha=CORRECTION)
    return _settled(moved.view_as(whiteners))


def _rows(stack: Tensor, places: Tensor) -> Tensor:
    """The rows at these indices, which number all the rows of the stack consecutively."""
    return stack.flatten(0, -2).index_select(0, places.flatten()).unflatten(0, places.shape)


def _inverses(grams: Tensor) -> Tensor:
    """About (I + Γ)⁻¹, by three of Newton's steps, each scaled as Chebyshev's polynomials ask.

    That takes four products. A solver is several times slower, and no CUDA graph captures it.
    """
    identity = torch.eye(grams.shape[-1], dtype=grams.dtype, device=grams.device)
    systems = (grams + identity).flatten(0, -3)
    norms = torch.linalg.matrix_norm(systems, keepdim=True)
    systems /= norms
    # This bounds the eigenvalues of I − inverse·system. The first inverse is a multiple of I.
    error = (1 - LEAST_EIGENVALUE) / (1 + LEAST_EIGENVALUE)
    start = 1 + error
    factor = 2 / (2 - error**2)
    inverses = torch.add(identity * (2 * factor * start), systems, alpha=-factor * start**2)
    for _ in range(2):
        error = factor - 1
        factor = 2 / (2 - error**2)
        inverses = inverses.baddbmm(inverses @ systems, inverses, beta=2 * factor, alpha=-factor)
    return (inverses / norms).view_as(grams)


def _settled(whiteners: Tensor) -> Tensor:
    """The whiteners, made symmetric, scaled to the norm of I, and moved a little towards I."""
    symmetric = whiteners + transposed(whiteners)
    norms = torch.linalg.matrix_norm(symmetric, keepdim=True)
    symmetric /= norms / ((1 - RELAXATION) * math.sqrt(whiteners.shape[-1]))
    symmetric.diagonal(dim1=-2, dim2=-1).add_(RELAXATION)
    return symmetric

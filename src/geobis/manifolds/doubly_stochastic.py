"""Square matrices with no negative entry, whose rows and columns each sum to 1.

The metric is Fisher's, as in "Manifold Optimization Over the Set of Doubly Stochastic Matrices: A
Second-Order Geometry".
"""

from typing import NamedTuple

import torch
from torch import Tensor

from geobis.kernels.widths import decomposed, widen
from geobis.manifolds.base import FLOAT_TYPES
from geobis.manifolds.dense import DenseManifold
from geobis.numerics.fisher import moved_entries, off_zero
from geobis.numerics.norms import dot
from geobis.updates.scales import positive

# Sinkhorn's sweeps are cheap, but crawl near a permutation. Newton's steps join them after this
# many.
PLAIN_SWEEPS = 8
MOST_SWEEPS = 100
# No column's logarithm changes by more than this in one of Newton's steps.
LONGEST_NEWTON_STEP = 4.0
# No coordinate of a step exceeds this, which would already take an entry from 0 to 1.
LONGEST_STEP = 2.0
# Their product is about the number of levels that are told apart in a gradient.
MIRROR_STEPS = 50
MIRROR_RATE = 10.0


class ScalingFrame(NamedTuple):
    point: Tensor
    #: The same in the widest type, with no zero.
    entries: Tensor
    #: From `_laplacian_factor`.
    factor: Tensor


class DoublyStochastic(DenseManifold):
    """The gradient is X∘(G − a1ᵀ − 1bᵀ), with a and b such that its rows and columns sum to 0."""

    dtypes = FLOAT_TYPES
    geoopt_name = "BirkhoffPolytope"
    square = True
    has_boundary = True

    def project(self, matrices: Tensor) -> Tensor:
        # Scaling finds the nearest point in relative entropy, and keeps positive entries positive.
        entries = matrices.clamp(min=0)
        entries = entries / positive(entries.amax(2, keepdim=True))
        return _balanced(off_zero(entries), matrices.dtype)

    def error(self, matrices: Tensor) -> Tensor:
        wide = widen(matrices)
        sums = torch.cat([wide.sum(1), wide.sum(2)])
        return (sums - 1).abs().max().maximum(-wide.min())

    def advice(self, dtype: torch.dtype) -> str:
        return "Each row and column must sum to 1, with no negative entry. All 1/n is a good start."

    def caution(self, dtype: torch.dtype) -> str:
        return "entries that were not positive land on zero, and hardly move. Start them all at 1/n"

    def dimension(self, rows: int, columns: int) -> int:
        return (rows - 1) * (columns - 1)

    def frame(self, point: Tensor) -> ScalingFrame:
        entries = off_zero(point)
        return ScalingFrame(point, entries, _laplacian_factor(entries))

    def coordinates(self, frame: ScalingFrame, gradient: Tensor) -> Tensor:
        rest = _without_row_means(frame.entries, widen(gradient))
        column_shifts = _solved(frame.factor, (frame.entries * rest).sum(1, keepdim=True))
        rest = _without_row_means(frame.entries, rest - column_shifts)
        return (frame.entries.sqrt() * rest).to(gradient.dtype)

    def tangent(self, frame: ScalingFrame, coordinates: Tensor) -> Tensor:
        return self.coordinates(frame, coordinates / frame.entries.sqrt()).to(coordinates.dtype)

    def descend(self, frame: ScalingFrame, tangent: Tensor, step_sizes: float | Tensor) -> Tensor:
        peaks = widen(tangent).abs().amax((1, 2), keepdim=True)
        step = tangent * -(LONGEST_STEP / positive(peaks)).clamp(max=step_sizes)
        moved = moved_entries(frame.entries, step).to(tangent.dtype)
        arrived = _balanced(off_zero(moved), tangent.dtype)
        # A matrix with nothing to follow keeps its bits.
        return arrived.where(step.any(dim=(1, 2), keepdim=True), frame.point)

    def away_from_boundary(self, point: Tensor, gradient: Tensor) -> Tensor:
        # Mirror descent on the linear loss, from the centre, comes near to its best permutation.
        slopes = widen(gradient)
        slopes = slopes - slopes.mean(1, keepdim=True)
        slopes = slopes - slopes.mean(2, keepdim=True)
        slopes = slopes / positive(slopes.abs().amax((1, 2), keepdim=True))
        entries = torch.ones_like(slopes)
        for _ in range(MIRROR_STEPS):
            entries = self.project(entries * (-MIRROR_RATE * slopes).exp())
        return entries.to(point.dtype)


def _without_row_means(entries: Tensor, values: Tensor) -> Tensor:
    return values - dot(entries, values) / entries.sum(2, keepdim=True)


def _laplacian_factor(entries: Tensor) -> Tensor:
    """The Cholesky factor of the columns' sums' derivative by their log-scales, at fixed row sums.

    That is the Laplacian of a graph on the columns, in which two are joined by the rows they share.
    """
    size = entries.shape[-1]
    links = entries.mT @ (entries / entries.sum(2, keepdim=True))
    links.diagonal(dim1=1, dim2=2).zero_()
    degrees = links.sum(2)
    # It is singular, since one scale for all columns changes nothing. Near a permutation its graph
    # also falls apart. A shift of the diagonal, just above its rounding, mends both.
    shift = 8 * size * torch.finfo(entries.dtype).eps
    laplacian = torch.diag_embed(degrees + shift) - links
    return decomposed(lambda each: torch.linalg.cholesky_ex(each).L, laplacian)


def _solved(factor: Tensor, sums: Tensor) -> Tensor:
    """The Laplacian's inverse, times a row with a number for each column."""
    centred = (sums - sums.mean(2, keepdim=True)).mT
    half = torch.linalg.solve_triangular(factor, centred, upper=False)
    solution = torch.linalg.solve_triangular(factor.mT, half, upper=True).mT
    return solution - solution.mean(2, keepdim=True)


def _balanced(entries: Tensor, dtype: torch.dtype) -> Tensor:
    """Positive matrices with their rows and columns scaled to sums of 1, rounded to this type."""
    tolerance = max(torch.finfo(dtype).eps, 16 * torch.finfo(entries.dtype).eps)
    for sweep in range(MOST_SWEEPS):
        entries = entries / entries.sum(2, keepdim=True)
        sums = entries.sum(1, keepdim=True)
        if not (sums - 1).abs().max() > tolerance:
            break
        entries = entries / sums
        if sweep >= PLAIN_SWEEPS:
            entries = _after_newton_step(entries / entries.sum(2, keepdim=True))
    return _topped_up(entries).to(dtype)


def _after_newton_step(entries: Tensor) -> Tensor:
    logarithms = _solved(_laplacian_factor(entries), 1 - entries.sum(1, keepdim=True))
    longest = logarithms.abs().amax(2, keepdim=True)
    damping = (longest / LONGEST_NEWTON_STEP).clamp(min=1)
    return entries * (logarithms / damping).exp()


def _topped_up(entries: Tensor) -> Tensor:
    """With exact sums, however the scaling ended: no sum exceeds 1, and what they lack is added."""
    entries = entries / entries.sum(2, keepdim=True).clamp(min=1)
    entries = entries / entries.sum(1, keepdim=True).clamp(min=1)
    row_lacks = (1 - entries.sum(2, keepdim=True)).clamp(min=0)
    column_lacks = (1 - entries.sum(1, keepdim=True)).clamp(min=0)
    return entries + row_lacks * (column_lacks / positive(column_lacks.sum(2, keepdim=True)))

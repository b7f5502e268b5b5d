"""Leaving a manifold's boundary, where the Riemannian gradient vanishes at any slope."""

import math
from collections.abc import Callable

from torch import Tensor
from torch.linalg import vector_norm

from geobis.kernels.precision import full_precision
from geobis.solvers.position import Piece, Position

# A way out counts if its slope is this many times the gradient, and this share of the Euclidean
# one.
CLEAR_MARGIN = 100.0
LEAST_SHARE = 1e-6
# The line is searched backwards by this factor, for a point that keeps this share of its promise.
SHRINK = 8.0
KEPT_PROMISE = 0.1
MOST_TRIALS = 16


def _ways_out(
    piece: Piece, gradient: Tensor, coordinates: Tensor, least: float
) -> tuple[Tensor, float]:
    """Where the points that are stuck should go, and what that promises to gain."""
    assert piece.manifold is not None
    axes = 2 if piece.manifold.rowwise else (1, 2)
    targets = piece.manifold.away_from_boundary(piece.point, gradient)
    gains = (gradient.conj() * (piece.point - targets)).real.sum(axes, keepdim=True)
    slopes = vector_norm(coordinates, dim=axes, keepdim=True).clamp(min=least)
    is_stuck = gains > CLEAR_MARGIN * slopes
    is_stuck &= gains > LEAST_SHARE * gradient.abs().amax(axes, keepdim=True)
    return targets.where(is_stuck, piece.point), float((gains * is_stuck).sum())


def off_boundary(
    here: Position,
    evaluate: Callable[[list[Piece]], Position | None],
    least: float,
    rounding: float,
) -> Position | None:
    """A lower point on a straight line inwards, or `here` if there is none.

    Slopes below `least` count as none, and so do gains below `rounding`. If `evaluate` gives None,
    so does this.
    """
    targets = {}
    gain = 0.0
    with full_precision():
        coordinates = here.chart.parts(here.gradient) if here.bounded else []
        for position, gradient in here.bounded.items():
            piece = here.pieces[position]
            targets[position], own_gain = _ways_out(
                piece, gradient, coordinates[position][0], least
            )
            gain += own_gain

    share = 0.5
    for _ in range(MOST_TRIALS):
        if share * gain <= rounding:
            break
        pieces = list(here.pieces)
        with full_precision():
            for position, target in targets.items():
                pieces[position] = pieces[position].towards(target, share)
        if (there := evaluate(pieces)) is None:
            return None
        if there.loss <= here.loss - KEPT_PROMISE * share * gain and math.isfinite(there.peak):
            return there
        share /= SHRINK
    return here

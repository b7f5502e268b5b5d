"""The Fréchet mean, by gradient descent with the steps of Barzilai and Borwein."""

import math

import torch
from torch import Tensor

from geobis.kernels.reference import CHUNK
from geobis.manifolds.base import Manifold
from geobis.numerics.norms import dot
from geobis.numerics.refusals import anywhere
from geobis.numerics.smooth import under_transformed_derivative

MOST_ITERATIONS = 500
LONGEST_STEP = 2.0
LARGEST_RATE = 10.0
# A descent stops at this length of the gradient. Derivatives need a shorter one, and a choice among
# several starts does with a longer one.
TOLERANCES = {torch.float32: 1e-8, torch.float64: 1e-10}
FOR_DERIVATIVES = 1e-13
FOR_CHOOSING = 1e-6
# It also stops if rounding has allowed no shorter gradient for a few iterations, below this length.
STALLED = 1e-5
PATIENCE = 5
# No iteration is expected to shorten the gradient by more than this factor.
BEST_PACE = 1e-3
# A start is moved this far in a direction of no symmetry, which takes it off any saddle.
NUDGE = 0.03
# Where there may be several local means, it also starts from this many of the points.
MOST_STARTS = 12


def frechet_mean(
    manifold: Manifold, points: Tensor, weights: Tensor, axes: int, dtype: torch.dtype
) -> Tensor:
    """The mean along the first axis. The last `axes` hold a point, and the weights sum to 1.

    The weights have as many axes as the points. `dtype` is the type of the user's result.
    """
    start = _best_start(manifold, points.detach(), weights.detach(), axes)
    tolerance = TOLERANCES.get(dtype.to_real(), 1e-6)
    if _is_differentiated(points, weights):
        # Derivatives pass through the iterations, and converge as the start is forgotten.
        start = _nudged(manifold, start, axes)
        tolerance = FOR_DERIVATIVES
    mean, has_converged = _descend(manifold, start, points, weights, axes, tolerance)
    if not has_converged:
        raise ValueError(
            "points are spread too widely for their mean to be found, and may have no one mean. "
            "Average a closer set."
        )
    return manifold.represent(mean, points)


def _is_differentiated(*tensors: Tensor) -> bool:
    if under_transformed_derivative():
        return True
    tensors = tuple(torch.func.debug_unwrap(each) for each in tensors)
    if any(torch.autograd.forward_ad.unpack_dual(each).tangent is not None for each in tensors):
        return True
    return torch.is_grad_enabled() and any(each.requires_grad for each in tensors)


def _best_start(manifold: Manifold, points: Tensor, weights: Tensor, axes: int) -> Tensor:
    """A point from which a descent reaches the least of the local means that can be found."""
    centre = manifold.centre(points, weights)
    if manifold.convex_radius == math.inf:
        return centre
    # Rounding must not decide this at the very edge.
    if not anywhere(manifold.distance(centre, points) > 0.99 * manifold.convex_radius):
        return centre

    chosen = torch.linspace(0, len(points) - 1, min(len(points), MOST_STARTS)).round().long()
    starts = torch.cat([centre[None], points[chosen.to(points.device)]])
    # A padding row of zeros is no start.
    starts = starts.where(starts.flatten(-axes).any(-1)[(..., *[None] * axes)], centre)
    found, costs = [], []
    for some in starts.split(max(CHUNK // points.numel(), 1)):
        nudged = _nudged(manifold, some, axes)
        means, _ = _descend(manifold, nudged, points[:, None], weights[:, None], axes, FOR_CHOOSING)
        squares = manifold.distance(means, points[:, None]).square()
        found.append(means)
        costs.append((squares[(..., *[None] * axes)] * weights[:, None]).sum(0))
    best = torch.cat(costs).nan_to_num(math.inf).argmin(0, keepdim=True)
    return torch.cat(found).gather(0, best.expand_as(centre[None]))[0]


def _nudged(manifold: Manifold, point: Tensor, axes: int) -> Tensor:
    shape = point.shape[-axes:]
    count = torch.arange(1, shape.numel() + 1, dtype=torch.float64, device=point.device)
    noise = count.square().sin().view(shape).to(point.dtype)
    if point.is_complex():
        noise = noise * (1 + 1j)
    lengths = manifold.features(point, noise).norm(dim=-1)
    factors = NUDGE / lengths.masked_fill(lengths == 0, 1)
    return manifold.expmap(point, noise * factors[(..., *[None] * axes)])


def _descend(
    manifold: Manifold, mean: Tensor, points: Tensor, weights: Tensor, axes: int, tolerance: float
) -> tuple[Tensor, bool]:
    """Where a descent from this start ends, and whether it has converged in all the batch."""
    last_slope = None
    rate = torch.tensor(1.0)
    least = torch.tensor(torch.inf)
    idle = torch.tensor(0)
    for _ in range(MOST_ITERATIONS):
        pull, slope = manifold.pull(mean, points, weights)
        length = slope.norm(dim=-1)
        idle = (idle + 1) * ~(length < least)
        least = least.minimum(length)
        is_stalled = (idle >= PATIENCE) & (length <= STALLED + manifold.resolution(mean.detach()))
        going = (length > tolerance) & ~is_stalled
        if not anywhere(going):
            # What is no point pulls by a NaN, and the mean must not look like an answer.
            return mean.masked_fill(length.isnan()[(..., *[None] * axes)], torch.nan), True

        unfinished = going
        if last_slope is not None:
            if tolerance != FOR_DERIVATIVES:
                # If the next gradient will be short enough, at this pace, it need not be computed.
                pace = (length / last_slope.norm(dim=-1)).clamp(min=BEST_PACE)
                unfinished = going & ~(length * pace <= tolerance)
            secant = (dot(last_slope, last_slope) / dot(last_slope, last_slope - slope))[
                ..., 0
            ] * rate
            rate = secant.where(secant > 0, 1.0).clamp(max=LARGEST_RATE)
        last_slope = slope
        rate = rate.minimum(LONGEST_STEP / length) * going
        mean = manifold.expmap(mean, pull * rate[(..., *[None] * axes)])
        if not anywhere(unfinished):
            return mean, True
    return mean, False

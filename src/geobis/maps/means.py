"""The Fréchet mean, by gradient descent with the steps of Barzilai and Borwein."""

import torch
from torch import Tensor

from geobis.manifolds.base import Manifold
from geobis.numerics.norms import dot
from geobis.numerics.refusals import anywhere
from geobis.numerics.smooth import under_transformed_derivative

MOST_ITERATIONS = 500
LONGEST_STEP = 2.0
LARGEST_RATE = 10.0
# It stops at this length of the gradient, or at the larger one if rounding allows no less.
TOLERANCES = {torch.float32: 1e-8, torch.float64: 1e-10}
FOR_DERIVATIVES = 1e-13
STALLED = 1e-5
NUDGE = 0.03
PATIENCE = 5
BEST_PACE = 1e-3


def _nudged(space: Manifold, point: Tensor, axes: tuple[None, ...]) -> Tensor:
    count = torch.arange(
        point.shape[-len(axes) :].numel(), dtype=torch.float64, device=point.device
    )
    noise = (count + 1).square().sin().view(point.shape[-len(axes) :]).to(point.dtype)
    noise = noise * (1 + 1j) if point.is_complex() else noise
    lengths = space.features(point, noise).norm(dim=-1)
    return space.expmap(point, noise * (NUDGE / lengths.masked_fill(lengths == 0, 1))[(..., *axes)])


def frechet_mean(
    space: Manifold, points: Tensor, weights: Tensor, count: int, dtype: torch.dtype
) -> Tensor:
    """Along the first axis, of points of `count` axes. The weights have as many, and sum to 1.

    Derivatives pass through the iterations. They converge as the start is forgotten, so for them
    the start is first moved in every direction.
    """
    mean = space.centre(points.detach(), weights.detach())
    axes = (None,) * count
    tolerance = TOLERANCES.get(dtype.to_real(), 1e-6)
    wanted = torch.is_grad_enabled() and any(
        torch.func.debug_unwrap(each).requires_grad for each in (points, weights)
    )
    differentiated = (
        wanted or under_transformed_derivative() or torch.autograd.forward_ad._current_level >= 0
    )
    if differentiated:
        mean = _nudged(space, mean, axes)
        tolerance = FOR_DERIVATIVES
    last = None
    rate = torch.tensor(1.0)
    least = torch.tensor(torch.inf)
    idle = torch.tensor(0)
    for _ in range(MOST_ITERATIONS):
        pull, slope = space.pull(mean, points, weights)
        length = slope.norm(dim=-1)
        idle = (idle + 1) * ~(length < least)
        least = least.minimum(length)
        going = unfinished = (length > tolerance) & ((idle < PATIENCE) | (length > STALLED))
        if not anywhere(going):
            return space.represent(mean, points)
        if last is not None and not differentiated:
            # If the next gradient will be short enough, at this pace, it need not be computed.
            forecast = length * (length / last.norm(dim=-1)).clamp(min=BEST_PACE)
            unfinished = going & ~(forecast <= tolerance)
        if last is not None:
            secant = (dot(last, last) / dot(last, last - slope))[..., 0] * rate
            rate = secant.where(secant > 0, 1.0).clamp(max=LARGEST_RATE)
        last = slope
        rate = rate.minimum(LONGEST_STEP / length) * going
        mean = space.expmap(mean, pull * rate[(..., *axes)])
        if not anywhere(unfinished):
            return space.represent(mean, points)
    raise ValueError(
        "points are spread too widely for their mean to be found, and may have no one mean. "
        "Average a closer set."
    )

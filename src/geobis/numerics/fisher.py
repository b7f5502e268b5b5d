"""Moving probabilities under Fisher's metric Σ uᵢvᵢ / xᵢ. A tangent u has the coordinates u/√x."""

import torch
from torch import Tensor

from geobis.kernels.widths import widen

# This is far past any useful step, and its square cannot overflow.
LARGEST_RATE = 1e15


def off_zero(points: Tensor) -> Tensor:
    """The points in the widest type. A zero could never grow, so it becomes a tiny number."""
    return widen(points).clamp(min=torch.finfo(points.dtype).eps ** 2)


def moved_entries(points: Tensor, coordinates: Tensor) -> Tensor:
    """Positive entries after a step with these coordinates. Their sums are not yet restored.

    An entry shrinks by an exponential, and so stays positive. It grows as on a geodesic: the
    exponential of an old momentum over a tiny root would take all the probability.
    """
    rates = (coordinates / points.sqrt()).clamp(max=LARGEST_RATE)
    return points * torch.where(rates < 0, rates.exp(), (1 + rates / 2).square())

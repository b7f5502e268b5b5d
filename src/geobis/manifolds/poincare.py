"""Hyperbolic space as the open unit ball, with the metric λ² = (2 / (1 − ‖x‖²))²."""

from typing import ClassVar

import torch
from torch import Tensor

from geobis.kernels.widths import widen
from geobis.manifolds.hyperbolic import Hyperbolic, distance_from, over_sinh
from geobis.numerics.norms import dot, row_norms
from geobis.numerics.smooth import ratio
from geobis.updates.scales import positive

# A point that rounding has carried this far past the rim counts as on it.
RIM = 1e-5


def _room(x: Tensor) -> Tensor:
    """1 − ‖x‖². Outside the ball it is NaN."""
    room = 1 - dot(x, x)
    return room.clamp(min=torch.finfo(x.dtype).eps).masked_fill(room < -RIM, torch.nan)


def _squared_sinh(x: Tensor, y: Tensor) -> Tensor:
    """sinh²(d/2), for the distance d."""
    apart = y - x
    return dot(apart, apart) / (_room(x) * _room(y))


class Poincare(Hyperbolic):
    """The frame at x is the axes, divided by λ."""

    geoopt_name = "PoincareBall"
    has_boundary = True
    largest_norms: ClassVar = {torch.float32: 1 - 1e-6, torch.float64: 1 - 1e-12}

    def project(self, matrices: Tensor) -> Tensor:
        return self.bounded(widen(matrices), matrices.dtype).to(matrices.dtype)

    def error(self, matrices: Tensor) -> Tensor:
        # The rim itself is infinitely far away, so the error jumps there.
        squares = dot(widen(matrices), widen(matrices))
        return (squares * ~(squares < 1)).max()

    def caution(self, dtype: torch.dtype) -> str:
        return "rows outside the ball land on its rim, and hardly move. Start them near the origin"

    def coordinates(self, frame: Tensor, gradient: Tensor) -> Tensor:
        point = widen(frame)
        return gradient * ((1 - dot(point, point)) / 2).to(frame.dtype)

    def travel(self, point: Tensor, heading: Tensor, distance: Tensor, retraction: str) -> Tensor:
        # This is Möbius addition of the point and the shift.
        shift = heading * (distance / 2).tanh()
        cross = 1 + 2 * dot(point, shift)
        point_squares, shift_squares = dot(point, point), dot(shift, shift)
        total = (cross + shift_squares) * point + (1 - point_squares) * shift
        return total / (cross + point_squares * shift_squares)

    def away_from_boundary(self, point: Tensor, gradient: Tensor) -> Tensor:
        lengths = row_norms(gradient)
        return torch.where(lengths > 0, self.project(-gradient / positive(lengths)), point)

    def distance(self, x: Tensor, y: Tensor) -> Tensor:
        return distance_from(_squared_sinh(x, y))

    def expmap(self, x: Tensor, u: Tensor) -> Tensor:
        room = _room(x)
        half = u / room
        shift = half * ratio(torch.tanh, dot(half, half))
        # Möbius addition is written as a change of x, which keeps its digits near the rim.
        total = x + shift
        divisor = dot(total, total) + room * _room(shift)
        return x + room * (shift + dot(shift, shift) * x) / divisor

    def logmap(self, x: Tensor, y: Tensor) -> Tensor:
        squares = _squared_sinh(x, y)
        return _room(x) * over_sinh(squares) * ((y - x) / _room(y) - squares * x)

    def features(self, x: Tensor, u: Tensor) -> Tensor:
        return 2 * u / _room(x)

    def resolution(self, x: Tensor) -> Tensor:
        return 8 * torch.finfo(x.dtype).eps / _room(x)[..., 0]

    def before_rounding(self, points: Tensor, dtype: torch.dtype) -> Tensor:
        squares = dot(points, points) / self.largest_norms[dtype] ** 2
        return points * squares.clamp(min=1).rsqrt()

"""Rows in hyperbolic space of curvature −1, in two models. Both move along geodesics.

A space of curvature −c is one of these, at the radius 1/√c.
"""

from typing import ClassVar

import torch
from torch import Tensor

from geobis.geometry.factors import Product, dot, row_norms
from geobis.kernels.operands import widen

# No row travels further than this in one step, where cosh is already 11,000.
LONGEST_STEP = 10.0
# Further out than these bounds, a type can no longer tell a point from infinity.
LARGEST_COORDINATE = {torch.float32: 1e7, torch.float64: 1e15}
LARGEST_RADIUS = {torch.float32: 1 - 1e-6, torch.float64: 1 - 1e-12}


def _within(rows: Tensor, radius: float) -> Tensor:
    return rows * (radius / row_norms(rows)).clamp(max=1)


class _Hyperbolic(Product):
    retractions = ("exp",)
    dtypes = (torch.float32, torch.float64)
    scale_options = ("curvature",)
    bounds: ClassVar[dict[torch.dtype, float]]

    def limits(self, dtype: torch.dtype) -> tuple[float, float]:
        return LONGEST_STEP, self.bounds[dtype]


class Lorentz(_Hyperbolic):
    """The hyperboloid −x₀² + ‖x₁…‖² = −1 with x₀ > 0.

    The frame at x is the origin's, carried along the geodesic. Coordinate 0 is always zero.
    """

    bounds = LARGEST_COORDINATE

    def project(self, matrices: Tensor) -> Tensor:
        # The customary projection: keep the space coordinates, and solve for time.
        space = matrices.clone()
        space[..., 0] = 0
        space = _within(space, self.bounds[space.dtype])
        space[..., :1] = (1 + dot(space, space)).sqrt()
        return space

    def error(self, matrices: Tensor) -> Tensor:
        # Relative to x₀², as rounding is. A point on the lower sheet has an error of at least 1.
        time, space = widen(matrices[..., :1]), widen(matrices[..., 1:])
        return (
            ((1 + dot(space, space) - time * time.abs()) / time.square().clamp(min=1)).abs().max()
        )

    def in_frame(self, point: Tensor, gradient: Tensor) -> Tensor:
        # The two terms of `along` nearly cancel far from the origin.
        wide, slope = widen(point), widen(gradient)
        along = slope[..., :1] + dot(wide[..., 1:], slope[..., 1:]) / (1 + wide[..., :1])
        result = torch.addcmul(slope, wide, along)
        result[..., 0] = 0
        return result.to(point.dtype)

    def travel(self, point: Tensor, heading: Tensor, distance: Tensor, retraction: str) -> Tensor:
        velocity = heading + point * dot(point, heading) / (1 + point[..., :1])
        return point * distance.cosh() + velocity * distance.sinh()


class Poincare(_Hyperbolic):
    """The open unit ball with metric λ² = (2 / (1 − ‖x‖²))². Its frame is the axes over λ."""

    bounds = LARGEST_RADIUS

    def project(self, matrices: Tensor) -> Tensor:
        return _within(widen(matrices), self.bounds[matrices.dtype]).to(matrices.dtype)

    def error(self, matrices: Tensor) -> Tensor:
        # The rim itself is infinitely far away, so the error jumps there.
        squares = dot(widen(matrices), widen(matrices))
        return (squares * ~(squares < 1)).max()

    def in_frame(self, point: Tensor, gradient: Tensor) -> Tensor:
        return gradient * ((1 - dot(widen(point), widen(point))) / 2).to(point.dtype)

    def travel(self, point: Tensor, heading: Tensor, distance: Tensor, retraction: str) -> Tensor:
        shift = heading * (distance / 2).tanh()
        # Möbius addition.
        cross, own, other = 1 + 2 * dot(point, shift), dot(point, point), dot(shift, shift)
        return ((cross + other) * point + (1 - own) * shift) / (cross + own * other)

"""Hyperbolic space as the hyperboloid −x₀² + ‖x₁…‖² = −1, with x₀ > 0."""

from typing import ClassVar

import torch
from torch import Tensor

from geobis.kernels.widths import widen
from geobis.manifolds.base import tolerance_of
from geobis.manifolds.hyperbolic import Hyperbolic, distance_from, over_sinh
from geobis.numerics.norms import dot
from geobis.numerics.refusals import refuse
from geobis.numerics.smooth import cosine, ratio


def _time(space: Tensor) -> Tensor:
    return (1 + dot(space, space)).sqrt()


def _with_time(space: Tensor) -> Tensor:
    return torch.cat([_time(space), space], -1)


def _squared_area(space: Tensor, other: Tensor) -> Tensor:
    """‖a‖²‖b‖² − (a·b)², over 1 + ‖a‖². Far from the origin, the two terms would cancel."""
    squares = dot(space, space)
    near = squares < 1
    unit = space / squares.masked_fill(near, 1).sqrt()
    along = dot(unit, other)
    across = other - along * unit
    plain = squares.clamp(max=1) * dot(other, other) - along**2
    return torch.where(near, plain / (1 + squares), dot(across, across) * (squares / (1 + squares)))


def _squared_sinh(here: Tensor, there: Tensor) -> Tensor:
    """sinh²(d/2), which is (x₀y₀ − a·b − 1) / 2 for two points with the spaces a and b."""
    apart = there - here
    product = dot(here, there)
    now, then = _time(here), _time(there)
    # Both span the same area with a, and the shorter has the smaller rounding.
    shorter = torch.where(dot(apart, apart) < dot(there, there), apart, there)
    excess = dot(apart, apart) / (now * then) + _squared_area(here, shorter) * (now / then)
    alike = excess / (1 + (1 + product.clamp(min=-2)) / (now * then))
    return torch.where(product > -1, alike, now * then - product - 1) / 2


def _errors(points: Tensor) -> Tensor:
    """They are relative to x₀², as rounding is. On the lower sheet they are at least 1."""
    scales = points[..., :1].abs().clamp(min=1)
    time, space = points[..., :1] / scales, points[..., 1:] / scales
    return (scales**-2 + dot(space, space) - time * time.abs()).abs()


class Lorentz(Hyperbolic):
    """A point's first entry is its *time*, and the others are its *space*.

    The frame at x is the origin's, carried along the geodesic, so coordinate 0 is always zero. The
    maps work out the time from the space, whose rounding is harmless.
    """

    geoopt_name = "Lorentz"
    largest_norms: ClassVar = {torch.float32: 1e7, torch.float64: 1e15}

    def project(self, matrices: Tensor) -> Tensor:
        # The customary projection keeps the space, and solves for the time.
        points = matrices.clone()
        points[..., 0] = 0
        points = self.bounded(points, points.dtype)
        points[..., :1] = _time(points)
        return points

    def error(self, matrices: Tensor) -> Tensor:
        return _errors(widen(matrices)).max()

    def coordinates(self, frame: Tensor, gradient: Tensor) -> Tensor:
        # The two terms of `along` nearly cancel far from the origin.
        point, gradient = widen(frame), widen(gradient)
        along = gradient[..., :1] + dot(point[..., 1:], gradient[..., 1:]) / (1 + point[..., :1])
        coordinates = torch.addcmul(gradient, point, along)
        coordinates[..., 0] = 0
        return coordinates.to(frame.dtype)

    def travel(self, point: Tensor, heading: Tensor, distance: Tensor, retraction: str) -> Tensor:
        velocity = heading + point * dot(point, heading) / (1 + point[..., :1])
        return point * distance.cosh() + velocity * distance.sinh()

    def check_points(self, name: str, points: Tensor, dtype: torch.dtype) -> None:
        refuse(
            points[..., 0] < 0,
            f"{name} has a negative time, so it is not on the hyperboloid's upper sheet. The time "
            f"comes first. Negate the point, or call geobis.project_({name}, 'lorentz').",
        )
        refuse(
            _errors(points.detach()) > tolerance_of(dtype),
            f"{name} is not on the hyperboloid. Its time must come first, and fit its curvature. "
            f"To solve for the time, call geobis.project_({name}, 'lorentz').",
        )

    def distance(self, x: Tensor, y: Tensor) -> Tensor:
        return distance_from(_squared_sinh(x[..., 1:], y[..., 1:]))

    def expmap(self, x: Tensor, u: Tensor) -> Tensor:
        here, velocity = x[..., 1:], u[..., 1:]
        squares = dot(velocity, velocity) / (1 + dot(here, here)) + _squared_area(here, velocity)
        space = cosine(torch.sinh, squares) * here + ratio(torch.sinh, squares) * velocity
        return _with_time(space)

    def logmap(self, x: Tensor, y: Tensor) -> Tensor:
        here, there = x[..., 1:], y[..., 1:]
        squares = _squared_sinh(here, there)
        stretch = over_sinh(squares)
        space = stretch * (there - here) - 2 * squares * stretch * here
        return torch.cat([dot(here / _time(here), space), space], -1)

    def features(self, x: Tensor, u: Tensor) -> Tensor:
        here, velocity = x[..., 1:], u[..., 1:]
        time = _time(here)
        near = velocity - here * dot(here / time, velocity) / (1 + time)
        # Far out those two terms cancel. The part along the radius is just divided by the time.
        is_near = time < 2
        outwards = here / dot(here, here).masked_fill(is_near, 1).sqrt()
        along = outwards * dot(outwards, velocity)
        return torch.where(is_near, near, (velocity - along) + along / time)

    def resolution(self, x: Tensor) -> Tensor:
        return 4 * torch.finfo(x.dtype).eps * x[..., 0]

    def centre(self, points: Tensor, weights: Tensor) -> Tensor:
        # Klein's model is convex, and averages far points without being drawn to them.
        space = points[..., 1:]
        inside = super().centre(space / _time(space), weights)
        return _with_time(inside * (1 - dot(inside, inside)).clamp(min=1e-14).rsqrt())

"""Geodesics of vectors: at curvature ±1, and on the simplex. No formula cancels."""

import torch
from torch import Tensor
from torch.linalg import vector_norm

from geobis.geometry.constraints import tolerance_of
from geobis.geometry.factors import dot
from geobis.geometry.refusals import refuse
from geobis.geometry.simplex import Simplex, row_errors
from geobis.maps.base import Geodesics
from geobis.maps.smooth import cosine, ratio, root

# A point that rounding has carried this far past the rim counts as on it.
RIM = 1e-5


def _unit(vectors: Tensor) -> Tensor:
    # No square of what is left can overflow or vanish.
    largest = vectors.detach().abs().amax(-1, keepdim=True)
    vectors = vectors / largest.masked_fill(largest == 0, 1)
    return vectors / dot(vectors, vectors).masked_fill(largest == 0, 1).sqrt()


class OnSphere(Geodesics):
    def check(self, name: str, points: Tensor, dtype: torch.dtype) -> None:
        # Among other rows, zeros may be a table's padding.
        if points.numel():
            refuse(~points.any(), f"{name} is zero, and has no direction. Give a point.")

    def check_path(self, x: Tensor, y: Tensor, dtype: torch.dtype) -> None:
        x, y = _unit(x), _unit(y)
        opposite = vector_norm(x + y, dim=-1, keepdim=True) < 2 * torch.finfo(dtype).eps
        refuse(
            opposite & (dot(x, y) < 0),
            "x and y are antipodes, so no one path between them is shortest. Move one of them.",
        )

    def _angles(self, x: Tensor, y: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Which are obtuse; the angle of those, and the squared tangent of half the others."""
        apart, together = dot(x - y, x - y), dot(x + y, x + y)
        obtuse = apart > together
        sides = (vector_norm(each.masked_fill(~obtuse, 1), dim=-1) for each in (x - y, x + y))
        tangents = apart / together.masked_fill(obtuse | (together == 0), 1)
        return obtuse, 2 * torch.atan2(*sides)[..., None], tangents

    def distance(self, x: Tensor, y: Tensor) -> Tensor:
        obtuse, angles, tangents = self._angles(_unit(x), _unit(y))
        return torch.where(obtuse, angles, 2 * root(tangents).atan())[..., 0]

    def expmap(self, x: Tensor, u: Tensor) -> Tensor:
        x = _unit(x)
        u = u - dot(x, u) * x
        return cosine(torch.sin, dot(u, u)) * x + ratio(torch.sin, dot(u, u)) * u

    def logmap(self, x: Tensor, y: Tensor) -> Tensor:
        x, y = _unit(x), _unit(y)
        obtuse, angles, tangents = self._angles(x, y)
        # Both have the tangent part of y, and the shorter loses fewer digits on the way.
        near = torch.where(obtuse, y + x, y - x)
        across = near - dot(x, near) * x
        far = angles * _unit(across.masked_fill(~obtuse, 1))
        return torch.where(obtuse, far, across * (1 + tangents) * ratio(torch.atan, tangents))

    def coordinates(self, x: Tensor, u: Tensor) -> Tensor:
        # Those of the reflection that takes x to the further end of the first axis.
        x = _unit(x)
        pole = torch.where(x[..., :1] < 0, -1, 1)
        return u[..., 1:] - x[..., 1:] * u[..., :1] / (x[..., :1] + pole)

    def centre(self, points: Tensor, weights: Tensor) -> Tensor:
        total = super().centre(_unit(points), weights)
        refuse(
            vector_norm(total, dim=-1) < 1e-7, "points balance each other, and have no one mean."
        )
        return _unit(total)


def _distance(squares: Tensor) -> Tensor:
    """In hyperbolic space, from sinh²(d/2)."""
    return 2 * root(squares[..., 0]).asinh()


def _over_sinh(squares: Tensor) -> Tensor:
    """d / sinh d, from the same."""
    return ratio(torch.asinh, squares) * (1 + squares).rsqrt()


class InBall(Geodesics):
    def _room(self, x: Tensor) -> Tensor:
        """1 − ‖x‖². Outside the ball that is NaN."""
        room = 1 - dot(x, x)
        return room.clamp(min=torch.finfo(x.dtype).eps).masked_fill(room < -RIM, torch.nan)

    def _squares(self, x: Tensor, y: Tensor) -> Tensor:
        return dot(apart := y - x, apart) / (self._room(x) * self._room(y))

    def distance(self, x: Tensor, y: Tensor) -> Tensor:
        return _distance(self._squares(x, y))

    def logmap(self, x: Tensor, y: Tensor) -> Tensor:
        squares = self._squares(x, y)
        return self._room(x) * _over_sinh(squares) * ((y - x) / self._room(y) - squares * x)

    def expmap(self, x: Tensor, u: Tensor) -> Tensor:
        half = u / (room := self._room(x))
        shift = half * ratio(torch.tanh, dot(half, half))
        # Möbius addition, as a change of x.
        total, rest = x + shift, self._room(shift)
        return x + room * (shift + dot(shift, shift) * x) / (dot(total, total) + room * rest)

    def coordinates(self, x: Tensor, u: Tensor) -> Tensor:
        return 2 * u / self._room(x)


def _time(space: Tensor) -> Tensor:
    return (1 + dot(space, space)).sqrt()


def _squared_area(space: Tensor, other: Tensor) -> Tensor:
    """‖a‖²‖b‖² − (a·b)², over 1 + ‖a‖². Far out the two terms would cancel."""
    squares = dot(space, space)
    near = squares < 1
    unit = space / squares.masked_fill(near, 1).sqrt()
    along = dot(unit, other)
    across = other - along * unit
    plain = squares.clamp(max=1) * dot(other, other) - along**2
    return torch.where(near, plain / (1 + squares), dot(across, across) * (squares / (1 + squares)))


class OnHyperboloid(Geodesics):
    """The time of a point or a tangent is worked out from its space, whose rounding is harmless."""

    def check(self, name: str, points: Tensor, dtype: torch.dtype) -> None:
        refuse(
            points[..., 0] < 0,
            f"{name} has a negative time, so it is not on the hyperboloid's upper sheet. The time "
            f"comes first. Negate the point, or call geobis.project_({name}, 'lorentz').",
        )

    def _squares(self, here: Tensor, there: Tensor) -> Tensor:
        """sinh²(d/2), which is (x₀y₀ − a·b − 1) / 2 for the spaces a and b."""
        apart, product, now, then = there - here, dot(here, there), _time(here), _time(there)
        # Both span the same area with a, and the shorter has the smaller rounding.
        shorter = torch.where(dot(apart, apart) < dot(there, there), apart, there)
        excess = dot(apart, apart) / (now * then) + _squared_area(here, shorter) * (now / then)
        alike = excess / (1 + (1 + product.clamp(min=-2)) / (now * then))
        return torch.where(product > -1, alike, now * then - product - 1) / 2

    def distance(self, x: Tensor, y: Tensor) -> Tensor:
        return _distance(self._squares(x[..., 1:], y[..., 1:]))

    def logmap(self, x: Tensor, y: Tensor) -> Tensor:
        here, there = x[..., 1:], y[..., 1:]
        stretch = _over_sinh(squares := self._squares(here, there))
        space = stretch * (there - here) - 2 * squares * stretch * here
        return torch.cat([dot(here / _time(here), space), space], -1)

    def expmap(self, x: Tensor, u: Tensor) -> Tensor:
        here, velocity = x[..., 1:], u[..., 1:]
        squares = dot(velocity, velocity) / (1 + dot(here, here)) + _squared_area(here, velocity)
        space = cosine(torch.sinh, squares) * here + ratio(torch.sinh, squares) * velocity
        return torch.cat([_time(space), space], -1)

    def coordinates(self, x: Tensor, u: Tensor) -> Tensor:
        # The origin's frame, carried along the geodesic.
        here, velocity = x[..., 1:], u[..., 1:]
        return velocity - here * dot(here / _time(here), velocity) / (1 + _time(here))

    def centre(self, points: Tensor, weights: Tensor) -> Tensor:
        # Klein's model is convex, and averages far points without being drawn to them.
        space = points[..., 1:]
        inside = super().centre(space / _time(space), weights)
        space = inside * (1 - dot(inside, inside)).clamp(min=1e-14).rsqrt()
        return torch.cat([_time(space), space], -1)


class OnSimplex(Geodesics):
    """Twice the roots of its entries lie on a sphere, whose metric is Fisher's."""

    _sphere = OnSphere()

    def check(self, name: str, points: Tensor, dtype: torch.dtype) -> None:
        off = ~(row_errors(points) <= tolerance_of(dtype))
        refuse(off, f"{name} is no probability vector. {Simplex().advice(dtype)}")

    def _roots(self, x: Tensor) -> Tensor:
        return _unit(root(x.clamp(min=0)))

    def _on_sphere(self, x: Tensor, u: Tensor) -> tuple[Tensor, Tensor]:
        roots = self._roots(x)
        return roots, u / (2 * roots.masked_fill(roots == 0, 1))

    def distance(self, x: Tensor, y: Tensor) -> Tensor:
        return 2 * self._sphere.distance(self._roots(x), self._roots(y))

    def expmap(self, x: Tensor, u: Tensor) -> Tensor:
        return self._sphere.expmap(*self._on_sphere(x, u)).square()

    def logmap(self, x: Tensor, y: Tensor) -> Tensor:
        roots, others = self._roots(x), self._roots(y)
        return 2 * roots * self._sphere.logmap(roots, others)

    def check_path(self, x: Tensor, y: Tensor, dtype: torch.dtype) -> None:
        refuse(
            (x <= 0) & (y > 0),
            "x has an entry of zero where y has not, and no tangent leaves the simplex's boundary. "
            "Mix x with a little of the uniform vector.",
        )

    def coordinates(self, x: Tensor, u: Tensor) -> Tensor:
        return 2 * self._sphere.coordinates(*self._on_sphere(x, u))

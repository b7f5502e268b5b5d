"""Distances and maps at curvature ±1 and of positive-definite matrices, free of cancellation.

Each is a smooth function of squared lengths, so that its derivatives are right where points meet.
"""

from typing import Protocol

import torch
from torch import Tensor
from torch.linalg import vector_norm

from geobis.geometry.factors import dot
from geobis.geometry.refusals import refuse
from geobis.geometry.smooth import cosine, log_of_square, ratio
from geobis.geometry.spd import SPD, is_unsound, symmetric

# A point that rounding has carried this far past the rim counts as on it.
RIM = 1e-5


class Geodesics(Protocol):
    """Points and tangents lie along the last axis, or for matrices the last two."""

    def check(self, name: str, points: Tensor, dtype: torch.dtype) -> None:
        """Refuse what stands for no point. It was rounded to this type."""

    def check_path(self, x: Tensor, y: Tensor, dtype: torch.dtype) -> None:
        """Refuse points that have no one shortest path."""

    def squared_distance(self, x: Tensor, y: Tensor) -> Tensor: ...

    def expmap(self, x: Tensor, u: Tensor) -> Tensor: ...

    def logmap(self, x: Tensor, y: Tensor) -> Tensor: ...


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

    def squared_distance(self, x: Tensor, y: Tensor) -> Tensor:
        obtuse, angles, tangents = self._angles(_unit(x), _unit(y))
        return torch.where(obtuse, angles**2, 4 * tangents * ratio(torch.atan, tangents) ** 2)[
            ..., 0
        ]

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


def _squared_distance(squares: Tensor) -> Tensor:
    """In hyperbolic space, from sinh²(d/2)."""
    return (4 * squares * ratio(torch.asinh, squares) ** 2)[..., 0]


def _over_sinh(squares: Tensor) -> Tensor:
    """d / sinh d, from the same."""
    return ratio(torch.asinh, squares) * (1 + squares).rsqrt()


class InBall(Geodesics):
    def _room(self, x: Tensor) -> Tensor:
        """1 − ‖x‖². Outside the ball that is NaN."""
        room = 1 - dot(x, x)
        return room.clamp(min=torch.finfo(x.dtype).eps).masked_fill(room < -RIM, torch.nan)

    def _squares(self, x: Tensor, y: Tensor) -> Tensor:
        return dot(y - x, y - x) / (self._room(x) * self._room(y))

    def squared_distance(self, x: Tensor, y: Tensor) -> Tensor:
        return _squared_distance(self._squares(x, y))

    def logmap(self, x: Tensor, y: Tensor) -> Tensor:
        squares = self._squares(x, y)
        return self._room(x) * _over_sinh(squares) * ((y - x) / self._room(y) - squares * x)

    def expmap(self, x: Tensor, u: Tensor) -> Tensor:
        half = u / (room := self._room(x))
        shift = half * ratio(torch.tanh, dot(half, half))
        # Möbius addition, as a change of x.
        total, rest = x + shift, self._room(shift)
        return x + room * (shift + dot(shift, shift) * x) / (dot(total, total) + room * rest)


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

    def squared_distance(self, x: Tensor, y: Tensor) -> Tensor:
        return _squared_distance(self._squares(x[..., 1:], y[..., 1:]))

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


def _factor(matrices: Tensor) -> Tensor:
    return torch.linalg.cholesky_ex(symmetric(matrices)).L


def _under(factor: Tensor, matrices: Tensor) -> Tensor:
    return torch.linalg.solve_triangular(factor, matrices, upper=False)


class OnCone(Geodesics):
    def check(self, name: str, points: Tensor, dtype: torch.dtype) -> None:
        message = f"{name} is not positive definite. {SPD().advice(dtype)}"
        refuse(is_unsound(points.detach(), dtype), message)

    def _logarithm(self, x: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
        """X's factor L, and log(L⁻¹YL⁻ᵀ), from a root that is exactly I where Y is X."""
        factor, other = _factor(x), _factor(y)
        identity = torch.eye(x.shape[-1], dtype=x.dtype, device=x.device)
        near = identity + _under(factor, other - factor)
        # Adding I would round a far smaller Y away.
        shrunk = near.diagonal(0, -2, -1).amin(-1)[..., None, None] < 0.5
        return factor, log_of_square(torch.where(shrunk, _under(factor, other), near))

    def squared_distance(self, x: Tensor, y: Tensor) -> Tensor:
        return self._logarithm(x, y)[1].square().sum((-2, -1))

    def expmap(self, x: Tensor, u: Tensor) -> Tensor:
        factor = _factor(x)
        coordinates = symmetric(_under(factor, _under(factor, u).mT))
        root = factor @ torch.linalg.matrix_exp(coordinates.contiguous() / 2)
        return symmetric(root @ root.mT)

    def logmap(self, x: Tensor, y: Tensor) -> Tensor:
        factor, logarithm = self._logarithm(x, y)
        return symmetric(factor @ logarithm @ factor.mT)


GEODESICS: dict[str, Geodesics] = {
    "sphere": OnSphere(),
    "lorentz": OnHyperboloid(),
    "poincare": InBall(),
    "spd": OnCone(),
}

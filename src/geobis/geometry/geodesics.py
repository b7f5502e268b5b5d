"""Distances and maps at curvature ±1 and of positive-definite matrices, free of cancellation.

A ratio such as sinh(t)/t is taken as a function of t², so that its derivative is right at zero.
"""

from collections.abc import Callable
from typing import Any, Protocol

import torch
from torch import Tensor
from torch.linalg import vector_norm

from geobis.geometry.factors import dot
from geobis.geometry.spd import symmetric

# Below this square, two terms of a series are exact in float64.
SMALL = 1e-8
# A point that rounding has carried this far past the rim counts as on it.
RIM = 1e-5


class Geodesics(Protocol):
    """Points and tangents lie along the last axis, or for matrices the last two."""

    def distance(self, x: Tensor, y: Tensor) -> Tensor: ...

    def expmap(self, x: Tensor, u: Tensor) -> Tensor: ...

    def logmap(self, x: Tensor, y: Tensor) -> Tensor: ...


def _ratio(function: Callable[[Tensor], Tensor], squares: Tensor, cubic: float) -> Tensor:
    """f(t)/t, for an odd f(t) = t + cubic·t³ + …"""
    small = squares < SMALL
    roots = squares.masked_fill(small, 0.25).sqrt()
    return torch.where(small, 1 + cubic * squares, function(roots) / roots)


def _length(vectors: Tensor) -> Tensor:
    # Unlike the root of a sum, this has a gradient of zero at zero.
    return vector_norm(vectors, dim=-1, keepdim=True)


def _unit(vectors: Tensor) -> Tensor:
    return vectors / (lengths := _length(vectors)).masked_fill(lengths == 0, 1)


class OnSphere:
    def distance(self, x: Tensor, y: Tensor) -> Tensor:
        x, y = _unit(x), _unit(y)
        return 2 * torch.atan2(_length(x - y), _length(x + y))[..., 0]

    def expmap(self, x: Tensor, u: Tensor) -> Tensor:
        x = _unit(x)
        u = u - dot(x, u) * x
        return _length(u).cos() * x + _ratio(torch.sin, dot(u, u), -1 / 6) * u

    def logmap(self, x: Tensor, y: Tensor) -> Tensor:
        x, y = _unit(x), _unit(y)
        half = (y - x) / 2
        cosine = (_length(x + y) / 2).clamp(min=torch.finfo(x.dtype).eps)
        stretch = _ratio(lambda sine: torch.atan2(sine, cosine), dot(half, half), 1 / 6)
        return (half - dot(x, half) * x) * (2 * stretch / cosine)


class InBall:
    def _placed(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """The point in the unit ball, and its room 1 − ‖x‖². Outside the ball that is NaN."""
        room = 1 - dot(x, x)
        return x, room.clamp(min=torch.finfo(x.dtype).eps).masked_fill(room < -RIM, torch.nan)

    def _from_frame(self, x: Tensor, coordinates: Tensor) -> Tensor:
        return coordinates * self._placed(x)[1] / 2

    def distance(self, x: Tensor, y: Tensor) -> Tensor:
        (here, room), (there, other_room) = self._placed(x), self._placed(y)
        return 2 * (_length(there - here) * (room * other_room).rsqrt()).asinh()[..., 0]

    def logmap(self, x: Tensor, y: Tensor) -> Tensor:
        (here, room), (there, other_room) = self._placed(x), self._placed(y)
        apart, rooms = there - here, room * other_room
        squares = dot(apart, apart) / rooms
        stretch = 2 * _ratio(torch.asinh, squares, -1 / 6) * (1 + squares).rsqrt()
        return self._from_frame(x, stretch * (apart / other_room - squares * here))

    def expmap(self, x: Tensor, u: Tensor) -> Tensor:
        half = u / (room := self._placed(x)[1])
        shift, rest = self._placed(half * _ratio(torch.tanh, dot(half, half), -1 / 3))
        # Möbius addition, as a change of x.
        total = x + shift
        return x + room * (shift + dot(shift, shift) * x) / (dot(total, total) + room * rest)


class OnHyperboloid(InBall):
    """The time of a point or a tangent is worked out from its space, whose rounding is harmless."""

    def _time(self, space: Tensor) -> Tensor:
        return (1 + dot(space, space)).sqrt()

    def _placed(self, x: Tensor) -> tuple[Tensor, Tensor]:
        height = 1 + self._time(x[..., 1:])
        return x[..., 1:] / height, 2 / height

    def _from_frame(self, x: Tensor, coordinates: Tensor) -> Tensor:
        time = dot(x[..., 1:], coordinates)
        return torch.cat([time, coordinates + time * self._placed(x)[0]], -1)

    def expmap(self, x: Tensor, u: Tensor) -> Tensor:
        space, velocity = x[..., 1:], u[..., 1:]
        coordinates = velocity - self._placed(x)[0] * dot(space, velocity) / self._time(space)
        # Far out, the direction must come from the same rounded numbers as the length.
        velocity = self._from_frame(x, coordinates)[..., 1:]
        stretch = _ratio(torch.sinh, dot(coordinates, coordinates), 1 / 6)
        space = _length(coordinates).cosh() * space + stretch * velocity
        return torch.cat([self._time(space), space], -1)


def _factor(matrices: Tensor, name: str) -> Tensor:
    factor, failures = torch.linalg.cholesky_ex(symmetric(matrices))
    if failures.any():
        raise ValueError(f"{name} is not positive definite. Call geobis.project_({name}, 'spd').")
    return factor


def _under(factor: Tensor, matrices: Tensor) -> Tensor:
    return torch.linalg.solve_triangular(factor, matrices, upper=False)


class _LogOfSquare(torch.autograd.Function):
    """log(AAᵀ). Autograd's own derivative divides by the gaps between the eigenvalues."""

    @staticmethod
    def forward(context: Any, root: Tensor) -> Tensor:
        vectors, values, _ = torch.linalg.svd(root)
        context.save_for_backward(root, vectors, values)
        return vectors * (2 * values.log())[..., None, :] @ vectors.mT

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(context: Any, slope: Tensor) -> Tensor:
        root, vectors, values = context.saved_tensors
        rows, columns = values[..., None], values[..., None, :]
        # The divided differences of the logarithm are the reciprocals of these.
        means = rows * columns * _ratio(torch.sinh, (rows / columns).log().square(), 1 / 6)
        return 2 * vectors @ (vectors.mT @ symmetric(slope) @ vectors / means) @ vectors.mT @ root


class OnCone:
    def _root(self, x: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
        """X's factor L, and a root of L⁻¹YL⁻ᵀ that is exactly I where Y is X."""
        factor = _factor(x, "x")
        identity = torch.eye(x.shape[-1], dtype=x.dtype, device=x.device)
        return factor, identity + _under(factor, _factor(y, "y") - factor)

    def distance(self, x: Tensor, y: Tensor) -> Tensor:
        return 2 * _length(torch.linalg.svdvals(self._root(x, y)[1]).log())[..., 0]

    def expmap(self, x: Tensor, u: Tensor) -> Tensor:
        factor = _factor(x, "x")
        coordinates = symmetric(_under(factor, _under(factor, u).mT))
        root = factor @ torch.linalg.matrix_exp(coordinates.contiguous() / 2)
        return symmetric(root @ root.mT)

    def logmap(self, x: Tensor, y: Tensor) -> Tensor:
        factor, root = self._root(x, y)
        return symmetric(factor @ _LogOfSquare.apply(root) @ factor.mT)


GEODESICS: dict[str, Geodesics] = {
    "sphere": OnSphere(),
    "lorentz": OnHyperboloid(),
    "poincare": InBall(),
    "spd": OnCone(),
}

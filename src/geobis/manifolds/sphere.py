"""Rows of length 1. A complex row is stepped as a real one of twice the length."""

import math
from typing import ClassVar

import torch
from torch import Tensor
from torch.linalg import vector_norm

from geobis.blocks.base import Blocks
from geobis.blocks.plan import Plan
from geobis.blocks.probes import Count
from geobis.blocks.signed_rows import SignedRows, normal_shares
from geobis.kernels.matrices import Matrices
from geobis.kernels.operands import Direction
from geobis.kernels.rotations import ANGLES
from geobis.manifolds.base import COMPLEX_TYPES, tolerance_of
from geobis.manifolds.table import TableManifold
from geobis.numerics.norms import dot, row_norms
from geobis.numerics.refusals import refuse
from geobis.numerics.smooth import cosine, ratio, root
from geobis.updates.scales import positive


def unit(vectors: Tensor) -> Tensor:
    """The vectors at length 1, whatever their scale. Zeros stay zeros."""
    largest = vectors.detach().abs().amax(-1, keepdim=True)
    vectors = vectors / largest.masked_fill(largest == 0, 1)
    return vectors / dot(vectors, vectors).masked_fill(largest == 0, 1).sqrt()


def _angles(x: Tensor, y: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Which angles are obtuse; those angles; and for the others, tan² of half the angle."""
    apart, together = dot(x - y, x - y), dot(x + y, x + y)
    obtuse = apart > together
    sides = (vector_norm(each.masked_fill(~obtuse, 1), dim=-1) for each in (x - y, x + y))
    tangents = apart / together.masked_fill(obtuse | (together == 0), 1)
    return obtuse, 2 * torch.atan2(*sides)[..., None], tangents


class Sphere(TableManifold):
    """The gradient is g − (g·x)x. The QR and the polar retraction both normalise."""

    dtypes = (*TableManifold.dtypes, *COMPLEX_TYPES)
    options: ClassVar[tuple[str, ...]] = ("radius", "gain")
    geoopt_name: ClassVar[str | None] = "Sphere"
    embedded = True
    takes_zero_row = True
    takes_signs = True
    convex_radius = math.pi / 2

    def project(self, matrices: Tensor) -> Tensor:
        norms = row_norms(matrices)
        # Every point of the sphere is equally near to zero.
        pole = torch.arange(matrices.shape[-1], device=matrices.device) == 0
        return torch.where(norms > 0, matrices / norms, pole.to(matrices.dtype))

    def error(self, matrices: Tensor) -> Tensor:
        return (dot(matrices, matrices) - 1).abs().max()

    def coordinates(self, frame: Tensor, gradient: Tensor) -> Tensor:
        products = frame.conj() * gradient
        along = products.real.sum(-1, keepdim=True)
        return torch.addcmul(gradient, frame, along, value=-1, out=products)

    def tangent(self, frame: Tensor, coordinates: Tensor) -> Tensor:
        return self.coordinates(frame, coordinates)

    def travel(self, point: Tensor, heading: Tensor, distance: Tensor, retraction: str) -> Tensor:
        angle = ANGLES[retraction](distance)
        return point * angle.cos() + heading * angle.sin()

    def descend(self, frame: Tensor, tangent: Tensor, step_sizes: float | Tensor) -> Tensor:
        # A straight line takes the fewest passes over memory.
        if isinstance(step_sizes, Tensor):
            moved = torch.addcmul(frame, tangent, step_sizes, value=-1)
        else:
            moved = torch.sub(frame, tangent, alpha=step_sizes)
        lengths = vector_norm(moved, dim=-1, keepdim=True)
        # A padding row stays zero. An overflow gives NaN, from which a line search backs off.
        return moved.mul_(lengths / positive(lengths * lengths))

    def viewed(self, stack: Matrices) -> Matrices:
        if not stack.like.is_complex():
            return stack
        return Matrices.of(torch.view_as_real(stack.tensor).flatten(2))

    def moving(self, points: Matrices, gradient: Matrices, step: Count, rounding: float) -> Tensor:
        normal_squares = normal_shares(points, gradient).square() * points.row_squares
        moving = normal_squares < gradient.row_squares * (1 - rounding**2)
        return moving.to(normal_squares.dtype)

    def update_momentum(self, points: Matrices, direction: Direction, plan: Plan) -> Direction:
        if not direction.signed:
            return super().update_momentum(points, direction, plan)
        # Each gradient is projected, and the momentum is not. A sign lifts the momentum's weak
        # directions, and a projection would fill those with the weight itself.
        along = normal_shares(points, direction.gradient)
        return direction.updated(points.kernels.mix(direction, points, along))

    def blocks(self, points: Matrices, direction: Direction, plan: Plan) -> Blocks:
        if direction.signed:
            return SignedRows(points, direction, plan)
        return super().blocks(points, direction, plan)

    def check_points(self, name: str, points: Tensor, dtype: torch.dtype) -> None:
        # Among other rows, zeros may be a table's padding.
        if points.numel():
            refuse(~points.any(), f"{name} is zero, and has no direction. Give a point.")
        squares = dot(points, points)
        refuse(
            ((squares - 1).abs() > tolerance_of(dtype)) & points.any(-1, keepdim=True),
            f"{name} is not on the sphere. Normalise it, or give its length as radius, and the "
            "axis of its vectors as dim.",
        )

    def check_path(self, x: Tensor, y: Tensor, dtype: torch.dtype) -> None:
        x, y = unit(x), unit(y)
        opposite = vector_norm(x + y, dim=-1, keepdim=True) < 2 * torch.finfo(dtype).eps
        refuse(
            opposite & (dot(x, y) < 0),
            "x and y are antipodes, so no one path between them is shortest. Move one of them.",
        )

    def distance(self, x: Tensor, y: Tensor) -> Tensor:
        obtuse, angles, tangents = _angles(unit(x), unit(y))
        return torch.where(obtuse, angles, 2 * root(tangents).atan())[..., 0]

    def expmap(self, x: Tensor, u: Tensor) -> Tensor:
        x = unit(x)
        u = u - dot(x, u) * x
        return cosine(torch.sin, dot(u, u)) * x + ratio(torch.sin, dot(u, u)) * u

    def logmap(self, x: Tensor, y: Tensor) -> Tensor:
        x, y = unit(x), unit(y)
        obtuse, angles, tangents = _angles(x, y)
        # Both have the tangent part of y, and the shorter loses fewer digits on the way.
        near = torch.where(obtuse, y + x, y - x)
        across = near - dot(x, near) * x
        far = angles * unit(across.masked_fill(~obtuse, 1))
        return torch.where(obtuse, far, across * (1 + tangents) * ratio(torch.atan, tangents))

    def features(self, x: Tensor, u: Tensor) -> Tensor:
        # The frame is that of the reflection which takes x to the further end of the first axis.
        x = unit(x)
        pole = torch.where(x[..., :1] < 0, -1, 1)
        return u[..., 1:] - x[..., 1:] * u[..., :1] / (x[..., :1] + pole)

    def centre(self, points: Tensor, weights: Tensor) -> Tensor:
        total = super().centre(unit(points), weights)
        balanced = vector_norm(total, dim=-1) < 1e-7
        refuse(balanced, "points balance each other, and have no one mean.")
        return unit(total)

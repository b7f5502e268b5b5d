"""Rows that are probability vectors, with Fisher's metric Σ uᵢvᵢ / xᵢ."""

import torch
from torch import Tensor

from geobis.kernels.widths import widen
from geobis.manifolds.base import FLOAT_TYPES, tolerance_of
from geobis.manifolds.sphere import Sphere, unit
from geobis.manifolds.table import TableManifold
from geobis.numerics.fisher import moved_entries, off_zero
from geobis.numerics.norms import dot
from geobis.numerics.refusals import refuse
from geobis.numerics.smooth import root

_SPHERE = Sphere()


def _row_errors(rows: Tensor) -> Tensor:
    return (widen(rows).sum(-1) - 1).abs().maximum(-rows.amin(-1))


def _roots(x: Tensor) -> Tensor:
    return unit(root(x.clamp(min=0)))


def _on_sphere(x: Tensor, u: Tensor) -> tuple[Tensor, Tensor]:
    """A point's roots, and their velocity when the point has the velocity u."""
    roots = _roots(x)
    return roots, u / (2 * roots.masked_fill(roots == 0, 1))


class Simplex(TableManifold):
    """The gradient is x·(g − x·g). The maps use that 2√x lies on a sphere with the same metric."""

    retractions = ("exp",)
    dtypes = FLOAT_TYPES
    has_boundary = True

    def project(self, matrices: Tensor) -> Tensor:
        # The nearest point lowers all entries alike, and cuts them off at zero.
        wide = widen(matrices) - matrices.amax(-1, keepdim=True)
        sums = wide.sort(descending=True).values.cumsum(-1)
        levels = (sums - 1) / torch.arange(1, wide.shape[-1] + 1, device=wide.device)
        return (wide - levels.amax(-1, keepdim=True)).clamp(min=0).to(matrices.dtype)

    def error(self, matrices: Tensor) -> Tensor:
        return _row_errors(matrices).max()

    def advice(self, dtype: torch.dtype) -> str:
        return "Each row must sum to 1, with no negative entry. A softmax gives a good start."

    def caution(self, dtype: torch.dtype) -> str:
        return "entries that land on zero hardly move. Start each row from a softmax"

    def coordinates(self, frame: Tensor, gradient: Tensor) -> Tensor:
        point = off_zero(frame)
        mean = dot(point, widen(gradient)) / point.sum(-1, keepdim=True)
        return (point.sqrt() * (gradient - mean)).to(frame.dtype)

    def tangent(self, frame: Tensor, coordinates: Tensor) -> Tensor:
        roots = frame.sqrt()
        return torch.addcmul(coordinates, roots, dot(roots, coordinates), value=-1)

    def travel(self, point: Tensor, heading: Tensor, distance: Tensor, retraction: str) -> Tensor:
        moved = moved_entries(point, heading * distance)
        return moved / moved.sum(-1, keepdim=True)

    def retract(
        self, point: Tensor, tangent: Tensor, step_sizes: float | Tensor, retraction: str
    ) -> Tensor:
        step = widen(tangent) * -step_sizes
        inside = off_zero(point)
        # Rounding can make every entry shrink to nothing. A common factor changes no direction.
        common = (step / inside.sqrt()).amax(-1, keepdim=True).clamp(max=0)
        step -= inside.sqrt() * common
        moved = self.travel(inside, step, step.new_ones(()), retraction).to(point.dtype)
        return moved.where(tangent.any(-1, keepdim=True), point)

    def away_from_boundary(self, point: Tensor, gradient: Tensor) -> Tensor:
        gains = (dot(point, gradient) - gradient).clamp(min=0)
        totals = gains.sum(-1, keepdim=True)
        return torch.where(totals > 0, gains / totals, point)

    def check_points(self, name: str, points: Tensor, dtype: torch.dtype) -> None:
        off = ~(_row_errors(points) <= tolerance_of(dtype))
        refuse(off, f"{name} is no probability vector. {self.advice(dtype)}")

    def check_path(self, x: Tensor, y: Tensor, dtype: torch.dtype) -> None:
        refuse(
            (x <= 0) & (y > 0),
            "x has an entry of zero where y has not, and no tangent leaves the simplex's boundary. "
            "Mix x with a little of the uniform vector.",
        )

    def distance(self, x: Tensor, y: Tensor) -> Tensor:
        return 2 * _SPHERE.distance(_roots(x), _roots(y))

    def expmap(self, x: Tensor, u: Tensor) -> Tensor:
        return _SPHERE.expmap(*_on_sphere(x, u)).square()

    def logmap(self, x: Tensor, y: Tensor) -> Tensor:
        roots = _roots(x)
        return 2 * roots * _SPHERE.logmap(roots, _roots(y))

    def features(self, x: Tensor, u: Tensor) -> Tensor:
        return 2 * _SPHERE.features(*_on_sphere(x, u))

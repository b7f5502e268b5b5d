"""Rows that are probability vectors, with Fisher's metric Σ uᵢvᵢ / xᵢ."""

import torch
from torch import Tensor

from geobis.geometry.factors import LONGEST_TURN, Product, dot
from geobis.kernels.operands import widen


def _inside(point: Tensor) -> Tensor:
    """An entry of zero could never grow, so it counts as one that is far below rounding."""
    return widen(point).clamp(min=torch.finfo(point.dtype).eps ** 2)


def row_errors(rows: Tensor) -> Tensor:
    """How far each is from a probability vector."""
    return (widen(rows).sum(-1) - 1).abs().maximum(-rows.amin(-1))


class Simplex(Product):
    """The gradient is x·(g − x·g). The tangent u has the coordinates u/√x."""

    retractions = ("exp",)
    dtypes = (torch.float32, torch.float64)

    def advice(self, dtype: torch.dtype) -> str:
        return "Each row must sum to 1, with no negative entry. A softmax gives a good start."

    def project(self, matrices: Tensor) -> Tensor:
        # The nearest point lowers all entries alike, and cuts them off at zero.
        wide = widen(matrices) - matrices.amax(-1, keepdim=True)
        sums = wide.sort(descending=True).values.cumsum(-1)
        levels = (sums - 1) / torch.arange(1, wide.shape[-1] + 1, device=wide.device)
        return (wide - levels.amax(-1, keepdim=True)).clamp(min=0).to(matrices.dtype)

    def error(self, matrices: Tensor) -> Tensor:
        return row_errors(matrices).max()

    def in_frame(self, point: Tensor, gradient: Tensor) -> Tensor:
        inside = _inside(point)
        mean = dot(inside, widen(gradient)) / inside.sum(-1, keepdim=True)
        return (inside.sqrt() * (gradient - mean)).to(point.dtype)

    def tangent(self, point: Tensor, coordinates: Tensor) -> Tensor:
        roots = point.sqrt()
        return torch.addcmul(coordinates, roots, dot(roots, coordinates), value=-1)

    def travel(self, point: Tensor, heading: Tensor, distance: Tensor, retraction: str) -> Tensor:
        # An entry shrinks by an exponential, and so stays positive. It grows as on a geodesic: an
        # exponential of an old momentum over a tiny root would take the whole row.
        rates = (heading * distance / point.sqrt()).clamp(max=LONGEST_TURN)
        moved = point * torch.where(rates < 0, rates.exp(), (1 + rates / 2).square())
        return moved / moved.sum(-1, keepdim=True)

    def descend(
        self, point: Tensor, tangent: Tensor, step_sizes: float | Tensor, retraction: str
    ) -> Tensor:
        step = widen(tangent) * -step_sizes
        # Rounding can leave every rate far below zero, and a common factor changes nothing.
        inside = _inside(point)
        step -= inside.sqrt() * (step / inside.sqrt()).amax(-1, keepdim=True).clamp(max=0)
        moved = self.travel(inside, step, step.new_ones(()), retraction).to(point.dtype)
        return moved.where(tangent.any(-1, keepdim=True), point)

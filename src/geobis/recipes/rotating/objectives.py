"""What rounding costs the loss, estimated from rows that are drawn afresh for each step."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from geobis.recipes.rotating.bases import mapped, powers
from geobis.recipes.rotating.rounding import Format

ROWS = 512
# A row is drawn by this power of its size. Fisher's estimate has 2, which trusts a few tokens more
# than a short text should.
EMPHASIS = 1.6


class Formats(NamedTuple):
    """How the weights will be rounded, and the activations, if at all."""

    weights: Format
    activations: Format | None


def rounding_cost(weights: Tensor, inputs: Tensor, formats: Formats) -> Tensor:
    """The variance of the error in x·wᵀ: each side's noise, times the other side's power."""
    cost = _noise_through(weights, inputs, formats.weights)
    if formats.activations:
        cost = cost + _noise_through(inputs, weights, formats.activations)
    return cost / weights.shape[1]


def _noise_through(rounded: Tensor, other: Tensor, form: Format) -> Tensor:
    return form.noise(rounded).mean(0) @ form.groups(powers(other)).sum(-1)


class Draws:
    """Random choices, which leave the global seed alone."""

    def __init__(self, seed: int) -> None:
        self._generator = torch.Generator().manual_seed(seed)

    def places(self, sums: Tensor, count: int) -> Tensor:
        """In proportion to the sizes that have these running sums, each from a share of its own."""
        shifts = torch.rand(count, generator=self._generator, device="cpu")
        levels = (torch.arange(count, device="cpu") + shifts).to(sums) * (sums[-1] / count)
        return torch.searchsorted(sums, levels).clamp_(max=len(sums) - 1)

    def among(self, length: int, count: int) -> list[int]:
        return torch.randint(length, (count,), generator=self._generator, device="cpu").tolist()


def _sizes(rows: Tensor, scales: Tensor | None = None) -> Tensor:
    parts = (mapped(each.float(), scales).square().mean(1).sqrt() for each in rows.split(4096))
    return torch.cat(list(parts)).clamp(min=1e-30)


class Directions:
    """Rows, each as long as it matters. The long ones are drawn most, and given at size 1."""

    def __init__(self, rows: Tensor, draws: Draws) -> None:
        self._rows = rows
        self._draws = draws
        self._sizes = _sizes(rows)
        self._sums = self._sizes.pow(EMPHASIS).cumsum(0)
        #: How much the loss minds a relative error in these rows.
        self.importance = float(self._sizes.square().mean())

    def draw(self, count: int = ROWS) -> Tensor:
        places = self._draws.places(self._sums, count)
        return self._rows[places].float().div_(self._sizes[places, None])

    def fewer(self, count: int) -> Tensor:
        """Rows that stand for all of these, and together matter as much."""
        return self.draw(count) * (self._sums[-1] / count) ** (1 / EMPHASIS)


class WeightRows:
    """The rows of layers with one input. They are drawn by their effect, and given at size 1."""

    def __init__(
        self,
        weights: Sequence[Tensor],
        slope_powers: Sequence[Tensor | float],
        scales: Tensor | None,
        draws: Draws,
    ) -> None:
        """`slope_powers` are those of the outputs' gradients, and `scales` the norm's."""
        self._weights = [each.data.flatten(0, -2) for each in weights]
        self._scales = scales
        self._draws = draws
        sizes = [_sizes(each, scales) for each in self._weights]
        effects = [size.square() * power for size, power in zip(sizes, slope_powers, strict=True)]
        self._sizes = torch.cat(sizes)
        self._sums = torch.cat(effects).cumsum(0)

    def draw(self, count: int = ROWS) -> Tensor:
        places = self._draws.places(self._sums, count)
        parts = []
        first = 0
        for weight in self._weights:
            own = places[(places >= first) & (places < first + len(weight))]
            parts.append(weight[own - first].float().div_(self._sizes[own, None]))
            first += len(weight)
        return mapped(torch.cat(parts), self._scales)


class Product(NamedTuple):
    """Layers whose inputs change their basis."""

    weights: WeightRows
    inputs: Directions

    def draw(self, count: int = ROWS) -> tuple[Tensor, Tensor]:
        return self.weights.draw(count), self.inputs.draw(count)


class Writer(NamedTuple):
    """Layers whose outputs are rotated. A row's rounding error is multiplied by its gradient."""

    weights: list[Tensor]
    slopes: Directions

    def cost(self, rotation: Tensor, form: Format, draws: Draws) -> Tensor:
        weight = self.weights[draws.among(len(self.weights), 1)[0]].data
        if weight.ndim == 3:
            weight = weight[draws.among(len(weight), 1)[0]]
        size = min(form.group_size or ROWS, ROWS, weight.shape[1])
        starts = draws.among(weight.shape[1] // size, ROWS // size)
        columns = torch.cat([weight[:, at * size : (at + 1) * size].T for at in starts]).float()
        columns = columns / columns.square().mean().sqrt().clamp(min=1e-30)
        noise = form._replace(group_size=size).noise(mapped(columns, rotation).T).mean(1)
        return (noise * mapped(self.slopes.draw(), rotation).square().mean(0)).mean()

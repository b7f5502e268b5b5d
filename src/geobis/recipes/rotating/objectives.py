"""What rounding costs the loss under a rotation. Each call draws a fresh batch of rows."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from geobis.recipes.rotating.rounding import Format

#: Rotates rows.
Turn = Callable[[Tensor], Tensor]
Objective = Callable[[Turn], Tensor]
ROWS = 512


class Draws:
    """Random choices, which leave the global seed alone."""

    def __init__(self, seed: int) -> None:
        self._generator = torch.Generator().manual_seed(seed)

    def places(self, sums: Tensor, count: int) -> Tensor:
        """In proportion to the sizes that have these running sums."""
        levels = torch.rand(count, generator=self._generator, device="cpu").to(sums) * sums[-1]
        return torch.searchsorted(sums, levels).clamp_(max=len(sums) - 1)

    def among(self, length: int, count: int) -> list[int]:
        return torch.randint(length, (count,), generator=self._generator, device="cpu").tolist()


class Directions:
    """Sampled rows, each as long as it matters. They are drawn by length, and given at size 1.

    By their squares, as Fisher's estimate has it, a few tokens would be learnt by heart.
    """

    def __init__(self, rows: Tensor, draws: Draws) -> None:
        self._rows = rows
        self._draws = draws
        sizes = torch.cat([each.float().square().mean(1).sqrt() for each in rows.split(4096)])
        self._sizes = sizes.clamp(min=1e-30)
        self._sums = sizes.cumsum(0)
        #: Of an entry.
        self.power = sizes.square().mean()

    def draw(self, count: int = ROWS) -> Tensor:
        places = self._draws.places(self._sums, count)
        return self._rows[places].float().div_(self._sizes[places, None])


def _powers(rows: Tensor) -> Tensor:
    return rows.square().mean(0) + 1e-12


def of_activations(inputs: Directions, form: Format, count: int) -> Objective:
    """The rounding error of some inputs, over their size."""
    return lambda turn: form.noise(turn(inputs.draw(count))).mean()


class Reader:
    """Layers whose inputs are rotated. A column's rounding error is multiplied by its input."""

    def __init__(
        self, weights: Sequence[Tensor], powers: Sequence[Tensor], scales: Any, inputs: Directions
    ) -> None:
        """`powers` are those of the outputs' gradients, and `scales` the norm's, or None."""
        self._weights = weights
        self._scales = scales
        self._inputs = inputs
        self._sums = torch.cat(list(powers)).cumsum(0)
        # The inputs' own power: that of the samples, less what the weights made of the gradients.
        scaled = (each.float() * (1 if scales is None else scales) for each in weights)
        gain = torch.stack([p @ w.square().mean(1) for w, p in zip(scaled, powers, strict=True)])
        self._power = inputs.power / gain.sum().clamp(min=1e-30)

    def _rows(self, draws: Draws, count: int) -> Tensor:
        places = draws.places(self._sums, count)
        parts = []
        for weight in self._weights:
            parts.append(weight[places[(places >= 0) & (places < len(weight))]].float())
            places = places - len(weight)
        return torch.cat(parts) * (1 if self._scales is None else self._scales.float())

    def balance(self, turn: Turn, draws: Draws, count: int = ROWS) -> tuple[Tensor, Tensor, Tensor]:
        """Some rows, the inputs' powers, and the factor for each column that costs the least."""
        rows = turn(self._rows(draws, count))
        inputs = _powers(turn(self._inputs.draw(count)))
        if self._scales is None:
            return rows, inputs, torch.ones_like(inputs)
        logarithms = (inputs / _powers(rows)).log() / 4
        return rows, inputs, (logarithms - logarithms.mean()).exp()

    def cost(self, turn: Turn, draws: Draws, form: Format) -> Tensor:
        rows, inputs, factors = self.balance(turn, draws)
        reaches = form.groups(inputs / factors.square()).sum(-1)
        return self._sums[-1] * self._power * (form.noise(rows * factors) @ reaches).mean()


class Writer:
    """A layer whose outputs are rotated. A row's rounding error is multiplied by its gradient."""

    def __init__(self, weight: Tensor, slopes: Directions) -> None:
        self._weight = weight
        self._slopes = slopes

    def cost(self, turn: Turn, draws: Draws, form: Format) -> Tensor:
        columns = self._weight.shape[1]
        size = min(form.group_size or ROWS, ROWS, columns)
        starts = draws.among(columns // size, ROWS // size)
        rows = torch.cat([self._weight[:, at * size : (at + 1) * size].T for at in starts]).float()
        noise = form._replace(group_size=size).noise(turn(rows).T).mean(1)
        return columns * self._slopes.power * noise @ _powers(turn(self._slopes.draw()))


def of_weights(
    readers: Sequence[Reader], writers: Sequence[Writer], form: Format, draws: Draws
) -> Objective:
    """The cost of one of each."""

    def objective(turn: Turn) -> Tensor:
        reader, writer = (kind[draws.among(len(kind), 1)[0]] for kind in (readers, writers))
        return reader.cost(turn, draws, form) + writer.cost(turn, draws, form)

    return objective

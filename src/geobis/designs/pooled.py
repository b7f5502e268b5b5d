"""Several populations seen as one, so that one budget goes where the gradient is."""

from collections.abc import Sequence
from itertools import accumulate
from typing import Protocol

import torch
from torch import Tensor

from geobis.designs.base import Movable, Population


class Part(Population, Movable, Protocol):
    """Blocks that can be both drawn from and moved along."""


class Pooled:
    """The blocks of all the parts, as one list. Blocks of different matrices are orthogonal."""

    matrices = 1
    rows = 0
    clustered = takes_padding = False

    def __init__(self, parts: Sequence[Part]) -> None:
        self.parts = parts
        self.edges = [0, *accumulate(part.matrices * part.count for part in parts)]
        self.count = self.edges[-1]
        self.like = parts[0].like
        self._scores: Tensor | None = None

    def _spans(self) -> list[tuple[Part, int, int]]:
        return list(zip(self.parts, self.edges[:-1], self.edges[1:], strict=True))

    def scores(self) -> Tensor:
        if self._scores is None:
            self._scores = torch.cat([part.scores().flatten() for part in self.parts])[None]
        return self._scores

    def cosines(self, left: Tensor, right: Tensor) -> Tensor:
        result = self.like.new_zeros(len(left), len(right))
        for part, begin, end in self._spans():
            rows = ((left >= begin) & (left < end)).nonzero()[:, 0]
            columns = ((right >= begin) & (right < end)).nonzero()[:, 0]
            inside = part.cosines(left[rows] - begin, right[columns] - begin)
            result[rows[:, None], columns] = inside.to(result.dtype)
        return result

    def move_all(self, step_size: float) -> None:
        for part in self.parts:
            part.move_all(step_size)

    def move(self, indices: Tensor, step_sizes: Tensor) -> None:
        for part, begin, end in self._spans():
            inside = (indices >= begin) & (indices < end)
            part.move(indices[inside] - begin, step_sizes[inside])

    def move_cells(
        self, order: Tensor, cells: int, weight: float | Tensor, step_size: float
    ) -> None:
        raise TypeError("A partition is drawn for one matrix, never for a pool.")

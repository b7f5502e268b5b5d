"""What a design is.

A design chooses among blocks and reports the probability with which each was really drawn. Dividing
each drawn block by that probability gives an unbiased estimate of their sum (Horvitz and Thompson).
A design never learns what the blocks are: it sees only a `Population`, and returns a draw. The draw
then tells a `Movable` which blocks to move along, and how far.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from geobis.designs.stream import Stream
from geobis.kernels.pairs import cell_slots, pair_index


class Population(Protocol):
    """`count` blocks in each of `matrices` matrices.

    Block b of matrix m has the *flat index* m·count + b.
    """

    matrices: int
    #: The number of rows, if each block is a pair of rows.
    rows: int
    #: Whether it pays to look for aligned blocks.
    clustered: bool
    #: Whether a draw may be padded to a fixed length, which spares a GPU the wait for its size.
    takes_padding: bool
    #: Any tensor on the device where draws are wanted.
    like: Tensor

    @property
    def count(self) -> int: ...

    def scores(self) -> Tensor:
        """Block norms, or proxies for them, of shape (matrices, count). This may be costly."""

    def cosines(self, left: Tensor, right: Tensor) -> Tensor:
        """The cosines (..., a, b) between the blocks with flat indices (..., a) and (..., b)."""


class Movable(Protocol):
    """Something that can descend along its blocks."""

    def move_all(self, step_size: float) -> None:
        """Move by −step_size times the sum of all blocks."""

    def move(self, indices: Tensor, step_sizes: Tensor) -> None:
        """Move by −Σ step_sizes·blocks[indices]."""

    def move_cells(
        self, order: Tensor, cells: int, weight: float | Tensor, step_size: float
    ) -> None:
        """Move along the pairs of rows that share a cell, by −step_size·weight times each."""


class Budget(NamedTuple):
    """What a design may spend on each matrix."""

    #: The expected number of blocks, and the least probability of any.
    blocks: int
    floor: float = 0.0
    #: The most rows in a cell. A partition uses this in place of `blocks` and `floor`.
    cell_size: int = 0


class Sample(NamedTuple):
    """Drawn blocks: their flat indices, ascending, and their inclusion probabilities.

    Any padding comes after the drawn blocks. Its probability is infinite, so it has no weight.
    """

    indices: Tensor
    probabilities: Tensor

    def apply(self, target: Movable, step_size: float) -> None:
        target.move(self.indices, step_size / self.probabilities)

    def listed(self, population: Population) -> "Sample":
        real = self.probabilities.isfinite()
        return Sample(self.indices[real], self.probabilities[real])


class Everything:
    """The dense draw."""

    def apply(self, target: Movable, step_size: float) -> None:
        target.move_all(step_size)

    def listed(self, population: Population) -> Sample:
        indices = torch.arange(
            population.matrices * population.count, device=population.like.device
        )
        return Sample(indices, population.like.real.new_ones(len(indices)))


class Cells(NamedTuple):
    """A partition: each matrix's rows in `order`, cut into `cells` nearly equal runs."""

    order: Tensor
    cells: int
    weight: float | Tensor

    def apply(self, target: Movable, step_size: float) -> None:
        target.move_cells(self.order, self.cells, self.weight, step_size)

    def pairs(self) -> Tensor:
        """For each matrix, the numbers of the pairs that share a cell."""
        rows = self.order.shape[1]
        device = self.order.device
        slots, real = cell_slots(rows, self.cells, device)
        first, second = torch.triu_indices(slots.shape[1], slots.shape[1], 1, device=device)
        kept = real[:, second]
        left, right = self.order[:, slots[:, first][kept]], self.order[:, slots[:, second][kept]]
        return pair_index(left, right, rows)

    def listed(self, population: Population) -> Sample:
        pairs = self.pairs().sort().values
        pairs += population.count * torch.arange(len(pairs), device=pairs.device)[:, None]
        chances = 1 / torch.as_tensor(self.weight, dtype=torch.float64).view(-1, 1)
        return Sample(pairs.flatten(), chances.to(pairs.device).expand_as(pairs).flatten())


Draw = Sample | Everything | Cells


@dataclass(frozen=True)
class Design:
    """A way to draw, and what it needs."""

    draw: Callable[[Population, Budget, Stream], Draw]
    #: Its marginals are water-filled scores.
    water_filled: bool = False
    #: It reads the score of every block.
    scored: bool = False
    #: It draws cells of rows, so its blocks must be pairs.
    partitions: bool = False
    takes_budget: bool = True
    #: It can draw for many parameters at once, and each gets the draw that it would get alone.
    batched: bool = False
    #: The most blocks that it draws for one parameter in reasonable time.
    limit: int | None = None

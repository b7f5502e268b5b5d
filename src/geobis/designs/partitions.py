"""Designs that split the rows into cells, and keep the pairs inside each cell.

They come from "Stochastic Flows and Geometric Optimization on the Orthogonal Group".
"""

import math
from functools import cache

import torch
from torch import Tensor

from geobis.designs.base import Budget, Cells, Population
from geobis.designs.stream import Stream
from geobis.kernels.pairs import pair_count, pair_rows
from geobis.kernels.widths import widen


def slides_cell_size(rows: int) -> int:
    """The cell size r* ≈ d / ln d.

    >>> slides_cell_size(784)
    118
    """
    return 2 if rows < 3 else round(rows / math.log(rows))


@cache
def partition_weight(rows: int, cell_size: int) -> tuple[int, float]:
    """The fewest cells of at most `cell_size` rows, and 1 / the chance that a pair shares one."""
    cells = -(-rows // cell_size)
    size, larger = divmod(rows, cells)
    inside = larger * pair_count(size + 1) + (cells - larger) * pair_count(size)
    return cells, pair_count(rows) / max(inside, 1)


def draw_partition(population: Population, budget: Budget, stream: Stream) -> Cells:
    """A uniform partition into nearly equal cells. It needs no score."""
    rows = population.rows
    order = stream.orders(population.matrices, rows, population.like)
    return Cells(order, *partition_weight(rows, budget.cell_size))


def _choose(weights: Tensor, uniform: Tensor) -> Tensor:
    """An index for each row, in proportion to its weights."""
    running = weights.cumsum(-1)
    chosen = torch.searchsorted(running, uniform[:, None] * running[:, -1:], right=True)
    return chosen[:, 0].clamp(max=weights.shape[1] - 1)


def draw_weighted_partition(population: Population, budget: Budget, stream: Stream) -> Cells:
    """A partition with probability in proportion to the scores inside its cells.

    One pair is drawn in proportion to its score, and the partition is completed uniformly.
    """
    scores = widen(population.scores())
    matrices = population.matrices
    order, cells, _ = draw_partition(population, budget, stream)
    pair = pair_rows(_choose(scores, stream.uniform(matrices, scores)), population.rows)

    edges = torch.arange(cells + 1, device=order.device) * population.rows // cells
    room = (edges.diff() * (edges.diff() - 1)).to(scores.dtype).expand(matrices, cells)
    home = edges[_choose(room, stream.uniform(matrices, scores))]
    batch = torch.arange(matrices, device=order.device)
    for slot, row in zip((home, home + 1), pair, strict=True):
        order[batch, (order == row[:, None]).long().argmax(-1)] = order[batch, slot]
        order[batch, slot] = row

    inside = scores.gather(1, Cells(order, cells, 1.0).pairs()).sum(-1)
    return Cells(order, cells, torch.where(inside > 0, scores.sum(-1) / inside, 1.0))

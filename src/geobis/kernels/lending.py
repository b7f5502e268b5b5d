"""Cells of rows that lie on different processes.

Each process makes cells of its own rows. First it lends a few to the others, and borrows as many
rows, its *guests*, in their places. Guests are spread evenly over the cells, so that each meets the
most rows for the bytes that it costs. The processes form a ring in a random order, and the lent
rows are random too. So a pair's chance of sharing a cell depends only on whether one process holds
both its rows. Each pair is weighted by one over that chance.
"""

from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor, distributed

from geobis.kernels.matrices import Matrices
from geobis.kernels.operands import CellStep, Direction
from geobis.kernels.pairs import cell_slots

# A process lends one in this many of its rows to each other process. A lent row costs five rows of
# traffic: the point, the momentum and what is followed go out, and the first two come back. So
# lending sends a fifth as much as an all-gather.
LENT_ONE_IN = 24


class Seating(NamedTuple):
    """What every process's cells look like. A *place* is a position in its order of rows."""

    #: For each distance round the ring, the places whose rows are lent that far. None at 0.
    places: list[list[int]]
    #: For each cell and pair of its slots, 1 / the chance that two such rows meet.
    weights: Tensor


@cache
def seating(rows: int, processes: int, cells: int, device: torch.device) -> Seating:
    """The seating for processes that each hold `rows` rows, and cut them into `cells` cells."""
    others = processes - 1
    # Lend no more rows than a uniform partition would move, and few enough that two of a process's
    # own rows still share a cell.
    lent = min(others * rows // LENT_ONE_IN, others * rows // processes, rows - cells - 1)
    homes = torch.zeros(rows, dtype=torch.int64, device="cpu")
    guests = torch.arange(lent, device="cpu")
    homes[rows - 1 - guests * rows // lent] = 1 + guests % others
    slots, real = cell_slots(rows, cells, homes.device)
    pairs = real[:, :, None] & real[:, None] & (slots[:, :, None] != slots[:, None])
    alike = homes[slots][:, :, None] == homes[slots][:, None]
    at_home = rows * (rows - 1) / (pairs & alike).sum().double()
    abroad = others * rows * rows / (pairs & ~alike).sum().double()
    places = [(homes == distance).nonzero()[:, 0].tolist() for distance in range(1, processes)]
    return Seating([[], *places], torch.where(alike, at_home, abroad).to(device))


def _send(stacks: list[Tensor], leaving: Any, arriving: Any, group: Any) -> None:
    """Send some rows of each stack, and overwrite others. Each side is (rows, counts by rank)."""
    matrices = torch.arange(len(stacks[0]), device=stacks[0].device)
    sent = torch.cat([stack[matrices, leaving[0]] for stack in stacks], 2)
    received = torch.empty_like(sent)
    distributed.all_to_all_single(received, sent, arriving[1], leaving[1], group)
    for stack, rows in zip(stacks, received.split([s.shape[2] for s in stacks], 2), strict=True):
        stack[matrices, arriving[0]] = rows


def turn_cells(whole: CellStep, points: Matrices, direction: Direction, group: Any) -> None:
    """Take the step `whole` in expectation, on this process's `points` and `direction`."""
    rank = group.rank()
    size = group.size()
    rows = points.rows
    # A uniformly random order of all the rows gives a random order of each shard's rows.
    # Independently of those, it gives a random order of the shards.
    homes = whole.order // rows
    cells = -(-rows // whole.cell_size)
    order = whole.order[homes == rank].view(-1, rows) - rank * rows
    ring = {home: position for position, home in enumerate(dict.fromkeys(homes[0].tolist()))}
    places, weights = seating(rows, size, cells, order.device)

    def traffic(direction: int) -> tuple[Tensor, list[int]]:
        by_rank = [places[direction * (ring[other] - ring[rank]) % size] for other in range(size)]
        return order[:, [place for some in by_rank for place in some]].T, list(map(len, by_rank))

    # What is followed may be the user's gradient, or the momentum.
    followed = points.kernels.mix(direction).read().clone()
    scales = whole.scales.narrow(1, rank * rows, rows).clone()
    stacks = points, *direction.carried
    turned = [matrices.read() for matrices in stacks]
    lent = traffic(1)
    guests = traffic(-1)
    _send([*turned, followed, scales[..., None]], lent, guests, group)
    relative = (weights / whole.weight).to(scales.dtype)
    points, *carried = map(Matrices.of, turned)
    step = whole._replace(points=points, scales=scales, order=order, cells=cells)
    direction = Direction(Matrices.of(followed), carried=carried)
    # A matrix sign discards the gradient's size, so it takes no sampling weight.
    points.kernels.turn_cells(
        step._replace(direction=direction, on_products=None if whole.signed else relative.mul)
    )
    _send(turned, guests, lent, group)
    for matrices, stack in zip(stacks, turned, strict=True):
        matrices.write(stack)

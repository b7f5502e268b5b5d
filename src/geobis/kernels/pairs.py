"""Numbering the pairs of d rows, in the order of `torch.triu_indices(d, d, 1)`."""

from functools import lru_cache

import torch
from torch import Tensor

from geobis.kernels.transfers import current_stream, lasting
from geobis.kernels.widths import precise


def pair_count(rows: int) -> int:
    """The number of pairs among `rows` rows."""
    return rows * (rows - 1) // 2


def pair_index(first: Tensor, second: Tensor, rows: int) -> Tensor:
    """The numbers of pairs of distinct rows, given in either order."""
    low = torch.minimum(first, second)
    high = torch.maximum(first, second)
    return low * (2 * rows - low - 1) // 2 + high - low - 1


def pair_rows(indices: Tensor, rows: int) -> tuple[Tensor, Tensor]:
    """The two rows of each pair. Both pairs and rows are counted on across a batch."""
    count = pair_count(rows)
    matrix = indices // count
    # Counted from the end, the pairs of a row start at a triangular number.
    remaining = (matrix + 1) * count - 1 - indices
    length = (2 * remaining.to(precise(indices))).sqrt().long()
    length += length * (length + 1) >> 1 <= remaining
    # A float32 root may also be one too large.
    length -= (length * (length - 1) >> 1 > remaining).long()
    last = (matrix + 1) * rows - 1
    return last - length, last - remaining + (length * (length - 1) >> 1)


def round_robin(rows: int, device: torch.device) -> Tensor:
    """Pair numbers of shape (rounds, rows // 2): matchings that cover each pair once."""
    return _round_robin(rows, device, current_stream(device))


@lru_cache(maxsize=4)
def _round_robin(rows: int, device: torch.device, stream: object) -> Tensor:
    rounds = rows - 1 + rows % 2
    centre = torch.arange(rounds, device=device)[:, None]
    reach = torch.arange(rows % 2, (rounds + 1) // 2, device=device)
    # The centre of a round meets the last row. With an odd count that row is a dummy.
    partner = torch.where(reach == 0, rows - 1, (centre - reach) % rounds)
    return pair_index((centre + reach) % rounds, partner, rows)


@lasting
def in_order(count: int, rows: int, device: torch.device) -> Tensor:
    """The order of a single cell, for each matrix. Only read it."""
    return torch.arange(rows, device=device).expand(count, -1)


def cell_slots(rows: int, cells: int, device: torch.device) -> tuple[Tensor, Tensor]:
    """Positions of shape (cells, largest size) in an order of rows, and which of them are real."""
    edges = torch.arange(cells + 1, device=device) * rows // cells
    slots = edges[:-1, None] + torch.arange(-(-rows // cells), device=device)
    return slots.clamp(max=rows - 1), slots < edges[1:, None]

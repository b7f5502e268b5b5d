"""Cutting matrices into tiles, drawing their cells, and packing two whiteners into one array."""

import torch
from torch import Tensor

from geobis.designs.stream import Stream
from geobis.kernels import backend
from geobis.kernels.transfers import lasting
from geobis.kernels.transposing import transposed


def cut(matrices: Tensor, height: int, width: int) -> Tensor:
    """Tiles of shape (..., down, across, height, width). Ragged edges are padded with zeros."""
    padding = 0, -matrices.shape[-1] % width, 0, -matrices.shape[-2] % height
    if any(padding):
        matrices = torch.nn.functional.pad(matrices, padding)
    return matrices.unflatten(-1, (-1, width)).unflatten(-3, (-1, height)).transpose(-3, -2)


def join(tiles: Tensor, rows: int, columns: int) -> Tensor:
    """Undo `cut`: put a flat stack of tiles, listed row by row, back together as matrices."""
    height, width = tiles.shape[-2:]
    grid = tiles.unflatten(0, (-1, -(-rows // height), -(-columns // width))).transpose(2, 3)
    return grid.flatten(3).flatten(1, 2)[:, :rows, :columns].contiguous()


def drawn_cells(stream: Stream, rounds: int, side: int, cell_size: int, like: Tensor) -> Tensor:
    """Disjoint sets of a tile's rows, of shape (the stream's weights, rounds, cells, cell_size)."""
    orders = backend(like).random_orders(stream.keys(), rounds, side, like, stream.turn)
    # Rows that fill no cell wait for another draw.
    filled = orders.view(-1, rounds, side)[..., : side - side % cell_size]
    return filled.unflatten(2, (-1, cell_size))


def packed(whiteners: Tensor) -> Tensor:
    """Each tile's two symmetric whiteners, in one array of shape (side + 1, side).

    It holds the left whitener's lower triangle and diagonal, and the right whitener's upper
    triangle. The last row is the right whitener's diagonal.
    """
    left, right = whiteners
    triangles = torch.where(_triangles(left.shape[-1], left.device)[0], left, right)
    return torch.cat([triangles, right.diagonal(dim1=1, dim2=2)[:, None]], 1)


def unpacked(stored: Tensor) -> Tensor:
    """The left whiteners and the right ones."""
    triangles = stored[:, :-1]
    diagonal = stored[:, -1]
    mirrored = transposed(stored)[..., :-1]
    whiteners = torch.where(_triangles(stored.shape[-1], stored.device), triangles, mirrored)
    whiteners[1].diagonal(dim1=1, dim2=2).copy_(diagonal)
    return whiteners


def start_packed_(stored: Tensor) -> Tensor:
    """Make both whiteners of each tile the identity."""
    stored.zero_().diagonal(dim1=1, dim2=2).fill_(1)
    stored[:, -1].fill_(1)
    return stored


@lasting
def _triangles(side: int, device: torch.device) -> Tensor:
    lower = torch.ones(side, side, dtype=torch.bool, device=device).tril()
    return torch.stack([lower, lower.T])[:, None]

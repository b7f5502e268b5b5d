"""Flat features of a symmetric or skew matrix."""

import math

import torch
from torch import Tensor


def upper_entries(matrices: Tensor, offset: int) -> Tensor:
    """The entries from this diagonal upwards, row by row, with the norm of the whole matrix.

    An entry off the main diagonal stands for two, so it is multiplied by √2.
    """
    size = matrices.shape[-1]
    rows, columns = torch.triu_indices(size, size, offset, device=matrices.device)
    entries = matrices[..., rows, columns]
    return entries.where(rows == columns, entries * math.sqrt(2))

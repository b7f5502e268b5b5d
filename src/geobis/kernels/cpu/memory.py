"""From tensors to what a kernel can take. No address reaches a kernel by any other way."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from geobis.kernels.matrices import Matrices, is_plain


def is_addressable(tensor: Tensor, dtype: torch.dtype) -> bool:
    """Whether a kernel can take this tensor as consecutive numbers of this type."""
    return tensor.is_cpu and is_plain(tensor, dtype)


def addresses(matrices: Matrices, like: Matrices) -> np.ndarray:
    """Where each matrix starts, if they have the number, the size and the type of `like`."""
    starts, first = matrices.addresses, matrices.like
    sizes = [(each.count, each.rows * each.columns) for each in (matrices, like)]
    if starts is None or not first.is_cpu or first.dtype != like.like.dtype or sizes[0] != sizes[1]:
        raise RuntimeError(
            "A weight and its state differ in type or device. Build a new optimizer."
        )
    return starts


def address_table(operands: Sequence[Matrices | None], like: Matrices) -> np.ndarray:
    """A row of addresses for each operand, or of zeros for one that is absent."""
    table = np.zeros((len(operands), like.count), np.int64)
    for row, matrices in zip(table, operands, strict=True):
        if matrices is not None:
            row[:] = addresses(matrices, like)
    return table


def array(tensor: Tensor) -> np.ndarray:
    """A tensor that is only read, as a contiguous array."""
    return tensor.contiguous().numpy()


def storage(matrices: Tensor) -> np.ndarray:
    """A tensor that is written, as an array of rows. It refuses to be a silent copy."""
    return matrices.view(-1).numpy().reshape(-1, matrices.shape[-1])

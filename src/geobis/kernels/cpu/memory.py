"""From tensors to what a kernel can take. No address reaches a kernel by any other way."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from geobis.kernels.cpu import mixing
from geobis.kernels.matrices import Matrices
from geobis.kernels.operands import Direction

#: Empty arrays, which tell a kernel the type of what lies at an address. uint16 is bfloat16.
ELEMENTS: dict[torch.dtype, np.ndarray] = {
    torch.bfloat16: np.empty(0, np.uint16),
    torch.float32: np.empty(0, np.float32),
    torch.float64: np.empty(0, np.float64),
}


def address_table(*operands: Matrices | None) -> np.ndarray:
    """For each operand, where each matrix starts as it is stored now. Zeros if it is absent."""
    assert operands[0] is not None
    count = operands[0].count
    return np.array([_addresses(each) if each else [0] * count for each in operands], np.int64)


def _addresses(matrices: Matrices) -> Any:
    starts = [part.data_ptr() for part in matrices.parts]
    if len(starts) == matrices.count:
        return starts
    size = matrices.rows * matrices.columns * matrices.parts[0].itemsize
    offsets = np.arange(matrices.count // len(starts), dtype=np.int64) * size
    return np.add.outer(np.array(starts, np.int64), offsets).ravel()


def widened(stack: Matrices, but: torch.dtype | None = None) -> Matrices:
    """The stack in its working type, as a copy if it is in any half precision but this."""
    if not stack.is_half or stack.parts[0].dtype is but:
        return stack
    return Matrices([part.float() for part in stack.parts], stack.shape, stack.transposed)


def mix_weights(direction: Direction) -> np.ndarray:
    """For each matrix, the followed mix's two weights, and then the stored one's."""
    followed = direction.followed
    stored = direction.stored
    count = direction.gradient.count
    if followed.shares is None or followed.other is None:
        return np.array([(*followed[:2], *stored[:2])], np.float64).repeat(count, 0)
    ends = np.array(
        [*followed[:2], *stored[:2], *followed.other[:2], *(stored.other or stored)[:2]]
    )
    return mixing.between(ends, followed.shares.numpy())


def by_row(numbers: Tensor | None, count: int) -> np.ndarray:
    """Numbers for each row or for each matrix, which are 1 if absent, as `rows.own` reads them."""
    return np.ones((count, 1)) if numbers is None else numbers.numpy().astype(np.float64)


def array(tensor: Tensor) -> np.ndarray:
    """A tensor that is only read, as a contiguous array."""
    return tensor.contiguous().numpy()


def storage(matrices: Tensor) -> np.ndarray:
    """A tensor that is written, as an array of rows. It refuses to be a silent copy."""
    return matrices.view(-1).numpy().reshape(-1, matrices.shape[-1])

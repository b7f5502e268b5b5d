"""From tensors to what a kernel can take. No address reaches a kernel by any other way."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from geobis.kernels.matrices import Matrices, is_plain
from geobis.kernels.operands import Blend


def is_addressable(tensor: Tensor, dtype: torch.dtype) -> bool:
    """Whether a kernel can take this tensor as consecutive numbers of this type."""
    return tensor.is_cpu and is_plain(tensor, dtype)


def addresses(matrices: Matrices, like: Matrices) -> np.ndarray:
    """Where each matrix starts, row by row and in the working type, after a copy if need be."""
    if matrices.transposed or matrices.is_half:
        matrices.joined()
    return stored_addresses(matrices, like)


def readable(gradient: Matrices) -> Matrices:
    """The gradient, as a copy if it is float16, which not every processor can read."""
    if gradient.parts[0].dtype is torch.float16:
        gradient.joined()
    return gradient


def element(gradient: Matrices) -> np.ndarray:
    """An array of the type in which a kernel is to read the gradient. uint16 is bfloat16."""
    return np.empty(0, np.uint16 if gradient.is_half else f"f{gradient.like.itemsize}")


def stored_addresses(matrices: Matrices, like: Matrices) -> np.ndarray:
    """Where each matrix starts, if they have the number, the size and the type of `like`."""
    starts, first = matrices.addresses, matrices.like
    sizes = [(each.count, each.rows * each.columns) for each in (matrices, like)]
    if starts is None or not first.is_cpu or first.dtype != like.like.dtype or sizes[0] != sizes[1]:
        raise RuntimeError(
            "A weight and its state differ in type or device. Build a new optimizer."
        )
    return starts


def address_table(
    operands: Sequence[Matrices | None], like: Matrices, as_stored: bool = False
) -> np.ndarray:
    """A row of addresses for each operand, or of zeros for one that is absent."""
    table = np.zeros((len(operands), like.count), np.int64)
    for row, matrices in zip(table, operands, strict=True):
        if matrices is not None:
            row[:] = (stored_addresses if as_stored else addresses)(matrices, like)
    return table


def mix_weights(blend: Blend) -> np.ndarray:
    """For each matrix, the followed mix's two weights, and then the stored one's."""
    weights = np.empty((blend.gradient.count, 4))
    for position, weight in enumerate((*blend.followed, *blend.stored)):
        weights[:, position] = weight.numpy() if isinstance(weight, Tensor) else weight
    return weights


def empty(shape: Sequence[int], like: Tensor) -> np.ndarray:
    """An array of a tensor's type. It takes less time to make than a tensor."""
    return np.empty(shape, f"f{like.itemsize}")


def array(tensor: Tensor) -> np.ndarray:
    """A tensor that is only read, as a contiguous array."""
    return tensor.contiguous().numpy()


def storage(matrices: Tensor) -> np.ndarray:
    """A tensor that is written, as an array of rows. It refuses to be a silent copy."""
    return matrices.view(-1).numpy().reshape(-1, matrices.shape[-1])

"""Inner products and norms that neither overflow nor vanish, whatever the entries' scale."""

import math

from torch import Tensor

from geobis.kernels import backend
from geobis.kernels.widths import precise


def dot(left: Tensor, right: Tensor) -> Tensor:
    """The real inner product of each pair of rows, kept as a column."""
    return (left.conj() * right).real.sum(-1, keepdim=True)


def row_norms(rows: Tensor) -> Tensor:
    """The norm of each row, kept as a column."""
    return backend(rows).row_sizes(rows)[..., None] * math.sqrt(rows.shape[-1])


def matrix_sizes(row_sizes: Tensor) -> Tensor:
    """The root mean square of each matrix, of shape (count, 1), from those of its rows."""
    return backend(row_sizes).row_sizes(row_sizes)[:, None]


def frobenius_norms(matrices: Tensor) -> Tensor:
    """The norm of each matrix, of shape (count, 1, 1), in the device's widest type."""
    sizes = matrix_sizes(backend(matrices).row_sizes(matrices))
    return sizes[..., None].to(precise(matrices)) * math.sqrt(matrices[0].numel())

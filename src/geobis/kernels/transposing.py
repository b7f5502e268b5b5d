"""Transposes that are quick to read."""

import torch
from torch import Tensor

from geobis.kernels import backend
from geobis.kernels.matrices import Matrices, is_plain


def transposed(matrices: Tensor) -> Tensor:
    """`matrices.mT`. PyTorch reads that view slowly on a CPU, so there a kernel makes a copy."""
    if torch.compiler.is_compiling() or backend(matrices).ASYNCHRONOUS:
        return matrices.mT
    if matrices.itemsize < 4 or not is_plain(matrices, matrices.dtype):
        return matrices.mT
    copy = matrices.new_empty(matrices.mT.shape)
    stacks = (Matrices.of(each.flatten(0, -3)) for each in (matrices, copy))
    backend(matrices).transpose(*stacks)
    return copy

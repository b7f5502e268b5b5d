"""The matrix sign UVᴴ of USVᴴ, by Newton–Schulz steps, which take products alone."""

import torch
from torch import Tensor

# Each (a, b, c) maps a singular value σ to aσ + bσ³ + cσ⁵, and is the nearest such map to 1 on the
# range that the last one left, as in "The Polar Express". Together they take every σ from 0.003
# to 1 to within 1% of 1. None dips near zero, where a Gram matrix's rounding would take over.
QUINTICS = (
    (6.4202, -16.7948, 11.8305),
    (3.9959, -4.0493, 1.105),
    (3.9949, -4.0462, 1.1036),
    (2.6851, -2.1381, 0.5346),
    (1.9337, -1.308, 0.3763),
)
# From this ratio of the sides on, it is cheaper to iterate on the Gram matrix alone.
LONG = 1.5


def _factor(gram: Tensor, quintic: tuple[float, float, float]) -> Tensor:
    a, b, c = quintic
    factor = torch.baddbmm(gram, gram, gram, beta=b, alpha=c)
    factor.diagonal(dim1=1, dim2=2).add_(a)
    return factor


def matrix_sign(matrices: Tensor) -> Tensor:
    """The sign of each matrix of a stack, in new memory. That of zeros is zeros."""
    rows, columns = matrices.shape[1:]
    if rows > columns:
        return matrix_sign(matrices.mT).mT.contiguous()
    tiny = torch.finfo(matrices.dtype).tiny
    signs = matrices / matrices.abs().amax((1, 2), keepdim=True).clamp_(min=tiny)
    gram = signs @ signs.mH
    # This bounds the largest singular value's square more tightly than the trace does.
    bound = torch.linalg.matrix_norm(gram, keepdim=True).clamp_(min=1)
    factor = _factor(gram.div_(bound), QUINTICS[0])
    whole = factor / bound.sqrt()
    for quintic in QUINTICS[1:]:
        if columns < LONG * rows:
            signs = whole @ signs
            whole = _factor(signs @ signs.mH, quintic)
        else:
            gram = factor @ gram @ factor
            factor = _factor(gram, quintic)
            whole = factor @ whole
    return whole @ signs


def skew_sign(generators: Tensor) -> Tensor:
    """The same for skew matrices, whose signs are skew but for rounding."""
    signs = matrix_sign(generators.flatten(0, -3)).view_as(generators)
    return (signs - signs.mH) / 2

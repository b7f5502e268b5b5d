"""The Cayley step of a large square matrix, in 2⅓ matrix products.

The library's solver ran at half the speed of its products, and pivots needlessly: the identity
plus a skew matrix is safe to eliminate in order. So this is a block LU made of products alone.
"""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from geobis.kernels.cpu.simd import kernel
from geobis.kernels.rotations import INCREMENTS

BLOCK = 128


@kernel
def skew(
    first_task: int,
    last_task: int,
    product: Any,
    transposed: Any,
    spread: Any,
    lengths: Any,
    offset: float,
) -> None:
    """Turn rows of the products into rows of the generator, in place."""
    for task in range(first_task, last_task):
        index, i = task // spread.shape[1], task % spread.shape[1]
        row, column = product[index, i], transposed[index, i]
        spreads, others = spread[index], lengths[index]
        own_spread, own_length = np.float64(spreads[i]), np.float64(others[i])
        for j in range(len(row)):
            left, right = own_spread * others[j], own_length * spreads[j]
            row[j] = (row[j] - column[j]) / (np.sqrt(left * left + right * right) + offset)


def cayley_(point: Tensor, half: Tensor) -> None:
    """X ← 2(I + K)⁻¹X − X for one matrix, overwriting the skew `half`, which is K.

    The solution is kept as X plus a change, so that a tiny step keeps its low bits.
    """
    starts = range(0, len(point), BLOCK)
    solution, change = torch.empty_like(point), torch.empty_like(point)
    for top in starts:
        block, done, rest = slice(top, top + BLOCK), slice(top), slice(top + BLOCK, None)
        # For any A, half the Cayley increment of −2A is (I + A)⁻¹ − I.
        inverse = INCREMENTS["cayley"](-2 * half[block, block]) / 2
        half[block, rest] += inverse @ half[block, rest]
        half[rest, rest].addmm_(half[rest, block], half[block, rest], alpha=-1)
        change[block].addmm_(half[block, done], solution[done], beta=0, alpha=-1)
        change[block].addmm_(inverse, point[block] + change[block])
        torch.add(point[block], change[block], out=solution[block])
    for top in reversed(starts):
        block, rest = slice(top, top + BLOCK), slice(top + BLOCK, None)
        change[block].addmm_(half[block, rest], solution[rest], alpha=-1)
        torch.add(point[block], change[block], out=solution[block])
    point.add_(change, alpha=2)

"""The Cayley step of a large square matrix, in 2⅓ products, and one for each that it carries.

The library's solver ran at half the speed of its products, and pivots needlessly: the identity
plus a skew matrix is safe to eliminate in order. So this is a block LU made of products alone.
"""

from typing import Any

import torch
from torch import Tensor

from geobis.kernels.cpu.simd import hypot, kernel
from geobis.kernels.rotations import INCREMENTS

BLOCK = 128


@kernel
def skew(first_task: int, last_task: int, product: Any, transposed: Any, scales: Any) -> None:
    """Turn rows of the products into rows of the generator, in place."""
    for task in range(first_task, last_task):
        index, i = task // scales.shape[1], task % scales.shape[1]
        row, column = product[index, i], transposed[index, i]
        others = scales[index]
        own = scales[index, i]
        for j in range(len(row)):
            row[j] = (row[j] - column[j]) / hypot(own, others[j])


def factor_(half: Tensor) -> None:
    """Overwrite the skew K with the block LU of I + K. A diagonal block holds its inverse − I."""
    for top in range(0, len(half), BLOCK):
        block, rest = slice(top, top + BLOCK), slice(top + BLOCK, None)
        # For any A, half the Cayley increment of −2A is (I + A)⁻¹ − I.
        half[block, block] = INCREMENTS["cayley"](-2 * half[block, block]) / 2
        half[block, rest] += half[block, block] @ half[block, rest]
        half[rest, rest].addmm_(half[rest, block], half[block, rest], alpha=-1)


def cayley_(point: Tensor, factors: Tensor) -> None:
    """X ← 2(I + K)⁻¹X − X for one matrix, from what `factor_` left.

    The solution is kept as X plus a change, so that a tiny step keeps its low bits.
    """
    starts = range(0, len(point), BLOCK)
    solution, change = torch.empty_like(point), torch.empty_like(point)
    for top in starts:
        block, done = slice(top, top + BLOCK), slice(top)
        change[block].addmm_(factors[block, done], solution[done], beta=0, alpha=-1)
        change[block].addmm_(factors[block, block], point[block] + change[block])
        torch.add(point[block], change[block], out=solution[block])
    for top in reversed(starts):
        block, rest = slice(top, top + BLOCK), slice(top + BLOCK, None)
        change[block].addmm_(factors[block, rest], solution[rest], alpha=-1)
        torch.add(point[block], change[block], out=solution[block])
    point.add_(change, alpha=2)

"""The whole default step for many orthogonal matrices of one shape, in two launches.

For small matrices, the Python around each tensor operation costs more than the arithmetic. So the
kernels here take addresses, and also do Adam's second moment and the draw's random numbers.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from geobis.kernels.cpu.cells import rotate_in_parallel
from geobis.kernels.cpu.sampling import random_bits
from geobis.kernels.cpu.simd import advance, kernel, pointer


class Job(NamedTuple):
    """One parameter: its step count, the key of its draw, and where its tensors start.

    `sizes` are the gradient's row sizes, and `roots` Adam's running ones. An absent tensor is 0.
    """

    step: int
    key: int
    point: int
    momentum: int
    gradient: int
    sizes: int = 0
    roots: int = 0
    pace: int = 0


class Rates(NamedTuple):
    """Hyperparameters. `eps` is zero for SGD."""

    step_size: float
    decay: float
    gain: float
    second_decay: float
    eps: float


def is_addressable(tensor: Any, entries: int, dtype: torch.dtype) -> bool:
    """Whether a kernel can take this tensor as so many consecutive numbers."""
    return (
        # Wrappers such as DTensor have no memory of their own.
        getattr(type(tensor), "__torch_dispatch__", None) is Tensor.__torch_dispatch__
        and tensor.dtype is dtype
        and tensor.is_cpu
        and tensor.layout is torch.strided
        and tensor.is_contiguous()
        and tensor.numel() == entries
    )


@kernel
def _prepare(table: Any, rates: Any, width: int, addresses: Any, numbers: Any, spread: Any) -> None:
    """Update the second moments, and lay out the cell kernel's tables."""
    step_size, decay, gain, second_decay, eps = rates
    count, height = len(spread) // len(table), spread.shape[1]
    # A square matrix has a root for each row, and any other one root in all.
    kept = height if height == width else 1
    for index in range(len(spread)):
        matrix = index % count
        steps, _, point, momentum, gradient, all_sizes, all_roots, paces = table[index // count]
        shift = matrix * height * width * spread.itemsize
        addresses[index, 0], addresses[index, 1] = point + shift, momentum + shift
        # Without momentum the gradient stands in for it, and is only read.
        addresses[index, 2] = 0 if momentum == gradient else gradient + shift
        first, second = 1 - decay**steps, np.sqrt(1 - second_decay**steps)
        numbers[index, 0], numbers[index, 1] = step_size, eps * first if eps else 2.0
        numbers[index, 2], numbers[index, 3] = decay, gain
        numbers[index, 4] = pointer(paces, spread)[matrix] if paces else 1.0
        numbers[index, 5] = first / (1 - decay ** max(steps - 1, 1))
        if not eps:
            continue
        sizes = advance(pointer(all_sizes, spread), matrix * height)
        roots = advance(pointer(all_roots, spread), matrix * kept)
        for slot in range(kept):
            squares = 0.0
            for row in range(slot, slot + height // kept):
                squares += np.float64(sizes[row]) ** 2
            past = second_decay * np.float64(roots[slot]) ** 2
            roots[slot] = np.sqrt(past + (1 - second_decay) * squares * kept / height)
        factor = first / second * np.sqrt((1 + width / height) / 2)
        for row in range(height):
            spread[index, row] = roots[min(row, kept - 1)] * factor


def step(
    jobs: Sequence[Job], shape: tuple[int, int, int], dtype: torch.dtype, cells: int, rates: Rates
) -> None:
    """Step tall or square matrices of this shape, whose tensors the caller knows addressable."""
    count, height, width = shape
    matrices = len(jobs) * count
    addresses, numbers = np.empty((matrices, 3), np.int64), np.empty((matrices, 6))
    spread = np.zeros((matrices, height), f"f{dtype.itemsize}")
    _prepare(np.array(jobs), tuple(rates), width, addresses, numbers, spread)
    order = np.empty((matrices, height), np.int64)
    if cells == 1:
        order[:] = np.arange(height)
    else:
        for job, bits in zip(jobs, order.reshape(len(jobs), -1), strict=True):
            random_bits(job.key, bits)
        order = order.argsort()
    lengths = np.empty_like(spread)
    lengths.fill(1)
    rotate_in_parallel(addresses, numbers, order, spread, lengths, cells, width)

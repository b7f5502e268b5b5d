"""The whole default step for many matrices of one shape, in a few launches.

For small matrices, the Python around each tensor operation costs more than the arithmetic. So the
kernels here take addresses, and also do Adam's second moment and the draw's random numbers.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from geobis.kernels.cpu.cells import rotate_in_parallel
from geobis.kernels.cpu.rows import measure_in_parallel, transpose_in_parallel
from geobis.kernels.cpu.sampling import random_bits
from geobis.kernels.cpu.simd import advance, kernel, pointer

# The entries that one thread transposes, rotates and transposes back while they are in its cache.
CACHED_ENTRIES = 2**19


class Form(NamedTuple):
    """What the jobs of one launch have in common. `shape` speaks of the turned matrices."""

    shape: tuple[int, int, int]
    dtype: torch.dtype
    cells: int
    #: Otherwise the rows may have any length, which Adam's divisor takes in.
    orthogonal: bool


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
def _prepare(
    table: Any, rates: Any, width: int, orthogonal: bool, addresses: Any, numbers: Any, spread: Any
) -> None:
    """Update the second moments, and lay out the cell kernel's tables."""
    step_size, decay, gain, second_decay, eps = rates
    count, height = len(spread) // len(table), spread.shape[1]
    # A thin orthogonal matrix has one root in all, and any other a root for each row.
    kept = 1 if orthogonal and height != width else height
    # An isospectral matrix's lengths come as root mean squares, so the rest of them goes here.
    stretch = np.sqrt((1 + width / height) / 2 if orthogonal else width)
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
        factor = first / second * stretch
        for row in range(height):
            spread[index, row] = roots[min(row, kept - 1)] * factor


def step(jobs: Sequence[Job], form: Form, rates: Rates) -> None:
    """Step matrices whose tensors the caller knows addressable."""
    (count, height, width), dtype, cells, orthogonal = form
    matrices = len(jobs) * count
    addresses, numbers = np.empty((matrices, 3), np.int64), np.empty((matrices, 6))
    spread = np.zeros((matrices, height), f"f{dtype.itemsize}")
    _prepare(np.array(jobs), tuple(rates), width, orthogonal, addresses, numbers, spread)
    order = np.empty((matrices, height), np.int64)
    if cells == 1:
        order[:] = np.arange(height)
    else:
        for job, bits in zip(jobs, order.reshape(len(jobs), -1), strict=True):
            random_bits(job.key, bits)
        order = order.argsort()
    lengths = np.empty_like(spread)
    if orthogonal or not rates.eps:
        lengths.fill(1)
    else:
        measure_in_parallel(addresses[:, 0], width, lengths)
    rotate_in_parallel(addresses, numbers, order, spread, lengths, cells, width)


def step_transposed(jobs: Sequence[Job], form: Form, rates: Rates) -> None:
    """The same, for weights and gradients that are stored transposed. `Job.sizes` is not read.

    A few at a time pass through one scratch, which stays in cache. Fresh copies of each would cost
    as much again in page faults and launches.
    """
    count, height, width = form.shape
    together = torch.get_num_threads() * (CACHED_ENTRIES // (count * height * width))
    together = min(max(together, 1), len(jobs))
    # PyTorch aligns to cache lines, and NumPy does not.
    scratch = torch.empty(2, together * count, height, width, dtype=form.dtype, device="cpu")
    copies = starts(scratch.numpy()).reshape(2, -1)
    sizes = like = np.empty((together * count, height), f"f{form.dtype.itemsize}")
    shifts = copies[0, :count] - copies[0, 0]
    for begin in range(0, len(jobs), together):
        some = jobs[begin : begin + together]
        points = np.add.outer([job.point for job in some], shifts).ravel()
        gradients = np.add.outer([job.gradient for job in some], shifts).ravel()
        point_copies, gradient_copies = copies[:, : len(points)]
        transpose_in_parallel(gradients, gradient_copies, width, height, like)
        if rates.eps:
            measure_in_parallel(gradient_copies, width, sizes[: len(points)])
        transpose_in_parallel(points, point_copies, width, height, like)
        turned = [
            job._replace(
                point=point_copies[first],
                momentum=gradient_copies[first] if job.momentum == job.gradient else job.momentum,
                gradient=gradient_copies[first],
                sizes=sizes[first].ctypes.data,
            )
            for job, first in zip(some, range(0, len(points), count), strict=True)
        ]
        step(turned, form, rates)
        transpose_in_parallel(point_copies, points, height, width, like)


def starts(matrices: np.ndarray) -> np.ndarray:
    """The address of each matrix of a contiguous batch."""
    size = matrices.itemsize * matrices.shape[-2] * matrices.shape[-1]
    return np.arange(0, matrices.nbytes, size) + matrices.ctypes.data

"""Probes: a few vectors z for which the mean of zzᵀ is the identity.

The mean square of a row's products with them estimates its squared norm, so a d×d matrix can be
measured without being formed. The probes depend on the step count alone. So every seed and design
sees the same estimates, and a draw is independent of those estimates, as an unbiased step needs.
"""

import math

import torch
from torch import Tensor

from geobis.kernels import backend
from geobis.kernels.transfers import lasting

#: The number of a step. Inside a CUDA graph it is a tensor on the device.
Count = int | Tensor

# The estimates are averaged over the steps, so a step needs few probes. The first steps have no
# average yet, so step t takes about `AT_THE_START` / t.
FEWEST = 4
AT_THE_START = 32
# Up to this length the axes serve as probes, which makes the estimate exact.
LONGEST_EXACT = 16
# Each probe is a window on one fixed pseudo-random sequence. The probes repeat after this many
# steps.
PERIOD = 1021


def probes(length: int, step: Count, like: Tensor, deviation: float = 1.0) -> Tensor:
    """This step's probes, as the rows of a matrix. Their number is a multiple of four."""
    count = FEWEST if isinstance(step, Tensor) else FEWEST * -(-AT_THE_START // (FEWEST * step))
    # Make the sequence even if it is unused, so that it is never first made inside a CUDA graph.
    sequence = _sequence(length, like.dtype.to_real(), like.device, deviation)
    if length <= max(count, LONGEST_EXACT):
        return _axes(length, sequence.dtype, like.device, deviation)
    start = step % PERIOD * AT_THE_START
    if isinstance(start, Tensor):
        return sequence.unfold(0, length, 1)[start.long() + torch.arange(count, device=like.device)]
    return sequence.as_strided((count, length), (1, 1), start)


@lasting
def _axes(length: int, dtype: torch.dtype, device: torch.device, deviation: float) -> Tensor:
    count = length + -length % FEWEST
    return torch.eye(count, length, dtype=dtype, device=device) * (math.sqrt(count) * deviation)


@lasting
def _sequence(length: int, dtype: torch.dtype, device: torch.device, deviation: float) -> Tensor:
    # The entries are uniform. Random signs would now and then cancel a sparse row exactly.
    like = torch.empty(0, dtype=dtype, device=device)
    bits = backend(like).random_bits(0, length + PERIOD * AT_THE_START, like)
    return (bits.to(dtype) * 2.0**-52 - 1) * (math.sqrt(3) * deviation)

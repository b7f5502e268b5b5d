"""An RNN's passes through time.

Sequences do not meet, so a thread takes its own through all the steps with no barrier. The weight
is packed once, where a library's product would pack it again at every step.
"""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from geobis.kernels.cpu.simd import (
    STRIP_BYTES,
    advance,
    fused,
    kernel,
    load_strip,
    part,
    splat_strip,
    start,
    store_until,
    strip_lanes,
)

#: A task is this many sequences, whose strips of sums fill the registers.
GROUP = 4


def packed(matrix: Tensor) -> np.ndarray:
    """The matrix in panels, one strip wide, of shape (panels, rows, lanes)."""
    lanes = STRIP_BYTES // matrix.itemsize
    padded = torch.nn.functional.pad(matrix, (0, -matrix.shape[1] % lanes))
    return padded.unflatten(1, (-1, lanes)).transpose(0, 1).contiguous().numpy()


@part
def _multiply(left: Any, panels: Any, result: Any, first: int, last: int, width: int) -> None:
    """result[first:last, :width] ← left[first:last] @ the packed matrix."""
    depth = panels.shape[1]
    lanes = strip_lanes(start(panels))
    for panel in range(len(panels)):
        right = advance(start(panels), panel * depth * lanes)
        for top in range(first, last, GROUP):
            # A group that is not full repeats its last row.
            rows = top, min(top + 1, last - 1), min(top + 2, last - 1), min(top + 3, last - 1)
            a = b = c = d = splat_strip(right, 0)
            for inner in range(depth):
                strip = load_strip(right, inner * lanes)
                at = np.uintp(inner)
                a = fused(splat_strip(right, left[np.uintp(rows[0]), at]), strip, a)
                b = fused(splat_strip(right, left[np.uintp(rows[1]), at]), strip, b)
                c = fused(splat_strip(right, left[np.uintp(rows[2]), at]), strip, c)
                d = fused(splat_strip(right, left[np.uintp(rows[3]), at]), strip, d)
            stride = result.shape[1]
            store_until(advance(start(result), rows[0] * stride), panel * lanes, width, a)
            store_until(advance(start(result), rows[1] * stride), panel * lanes, width, b)
            store_until(advance(start(result), rows[2] * stride), panel * lanes, width, c)
            store_until(advance(start(result), rows[3] * stride), panel * lanes, width, d)


@kernel
def advance_states(
    first_task: int, last_task: int, tape: Any, panels: Any, bias: Any, signed: bool
) -> None:
    first = GROUP * first_task
    last = min(GROUP * last_task, tape.shape[1])
    zero = bias.dtype.type(0)
    for time in range(1, len(tape)):
        states = tape[time]
        _multiply(tape[time - 1], panels, states, first, last, len(bias))
        for row in range(np.uintp(first), np.uintp(last)):
            for unit in range(len(bias)):
                total = states[row, unit]
                size = (abs(total) if signed else total) + bias[unit]
                # Written so that a NaN stays one.
                size = zero if size <= 0 or (signed and total == 0) else size
                states[row, unit] = -size if signed and total < 0 else size


@kernel
def retrace_states(
    first_task: int,
    last_task: int,
    tape: Any,
    panels: Any,
    upstream: Any,
    errors: Any,
    bias_gradients: Any,
) -> None:
    steps, batch, hidden = errors.shape
    first = GROUP * first_task
    last = min(GROUP * last_task, batch)
    zero = errors.dtype.type(0)
    errors[steps - 1, first:last] = 0
    for back in range(1, steps + 1):
        error = errors[steps - back]
        states = tape[steps - back + 1]
        if back > 1:
            _multiply(errors[steps - back + 1], panels, error, first, last, hidden)
        for row in range(np.uintp(first), np.uintp(last)):
            if back <= len(upstream):
                entering = upstream[len(upstream) - back]
                for unit in range(hidden):
                    error[row, unit] += entering[row, unit]
            for unit in range(hidden):
                state = states[row, unit]
                arriving = error[row, unit]
                passed = zero if state == 0 else arriving
                error[row, unit] = passed
                bias_gradients[row, unit] += -passed if state < 0 else passed

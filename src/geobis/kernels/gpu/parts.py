"""How operands reach a kernel, so that it is compiled for their kind and not for their number.

Triton compiles anew for each type of argument, for an integer that is 1 or a multiple of 16, and
for a pointer's alignment. So a stack is a table of addresses, a number has one form whether it is
on the host or on the device, and a flag is never absent.
"""

import inspect
from collections.abc import Callable
from functools import lru_cache
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from geobis.kernels.matrices import ALIGNMENT, Matrices
from geobis.kernels.operands import Direction
from geobis.kernels.transfers import current_stream, is_capturing, lasting, upload


def kernel(*specialised: str) -> Callable[[Any], Any]:
    """`triton.jit`, where only these arguments' alignment is worth a compile."""

    def jit(function: Any) -> Any:
        names = inspect.signature(function).parameters
        plain = [name for name in names if name.islower() and name not in specialised]
        return triton.jit(function, do_not_specialize=plain)

    return jit


@lasting
def constant(values: Any, dtype: torch.dtype, device: torch.device) -> Tensor:
    """Some numbers on a device. Only read them."""
    return torch.tensor(values, dtype=dtype, device=device)


# The allocator hands out the same addresses step after step, so gradients are mostly found too.
@lru_cache(maxsize=4096)
def _remembered(numbers: tuple[int, ...], device: torch.device, stream: object) -> Tensor:
    return upload(numbers, device)


def stack_of(matrices: Matrices) -> tuple[Tensor, Tensor, Any]:
    """One part; the matrices in a part, and each part's distance from that one; their alignment."""
    parts, anchor = matrices.parts, matrices.least_aligned
    start = anchor.data_ptr()
    if len(parts) == 1:
        table = constant((2**62, 0), torch.int64, anchor.device)
    else:
        numbers = matrices.count // len(parts), *(part.data_ptr() - start for part in parts)
        if is_capturing():
            table = upload(numbers, anchor.device)
        else:
            table = _remembered(numbers, anchor.device, current_stream(anchor.device))
    return anchor, table, tl.constexpr(start % ALIGNMENT == 0)


@triton.jit
def locate(stack: tl.tuple, matrix: tl.tensor, height: tl.tensor, width: tl.tensor) -> tl.tensor:
    """Where one of a stack's matrices starts."""
    each = tl.load(stack[1])
    # By way of an integer, since a compiler may assume that a pointer stays within its tensor.
    start = (stack[0].to(tl.int64) + tl.load(stack[1] + 1 + matrix // each)).to(stack[0].dtype)
    if stack[2]:
        start = tl.multiple_of(start, 16)
    return start + matrix % each * height * width


def number_of(value: float | Tensor, like: Matrices, factor: float = 1.0) -> tuple[Any, ...]:
    """factor·value, as values for the matrices, their factor, and an offset."""
    if not isinstance(value, Tensor):
        return constant(0.0, torch.float32, like.like.device), 0.0, float(factor * value)
    values = value.expand(like.count).float().contiguous()
    return values.clone() if values.data_ptr() % ALIGNMENT else values, float(factor), 0.0


def weights_of(direction: Direction, name: str) -> tuple[Any, ...]:
    """The two numbers of the direction's mix of this name."""
    mix = getattr(direction, name)
    like = direction.gradient
    ends = [] if mix.other is None or mix.shares is None else [*mix[:2], *mix.other[:2]]
    if not ends or any(isinstance(end, Tensor) for end in ends):
        return tuple(number_of(weight, like) for weight in mix.weights())
    pairs = zip(ends[:2], ends[2:], strict=True)
    return tuple((*number_of(mix.shares, like, a - b)[:2], float(b)) for a, b in pairs)


@triton.jit
def own(number: tl.tuple, matrix: tl.tensor) -> tl.tensor:
    """One matrix's value of a number."""
    return number[2] + number[1] * tl.load(number[0] + matrix, mask=number[1] != 0, other=0.0)


def flag_of(healthy: Tensor | None, like: Matrices) -> Tensor:
    """The flag, or one that is set."""
    return constant(True, torch.bool, like.like.device) if healthy is None else healthy


@triton.jit
def tile(
    rows: tl.tensor,
    columns: tl.tensor,
    height: tl.tensor,
    width: tl.tensor,
    TRANSPOSED: tl.constexpr,
) -> tl.tensor:
    """The offsets of these rows' entries in these columns."""
    if TRANSPOSED:
        return rows[:, None] + columns[None, :].to(tl.int64) * height
    return rows[:, None].to(tl.int64) * width + columns[None, :]

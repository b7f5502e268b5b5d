"""How one launch reaches many parameters: each part of a stack is an argument of the kernel.

A table of addresses would need a copy from the host at each step, which a CUDA graph cannot replay.
"""

import triton
import triton.language as tl


@triton.jit
def locate(parts: tl.tuple, matrix: tl.tensor, count: tl.tensor, entries: tl.tensor) -> tl.tensor:
    """Where one of a stack's `count` matrices starts."""
    each, start = count // len(parts), parts[0]
    for index in tl.static_range(1, len(parts)):
        if matrix // each == index:
            start = parts[index]
    return start + (matrix % each).to(tl.int64) * entries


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

"""Single passes over the rows of matrices."""

import triton
import triton.language as tl
from torch import Tensor

SPAN = 1024


@triton.jit
def measure_row(rows: tl.tensor, sizes: tl.tensor, width: tl.tensor, SPAN: tl.constexpr) -> None:
    """The root mean square of one row. In float64 no float32 square overflows."""
    row = tl.program_id(0).to(tl.int64)
    squares = tl.zeros((SPAN,), tl.float64)
    for left in range(0, width, SPAN):
        columns = left + tl.arange(0, SPAN)
        values = tl.load(rows + row * width + columns, mask=columns < width, other=0.0)
        squares += values.to(tl.float64) * values.to(tl.float64)
    tl.store(sizes + row, tl.sqrt(tl.sum(squares) / width).to(tl.float32))


def row_sizes(matrices: Tensor) -> Tensor:
    sizes, width = matrices.new_empty(matrices.shape[:-1]), matrices.shape[-1]
    span = min(SPAN, triton.next_power_of_2(width))
    measure_row[(sizes.numel(),)](matrices.contiguous(), sizes, width, span)
    return sizes

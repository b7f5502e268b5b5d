"""A call's *variant*: everything in its arguments that can make a fast kernel compile anew.

A variant is a tuple: the arguments of the method in `trials` that builds the kernel's trial input.
Two calls of one variant run the same machine code. A variant depends on neither the number of
matrices nor any tensor's values.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from geobis.kernels.matrices import ALIGNMENT, Matrices
from geobis.kernels.operands import LARGEST_SMALL_CELL, CellStep, Direction

Variant = tuple[Any, ...]
# All rows of this length or more compile alike, if they agree in being a multiple of 16.
LONGEST_ROW = 2048


class Form(NamedTuple):
    """How a stack is stored."""

    dtype: torch.dtype = torch.float32
    transposed: bool = False
    aligned: bool = True


def _form(stack: Matrices | None) -> Form | None:
    if stack is None:
        return None
    part = stack.least_aligned
    return Form(part.dtype, stack.transposed, part.data_ptr() % ALIGNMENT == 0)


def _form_of_tensor(tensor: Tensor) -> Form:
    copied = not tensor.is_contiguous()
    return Form(tensor.dtype, aligned=copied or tensor.data_ptr() % ALIGNMENT == 0)


def _width(columns: int) -> int:
    """A small width that compiles as `columns` does: 1, a multiple of 16, or neither."""
    return 1 if columns == 1 else 75 if columns % 16 else 80


def _power_of_two(size: int) -> int:
    return 1 << (size - 1).bit_length()


def _row_length(columns: int) -> int:
    """Like `_width`, but the result also rounds up to the same power of two as `columns`."""
    length = min(_power_of_two(columns), LONGEST_ROW)
    return length - 1 if columns % 16 and length > 2 else length


def _cell_size(rows: int, cells: int) -> int:
    return min(max(_power_of_two(-(-rows // cells)), 16), 2 * LARGEST_SMALL_CELL)


def _type(numbers: Tensor | None) -> torch.dtype | None:
    return None if numbers is None else numbers.dtype


def _combine(
    targets: Matrices,
    keep: Tensor,
    sources: Matrices | None = None,
    gain: Tensor | None = None,
    healthy: Tensor | None = None,
) -> Variant:
    return _width(targets.columns), _form(targets), keep.dtype, _form(sources), _type(gain)


def _mix(
    direction: Direction, points: Matrices | None = None, along: Tensor | None = None
) -> Variant:
    forms = map(_form, (direction.gradient, direction.momentum, points))
    return _width(direction.gradient.stored.columns), *forms, _type(along)


def _probe_generators(
    points: Matrices,
    vectors: Matrices,
    probes: Tensor,
    over_rows: object = None,
    over_columns: object = None,
) -> Variant:
    return _width(points.columns), _form(points), _form(vectors), over_columns is not None


def _turn_cells(step: CellStep) -> Variant:
    points, direction = step.points, step.direction
    others = tuple(_form(each) for each in direction.carried if each is not direction.momentum)
    sizes = _width(points.columns), _cell_size(points.rows, step.cells)
    forms = map(_form, (points, direction.gradient, direction.momentum))
    return *sizes, step.signed, *forms, others, step.scales.dtype


def _cells_of(stack: Tensor, cells: int) -> Variant:
    return _width(stack.shape[2]), _cell_size(stack.shape[1], cells), _form_of_tensor(stack)


def _types(*arguments: object, **_: object) -> Variant:
    return tuple(each.dtype for each in arguments if isinstance(each, Tensor))


#: For each kernel that may have a fast version, the function that gives a call's variant.
VARIANTS: dict[str, Callable[..., Variant]] = {
    "row_sizes": lambda stack: (_row_length(stack.shape[-1]), _form_of_tensor(stack)),
    "row_products": lambda left, right: (_row_length(left.columns), _form(left), _form(right)),
    "combine": _combine,
    "adopt": lambda masters, halves: (_width(masters.columns), _form(masters), _form(halves)),
    "mix": _mix,
    "probe_generators": _probe_generators,
    "turn_cells": _turn_cells,
    "sign_cells": lambda vectors, order, cells: _cells_of(vectors, cells),
    "pair_scores": _types,
    "proxy_scores": _types,
    "pair_products": lambda *_: (),
    "rotate_pairs": lambda *_: (),
    "random_bits": lambda *_: (),
    "random_orders": lambda *_: (),
    "water_level": _types,
    "draw_independently": _types,
}

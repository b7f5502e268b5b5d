"""Triton kernels for float32 on CUDA. `geobis.kernels.reference` says what each one computes."""

from collections.abc import Callable
from functools import wraps
from typing import ParamSpec, TypeVar

import torch
from torch import Tensor

from geobis.kernels import reference
from geobis.kernels.gpu import cells, givens, probes, rows, sampling
from geobis.kernels.matrices import Matrices
from geobis.kernels.operands import LARGEST_SMALL_CELL, CellStep, Direction

ASYNCHRONOUS = True

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")


def _on_its_device(launcher: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """Triton launches on the current device, whichever one holds the tensors."""

    @wraps(launcher)
    def launch(*arguments: Arguments.args, **keywords: Arguments.kwargs) -> Result:
        first = next(part for part in arguments if isinstance(part, Tensor | Matrices))
        with torch.cuda.device_of(first if isinstance(first, Tensor) else first.like):
            return launcher(*arguments, **keywords)

    return launch


transpose = reference.transpose
peaks = reference.peaks
mix_in_frame = reference.mix_in_frame
frame_sizes = reference.frame_sizes
move_rows = reference.move_rows
advance_states = reference.advance_states
retrace_states = reference.retrace_states
probe_generators = _on_its_device(probes.probe_generators)
combine = _on_its_device(rows.combine)
row_products = _on_its_device(rows.row_products)
adopt = _on_its_device(rows.adopt)
row_sizes = _on_its_device(rows.row_sizes)
pair_scores = _on_its_device(givens.pair_scores)
proxy_scores = _on_its_device(givens.proxy_scores)
pair_products = _on_its_device(givens.pair_products)
rotate_pairs = _on_its_device(givens.rotate_pairs)
random_bits = _on_its_device(sampling.random_bits)
random_orders = _on_its_device(sampling.random_orders)
water_level = _on_its_device(sampling.water_level)
draw_independently = _on_its_device(sampling.draw_independently)


def mix(
    direction: Direction, points: Matrices | None = None, along: Tensor | None = None
) -> Matrices:
    with torch.cuda.device_of(direction.gradient.like):
        return rows.mix(direction, points, along)


def turn_cells(step: CellStep) -> None:
    if step.retraction != "cayley" or step.cell_size > LARGEST_SMALL_CELL:
        reference.turn_cells(step)
        return
    with torch.cuda.device_of(step.points.like):
        cells.turn_cells(step)


@_on_its_device
def sign_cells(vectors: Tensor, order: Tensor, cell_count: int) -> None:
    small = vectors.shape[1] <= cell_count * cells.LARGEST_SIGNED_CELL
    (cells if small else reference).sign_cells(vectors, order, cell_count)

"""Triton kernels for float32 on CUDA. `geobis.kernels.reference` says what each one computes."""

from collections.abc import Callable
from functools import wraps
from typing import Any

import torch
from torch import Tensor

from geobis.kernels import reference
from geobis.kernels.gpu import cells as cell_kernels
from geobis.kernels.gpu import givens, rows, sampling
from geobis.kernels.operands import CellStep

ASYNCHRONOUS = True


def _on_its_device(launcher: Callable[..., Any]) -> Callable[..., Any]:
    """Triton launches on the current device, whichever one holds the tensors."""

    @wraps(launcher)
    def launch(*arguments: Any) -> Any:
        with torch.cuda.device_of(next(part for part in arguments if isinstance(part, Tensor))):
            return launcher(*arguments)

    return launch


transpose = reference.transpose
update_momentum = reference.update_momentum
row_sizes = _on_its_device(rows.row_sizes)
pair_scores = _on_its_device(givens.pair_scores)
proxy_scores = _on_its_device(givens.proxy_scores)
pair_products = _on_its_device(givens.pair_products)
rotate_pairs = _on_its_device(givens.rotate_pairs)
random_bits = _on_its_device(sampling.random_bits)
random_orders = _on_its_device(sampling.random_orders)
water_level = _on_its_device(sampling.water_level)
draw_independently = _on_its_device(sampling.draw_independently)


def step_cells(step: CellStep, cells: int, retraction: str) -> None:
    if retraction != "cayley" or -(-step.point.shape[1] // cells) > cell_kernels.LARGEST_CELL:
        reference.step_cells(step, cells, retraction)
        return
    with torch.cuda.device_of(step.point):
        cell_kernels.step_cells(step, cells)

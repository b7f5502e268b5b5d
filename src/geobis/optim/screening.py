"""Finding bad gradients before anything is changed."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from geobis.geometry.layout import is_sharded, local_part, working_type
from geobis.kernels import backend

# A gradient whose rows are larger than this would overflow float32 in the step's own sums.
LARGEST_GRADIENT = 1e30


class Screening(NamedTuple):
    """What the search found out about a step's gradients."""

    #: For each parameter, the root mean square of each row of its gradient.
    sizes: dict[Tensor, Tensor | None]
    #: A bound on all of those.
    peak: float
    #: A flag on the device, if the host has not waited to learn whether the gradients are good.
    healthy: Tensor | None


def free_width(parameter: Tensor) -> int:
    """A width at which to measure an unconstrained gradient: rows that are not too short."""
    row = math.prod(parameter.shape[1:])
    return row if row >= 64 else parameter.numel()


def _row_sizes(gradient: Tensor, width: int) -> Tensor:
    values = gradient.coalesce().values() if gradient.is_sparse else local_part(gradient)
    if not values.numel() or values.numel() % width:
        width = max(values.numel(), 1)
    rows = values.detach().resolve_conj().reshape(-1, width).to(working_type(values.dtype))
    return backend(rows).row_sizes(rows) if len(rows) else rows.real.new_zeros(1)


def screen(gradients: Sequence[Any], widths: Sequence[int]) -> tuple[list[Tensor | None], Tensor]:
    """The sizes of each gradient's rows of these widths, which Adam reuses, and the largest."""
    kernels = backend(gradients[0])
    if hasattr(kernels, "measure_together") and (
        found := kernels.measure_together(gradients, widths)
    ):
        return found
    sizes = [_row_sizes(gradient, width) for gradient, width in zip(gradients, widths, strict=True)]
    peaks = torch.stack([part.max().to(sizes[0].device) for part in sizes])
    meshes = dict.fromkeys(gradient.device_mesh for gradient in gradients if is_sharded(gradient))
    for mesh in meshes:
        # Every process must skip, or none. A maximum across processes may lose a NaN.
        peaks = peaks.nan_to_num(math.inf, math.inf)
        for group in mesh.get_all_groups():
            torch.distributed.all_reduce(peaks, torch.distributed.ReduceOp.MAX, group)
    whole = [None if is_sharded(g) else part for g, part in zip(gradients, sizes, strict=True)]
    return whole, peaks

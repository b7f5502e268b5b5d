"""Moving a weight onto its manifold before training, and saying what that loses."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from geobis.geometry.constraints import locate, project_but_padding
from geobis.kernels.precision import full_precision

# Independent entries of deviation σ give a largest singular value near σ(√m + √n). Training leaves
# a few directions that stand out from that.
FRESH_EDGE = 1.2


@torch.no_grad()
def loss_in_projecting(
    parameter: Tensor, manifold: str, shape: Sequence[int] | None, padding: int | None
) -> str | None:
    """What the user should know before this weight is projected; a `ValueError` if it cannot be."""
    geometry, layout = locate(parameter, {"manifold": manifold, "shape": shape})
    matrices = layout.read(parameter)
    if parameter.is_inference():
        raise ValueError("it was made in inference mode, so it cannot be projected. Exclude it.")
    if not matrices.isfinite().all():
        raise ValueError("it holds a NaN or an infinity. Initialise it first.")
    largest = matrices.abs().amax((1, 2), keepdim=True)
    if manifold == "poincare":
        return "rows outside the ball land on its rim, and hardly move. Start them near the origin"
    if manifold == "lorentz":
        return None
    empty = ~matrices.any(2) if geometry.rowwise else largest == 0
    if geometry.rowwise and padding is not None and layout.count == 1:
        empty[0, padding] = False
    if empty.any():
        raise ValueError(
            f"it has a {'row' if geometry.rowwise else 'matrix'} of zeros, to which no point of "
            f"manifold={manifold!r} is nearest. Initialise it at random, or exclude it."
        )
    with full_precision():
        scaled = (matrices / largest).cpu()
        edges = torch.linalg.matrix_norm(scaled) * (
            1 / math.sqrt(layout.rows) + 1 / math.sqrt(layout.columns)
        )
        if (torch.linalg.matrix_norm(scaled, 2) > FRESH_EDGE * edges).any():
            return (
                "this is no fresh random start, and projecting discards what it has learnt. To "
                "keep a pretrained weight and only rotate it, use isospectral"
            )
    return None


@torch.no_grad()
def project_start_(
    parameter: Tensor, manifold: str, shape: Sequence[int] | None, padded: bool
) -> None:
    """As `project_`. On the sphere, an embedding's padding row of zeros stays zero."""
    geometry, layout = locate(parameter, {"manifold": manifold, "shape": shape})
    with full_precision():
        matrices = layout.read(parameter)
        moved = project_but_padding(geometry, matrices) if padded else geometry.project(matrices)
        layout.write(parameter, moved)
        torch.autograd.graph.increment_version(parameter)

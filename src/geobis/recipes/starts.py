"""What moving a weight onto its manifold before training would lose."""

import torch
from torch import Tensor
from torch.linalg import matrix_norm

from geobis.constraints.constraint import Constraint
from geobis.kernels.precision import full_precision
from geobis.kernels.rotations import identity_like
from geobis.layout import Layout

# Independent entries of deviation σ give a largest singular value near σ(√m + √n). Training leaves
# a few directions that stand out from that.
FRESH_EDGE = 1.2


@torch.no_grad()
def loss_in_projecting(
    parameter: Tensor, manifold: str, constraint: Constraint, padding: int | None
) -> str | None:
    """What the user should know before this weight is projected; a `ValueError` if it cannot be."""
    if parameter.is_inference():
        raise ValueError("it was made in inference mode, so it cannot be projected. Exclude it.")
    losses = [_loss(parameter, manifold, constraint, each, padding) for each in constraint.layouts]
    return next(filter(None, losses), None)


def _loss(
    parameter: Tensor, manifold: str, constraint: Constraint, layout: Layout, padding: int | None
) -> str | None:
    matrices = layout.read(parameter)
    if not matrices.isfinite().all():
        raise ValueError("it holds a NaN or an infinity. Initialise it first.")
    rowwise = constraint.manifold.rowwise
    largest = matrices.abs().amax((1, 2), keepdim=True)
    if caution := constraint.manifold.caution(parameter.dtype):
        return caution
    if manifold == "rotation" and (matrices.mT @ matrices).allclose(
        identity_like(matrices), atol=1e-4
    ):
        raise ValueError(
            f"it is orthogonal, but no rotation. {constraint.manifold.advice(parameter.dtype)}"
        )
    if manifold == "lorentz":
        return None
    empty = ~matrices.any(2) if rowwise else largest == 0
    if rowwise and padding is not None and layout.rows > 1 and not layout.transposed:
        first = layout.part[1] if layout.part else 0
        empty &= (
            torch.arange(first, first + empty.numel(), device=empty.device).view_as(empty)
            != padding
        )
    if empty.any():
        raise ValueError(
            f"it has a {'row' if rowwise and layout.rows > 1 else 'matrix'} of zeros, to which "
            f"no point of manifold={manifold!r} is nearest. Initialise it at random, or exclude it."
        )
    if _stands_out(matrices / largest).any():
        return (
            "this is no fresh random start, and projecting discards what it has learnt. To keep a "
            "pretrained weight and only rotate it, use isospectral"
        )
    return None


def _stands_out(matrices: Tensor) -> Tensor:
    """Which have a larger singular value than random entries would give, by power iteration."""
    rows, columns = matrices.shape[-2:]
    vectors = torch.arange(1, columns + 1, device=matrices.device).square().sin()[:, None]
    vectors = vectors.to(matrices.dtype)
    with full_precision():
        for _ in range(20):
            vectors = matrices.mH @ (matrices @ vectors)
            vectors /= matrix_norm(vectors, keepdim=True)
        edges = matrices.abs().square().sum((-2, -1)).sqrt() * (rows**-0.5 + columns**-0.5)
        return matrix_norm(matrices @ vectors) > FRESH_EDGE * edges

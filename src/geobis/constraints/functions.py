"""Putting a user's tensor on a manifold, and measuring how far off it is."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from geobis.constraints.constraint import locate


def _check_unconstrained(options: Mapping[str, Any]) -> None:
    for key, value in options.items():
        if value is not None and value is not False:
            raise ValueError(f"{key} does not fit manifold='euclidean'. Leave it out.")


def constraint_error(
    tensor: Tensor,
    manifold: str = "orthogonal",
    shape: Sequence[int] | None = None,
    *,
    radius: float | str | None = None,
    gain: bool = False,
    split: int | Sequence[int] | None = None,
    dim: int | None = None,
    curvature: float | None = None,
    rank: int | None = None,
) -> float:
    """How far a tensor is from its manifold. NaN if the tensor holds one.

    For `"orthogonal"` and `"grassmann"` it is the largest entry of |XᵀX − I|, and for `"sphere"`
    the largest |‖x‖² − 1|. So it is for `"fixed-norm"`, with x a whole matrix over `radius`. For
    `"lorentz"` it is the largest |⟨x, x⟩ + 1| / x₀², and for `"poincare"` the largest ‖x‖² that is
    not below 1. A reflection adds 2 for `"rotation"`. For `"spd"` it is the asymmetry over the
    largest entry, or 1 if the matrix is not safely positive definite. For `"fixed-rank"` it is the
    first surplus singular value over the largest. For `"simplex"` it is the most by which a row's
    sum misses 1, or an entry is negative, and for `"doubly-stochastic"` a column's sum counts too.
    For the other manifolds it is 0. On the sphere, a table's only row of zeros does not count.

    It measures the matrix, not the layer. A convolution with orthonormal filters can stretch its
    input by as much as its kernel's size, unless the stride equals that size.

    Args:
        tensor: The weight.
        manifold: As for the optimizers.
        shape: How to view the tensor as matrices. Needed beyond two dimensions.
        radius: The tensor is divided by this first, or with `"start"` by its own scale.
        gain: Any scale is right, as with `radius="start"`.
        split: The rows are this many separate matrices, or matrices in these proportions.
        dim: The axis along which a table's vectors lie.
        curvature: A positive c, for a hyperbolic space of curvature −c.
        rank: For `"fixed-rank"`.

    Examples:
        >>> constraint_error(2 * torch.eye(3))
        3.0
        >>> constraint_error(2 * torch.eye(3), radius=2)
        0.0
    """
    options = {"radius": radius, "gain": gain, "split": split, "dim": dim}
    options |= {"curvature": curvature, "rank": rank}
    if manifold == "euclidean":
        _check_unconstrained(options)
        return math.nan if tensor.isnan().any() else 0.0
    constraint = locate(tensor, {"manifold": manifold, "shape": shape, **options})
    return constraint.violation(tensor)


@torch.no_grad()
def project_(
    tensor: Tensor,
    manifold: str = "orthogonal",
    shape: Sequence[int] | None = None,
    *,
    radius: float | str | None = None,
    gain: bool = False,
    split: int | Sequence[int] | None = None,
    dim: int | None = None,
    curvature: float | None = None,
    rank: int | None = None,
) -> Tensor:
    """Move a tensor to the nearest point on its manifold, in place, and return it.

    For `"lorentz"` it keeps the space coordinates and solves for the first, the time. For
    `"doubly-stochastic"` it cuts off negative entries, and scales the rows and the columns. On the
    sphere, a table's only row of zeros is taken for padding, and stays as it is.

    Args:
        tensor: The weight. It keeps its storage and strides.
        manifold: As for the optimizers.
        shape: How to view the tensor as matrices. Needed beyond two dimensions.
        radius: The scale of the result. `"start"` keeps the norm of each matrix, or of each vector.
        gain: Keep the norm too, unless `radius` is a number.
        split: The rows are this many separate matrices, or matrices in these proportions.
        dim: The axis along which a table's vectors lie.
        curvature: A positive c, for a hyperbolic space of curvature −c.
        rank: For `"fixed-rank"`.

    Examples:
        >>> constraint_error(project_(torch.randn(5, 3))) < 1e-6
        True
        >>> project_(torch.tensor([[3.0, 0.0], [4.0, 1.0]]), "sphere", dim=0, radius=2)
        tensor([[1.2000, 0.0000],
                [1.6000, 2.0000]])
    """
    options = {"radius": radius, "gain": gain, "split": split, "dim": dim}
    options |= {"curvature": curvature, "rank": rank}
    if manifold == "euclidean":
        _check_unconstrained(options)
        return tensor
    constraint = locate(tensor, {"manifold": manifold, "shape": shape, **options})
    if not all(layout.read(tensor).isfinite().all() for layout in constraint.layouts):
        raise ValueError("tensor holds a NaN or an infinity. Initialise it before projecting.")
    if radius not in (None, "start"):
        constraint = constraint._replace(radius=float(radius))
    constraint.project_(tensor, padded=True)
    return tensor

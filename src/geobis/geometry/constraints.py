"""Putting a user's tensor on a manifold, and measuring how far off it is."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from geobis.geometry.base import Geometry
from geobis.geometry.catalogue import GEOMETRIES, build_geometry
from geobis.geometry.layout import FLATTENED, HALF_TYPES, Layout, is_flattened, matrix_shape
from geobis.kernels.precision import full_precision
from geobis.kernels.reference import CHUNK

MANIFOLDS = (*GEOMETRIES, "euclidean")


def locate(tensor: Tensor, options: Mapping[str, Any]) -> tuple[Geometry, Layout]:
    """The geometry, and how it views this tensor, or a `ValueError` that says why it cannot."""
    manifold = options["manifold"]
    if manifold not in MANIFOLDS:
        raise ValueError(f"manifold={manifold!r} is unknown. Use one of {list(MANIFOLDS)}.")
    if is_flattened(tensor):
        raise ValueError(FLATTENED)
    if torch.nn.parameter.is_lazy(tensor):
        raise ValueError("it is lazy, and has no shape yet. Run one forward pass first.")
    if tensor.layout is not torch.strided:
        raise ValueError(
            f"a tensor of layout {tensor.layout} cannot be constrained. Make it dense."
        )
    geometry = build_geometry(options)
    if tensor.dtype not in geometry.dtypes:
        raise ValueError(
            f"manifold={manifold!r} does not take {tensor.dtype}. "
            f"Convert the tensor to one of {list(geometry.dtypes)}."
        )
    count, rows, columns = matrix_shape(tensor.shape, options["shape"], geometry.rowwise)
    return geometry, Layout(count, rows, columns, geometry.orientations(rows, columns)[0])


def _padding(matrices: Tensor) -> Tensor:
    """Marks a table's only row of zeros, as an embedding's padding row is. It gets no gradient."""
    empty = ~matrices.any(2, keepdim=True)
    return empty & (empty.sum() == 1) & (empty.numel() > 1)


def project_but_padding(geometry: Geometry, matrices: Tensor) -> Tensor:
    """The nearest points on the manifold, but for a padding row."""
    projected = geometry.project(matrices)
    return projected.masked_fill(_padding(matrices), 0) if geometry.takes_zero_row else projected


@torch.no_grad()
def violation(tensor: Tensor, manifold: str, shape: Sequence[int] | None, padded: bool) -> float:
    """As `constraint_error`, leaving out a padding row if the table may have one."""
    if manifold == "euclidean":
        return 0.0
    geometry, layout = locate(tensor, {"manifold": manifold, "shape": shape})
    with full_precision():
        matrices = layout.read(tensor)
        if not geometry.rowwise:
            return float(geometry.error(matrices))
        rows = matrices.flatten(0, 1)
        if padded and geometry.takes_zero_row and (padding := _padding(matrices).flatten()).any():
            rows = rows[~padding]
        chunks = rows.split(max(CHUNK // layout.columns, 1))
        return float(torch.stack([geometry.error(chunk) for chunk in chunks]).max())


def is_on_manifold(
    tensor: Tensor, manifold: str, shape: Sequence[int] | None, padded: bool = True
) -> bool:
    """Whether the tensor is as near as a careful construction in its type leaves it."""
    tolerance = 2 * torch.finfo(tensor.dtype).eps if tensor.dtype in HALF_TYPES else 1e-4
    return violation(tensor, manifold, shape, padded) <= tolerance


def constraint_error(
    tensor: Tensor, manifold: str = "orthogonal", shape: Sequence[int] | None = None
) -> float:
    """How far a tensor is from its manifold. NaN if the tensor holds one.

    For `"orthogonal"` and `"grassmann"` it is the largest entry of |XᵀX − I|, and for `"sphere"`
    the largest |‖x‖² − 1|. For `"lorentz"` it is the largest |⟨x, x⟩ + 1| / x₀², and for
    `"poincare"` the largest ‖x‖² that is not below 1. For the other manifolds it is 0.

    It measures the matrix, not the layer. A convolution with orthonormal filters can stretch its
    input by as much as its kernel's size, unless the stride equals that size.

    Args:
        tensor: The weight.
        manifold: As for the optimizers.
        shape: How to view the tensor as matrices. Needed beyond two dimensions.

    Examples:
        >>> constraint_error(2 * torch.eye(3))
        3.0
    """
    return violation(tensor, manifold, shape, padded=False)


@torch.no_grad()
def project_(
    tensor: Tensor, manifold: str = "orthogonal", shape: Sequence[int] | None = None
) -> Tensor:
    """Move a tensor to the nearest point on its manifold, in place, and return it.

    For `"lorentz"` it keeps the space coordinates and solves for the first, the time.

    Args:
        tensor: The weight. It keeps its storage and strides.
        manifold: As for the optimizers.
        shape: How to view the tensor as matrices. Needed beyond two dimensions.

    Examples:
        >>> constraint_error(project_(torch.randn(5, 3))) < 1e-6
        True
    """
    if manifold == "euclidean":
        return tensor
    geometry, layout = locate(tensor, {"manifold": manifold, "shape": shape})
    matrices = layout.read(tensor)
    if not matrices.isfinite().all():
        raise ValueError("tensor holds a NaN or an infinity. Initialise it before projecting.")
    with full_precision():
        layout.write(tensor, geometry.project(matrices))
        torch.autograd.graph.increment_version(tensor)
    return tensor

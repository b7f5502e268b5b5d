"""Putting a user's tensor on a manifold, and measuring how far off it is."""

import math
from collections.abc import Mapping, Sequence
from numbers import Real
from typing import Any, NamedTuple

import torch
from torch import Tensor

from geobis.geometry.base import Geometry
from geobis.geometry.catalogue import GEOMETRIES, build_geometry
from geobis.geometry.layout import FLATTENED, Layout, is_flattened
from geobis.geometry.views import views_of
from geobis.kernels import HALF_TYPES
from geobis.kernels.matrices import Matrices
from geobis.kernels.precision import full_precision
from geobis.kernels.reference import CHUNK

MANIFOLDS = (*GEOMETRIES, "euclidean")


class Constraint(NamedTuple):
    """What holds for one tensor: each of its views is a radius times a point of the geometry."""

    geometry: Geometry
    layouts: list[Layout]
    #: None if each point has its own.
    radius: float | None

    def _radii(self, matrices: Tensor) -> Tensor | float:
        if self.radius is not None:
            return self.radius
        return self.geometry.radii(Matrices.of(matrices))[..., None]

    @torch.no_grad()
    def project_(self, tensor: Tensor, padded: bool = False) -> None:
        """Move the tensor to the nearest point, but for a padding row if it may have one."""
        with full_precision():
            for layout in self.layouts:
                matrices = layout.read(tensor)
                # Hyperbolic space alone has a projection that depends on the scale.
                curved = "curvature" in self.geometry.scale_options
                moved = self.geometry.project(
                    matrices / self._radii(matrices) if curved else matrices
                )
                if self.radius != 1:
                    moved = moved * self._radii(matrices)
                if padded and self.geometry.takes_zero_row:
                    moved = moved.masked_fill(_padding(matrices), 0)
                layout.write(tensor, moved)
            torch.autograd.graph.increment_version(tensor)

    @torch.no_grad()
    def violation(self, tensor: Tensor, padded: bool = True) -> float:
        """As `constraint_error`, leaving out a padding row if the table may have one."""
        with full_precision():
            errors = [self._error(layout.read(tensor), padded) for layout in self.layouts]
            return float(torch.stack(errors).max())

    def _error(self, matrices: Tensor, padded: bool) -> Tensor:
        geometry = self.geometry
        if self.radius != 1:
            matrices = matrices / self._radii(matrices)
        if not geometry.rowwise:
            return geometry.error(matrices)
        rows = matrices.flatten(0, 1)
        if padded and geometry.takes_zero_row and (padding := _padding(matrices).flatten()).any():
            rows = rows[~padding]
        chunks = rows.split(max(CHUNK // rows.shape[1], 1))
        return torch.stack([geometry.error(chunk) for chunk in chunks]).max()

    def holds(self, tensor: Tensor, padded: bool = True) -> bool:
        """Whether the tensor is as near as a careful construction in its type leaves it."""
        return self.violation(tensor, padded) <= tolerance_of(tensor.dtype)


def tolerance_of(dtype: torch.dtype) -> float:
    """The largest constraint error that counts as rounding."""
    return 2 * torch.finfo(dtype).eps if dtype in HALF_TYPES else 1e-4


def locate(tensor: Tensor, options: Mapping[str, Any]) -> Constraint:
    """The constraint that these options put on a tensor, or a `ValueError` that says why not."""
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
    if options.get("rank") is not None and manifold != "fixed-rank":
        raise ValueError(f"rank does not fit manifold={manifold!r}. Use manifold='fixed-rank'.")
    geometry = build_geometry(options)
    if tensor.dtype not in geometry.dtypes:
        raise ValueError(
            f"manifold={manifold!r} does not take {tensor.dtype}. "
            f"Convert the tensor to one of {list(geometry.dtypes)}."
        )
    if geometry.flattens:
        layouts = matrix_views(tensor, options)
    else:
        layouts = views_of(tensor.shape, options, geometry.rowwise)
    turned = [geometry.passes(layout)[0] for layout in layouts]
    return Constraint(geometry, turned, radius_of(geometry, options))


def matrix_views(tensor: Tensor, options: Mapping[str, Any]) -> list[Layout]:
    """The matrices that each have a fixed norm. Three axes are a stack of them, as of experts."""
    if tensor.ndim == 3 and options["shape"] is None:
        options = {**options, "shape": tensor.shape}
    return views_of(tensor.shape, options, vectors=False)


def _is_positive(value: Any) -> bool:
    return isinstance(value, Real) and not isinstance(value, bool) and 0 < float(value) < math.inf


def radius_of(geometry: Geometry, options: Mapping[str, Any]) -> float | None:
    """The weight's scale against a point's, or None if each has its own."""
    radius, gain, curvature = map(options.get, ("radius", "gain", "curvature"))
    if curvature is not None and not _is_positive(curvature):
        raise ValueError(
            f"curvature={curvature!r} is not valid. Give a positive number c, for curvature −c."
        )
    if gain not in (None, False, True):
        raise ValueError(f"gain={gain!r} is not valid. Give True or False; a number is a radius.")
    if not (_is_positive(radius) or radius in (None, "start")):
        raise ValueError(f"radius={radius!r} is not valid. Give a positive number, or 'start'.")
    for name, value in (("radius", radius), ("gain", gain), ("curvature", curvature)):
        if value and name not in geometry.scale_options:
            fitting = [key for key, kind in GEOMETRIES.items() if name in kind.scale_options]
            raise ValueError(
                f"{name} does not fit manifold={options['manifold']!r}. Leave it out, or use one "
                f"of {fitting}."
            )
    if (size := options.get("grow_to")) is not None and (
        not _is_positive(size) or radius not in (None, "start")
    ):
        raise ValueError(f"grow_to={size!r} is not valid. Give a positive number, and no radius.")
    if curvature:
        return float(curvature) ** -0.5
    own = gain or radius == "start" or (geometry.flattens and radius is None)
    return None if own else float(radius or 1)


def _padding(matrices: Tensor) -> Tensor:
    """Marks a table's only row of zeros, as an embedding's padding row is. It gets no gradient."""
    empty = ~matrices.any(2, keepdim=True)
    return empty & (empty.sum() == 1) & (empty.numel() > 1)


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
    sum misses 1, or an entry is negative. For the other manifolds it is 0.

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
    if manifold == "euclidean":
        return 0.0
    options = {"radius": radius, "gain": gain, "split": split, "dim": dim}
    options |= {"curvature": curvature, "rank": rank}
    constraint = locate(tensor, {"manifold": manifold, "shape": shape, **options})
    return constraint.violation(tensor, padded=False)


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

    For `"lorentz"` it keeps the space coordinates and solves for the first, the time.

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
    if manifold == "euclidean":
        return tensor
    options = {"radius": radius, "gain": gain, "split": split, "dim": dim}
    options |= {"curvature": curvature, "rank": rank}
    constraint = locate(tensor, {"manifold": manifold, "shape": shape, **options})
    if not all(layout.read(tensor).isfinite().all() for layout in constraint.layouts):
        raise ValueError("tensor holds a NaN or an infinity. Initialise it before projecting.")
    if radius not in (None, "start"):
        constraint = constraint._replace(radius=float(radius))
    constraint.project_(tensor)
    return tensor

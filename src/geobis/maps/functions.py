"""The public maps: a user's points and options, brought to the form that a manifold's maps take."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from geobis.constraints.constraint import radius_of
from geobis.kernels.widths import widen
from geobis.manifolds import MANIFOLDS, build_manifold
from geobis.manifolds.base import Manifold
from geobis.maps.means import frechet_mean
from geobis.maps.pieces import in_pieces
from geobis.numerics.refusals import refuse


class _Form(NamedTuple):
    """How the user holds the maps' points: at radius 1, in float64, along the last axes."""

    manifold: Manifold
    radius: Tensor | float
    dim: int
    dtype: torch.dtype
    #: The axes of one point.
    axes: int

    def restore(self, found: Tensor) -> Tensor:
        if self.dtype.is_complex and self.axes == 1:
            found = torch.complex(*found.chunk(2, -1))
        return (found * self.radius).movedim(-1, self.dim).to(self.dtype)

    def restore_point(self, found: Tensor) -> Tensor:
        return self.restore(self.manifold.before_rounding(found, self.dtype))


def _radius(space: Manifold, options: dict[str, Any]) -> Tensor | float:
    if isinstance(curvature := options["curvature"], Tensor):
        radius_of(space, options | {"curvature": 1.0})
        if curvature.numel() != 1:
            raise ValueError(f"curvature has shape {tuple(curvature.shape)}. Give one number.")
        refuse(~(curvature > 0), "curvature is not positive. Learn it through exp or softplus.")
        return widen(curvature).reshape(()).rsqrt()
    if (radius := radius_of(space, options)) is None:
        raise ValueError("radius='start' is for training. Give a number.")
    return radius


def _prepared(
    given: dict[str, Tensor], manifold: str, dim: int, **scale: Any
) -> tuple[_Form, list[Tensor]]:
    """The named tensors as their manifold takes them, or a `ValueError`. All but `u` are points."""
    with_maps = [name for name, kind in MANIFOLDS.items() if kind.has_maps()]
    if manifold not in with_maps:
        raise ValueError(f"manifold={manifold!r} has no such map. Use one of {with_maps}.")
    names = " and ".join(given)
    tensors = list(given.values())
    if not all(isinstance(each, Tensor) for each in tensors):
        raise ValueError(f"{names} must be tensors. Convert them with torch.as_tensor.")
    options = {"manifold": manifold, **scale}
    space = build_manifold(options)
    radius = _radius(space, options)
    dtype = torch.promote_types(tensors[0].dtype, tensors[-1].dtype)
    if dtype not in space.dtypes:
        raise ValueError(
            f"manifold={manifold!r} does not take {dtype}. Convert {names} to one of "
            f"{list(space.dtypes)}."
        )
    if dim != -1 and not space.rowwise:
        raise ValueError(f"dim={dim!r} is for vectors, and not for matrices. Leave it out.")
    axes = 1 if space.rowwise else 2
    aligned, dim = _aligned(given, space, dim, axes)
    aligned = [widen(each.to(dtype)) for each in aligned]
    if isinstance(radius, Tensor) or radius != 1:
        aligned = [each / radius for each in aligned]
    if dtype.is_complex and axes == 1:
        aligned = [torch.cat([each.real, each.imag], -1) for each in aligned]
    for position, (name, tensor) in enumerate(given.items()):
        if name != "u":
            rounded_to = tensor.dtype if tensor.dtype in space.dtypes else dtype
            space.check_points(name, aligned[position], rounded_to)
            aligned[position] = space.exact(aligned[position], rounded_to)
    return _Form(space, radius, dim, dtype, axes), aligned


def _aligned(
    given: dict[str, Tensor], space: Manifold, dim: int, axes: int
) -> tuple[list[Tensor], int]:
    """With the vectors along the last axis, or a basis as columns; and where that axis was."""
    tensors = list(given.values())
    are_bases = axes == 2 and not space.square
    try:
        count = len(torch.broadcast_shapes(*(each.shape for each in tensors)))
        wide = are_bases and tensors[0].shape[-2] < tensors[0].shape[-1]
        dim = -2 if wide else range(-count, 0)[dim]
        aligned = [each[(None,) * (count - each.ndim)].movedim(dim, -1) for each in tensors]
        (ends,) = {each.shape[-axes:] for each in aligned}
        if tensors[0].ndim >= axes and (are_bases or ends[0] == ends[-1]):
            return aligned, dim
    except (RuntimeError, IndexError, TypeError, ValueError):
        pass
    held = "bases of one shape" if are_bases else "square matrices"
    shapes = ", and ".join(f"{name} has shape {tuple(each.shape)}" for name, each in given.items())
    raise ValueError(
        f"{shapes}. Give {f'vectors of one length along dim={dim}' if axes == 1 else held}, in "
        "batches that broadcast."
    )


def distance(
    x: Tensor,
    y: Tensor,
    manifold: str,
    *,
    curvature: float | Tensor | None = None,
    radius: float | None = None,
    dim: int = -1,
) -> Tensor:
    """The length of the shortest path from `x` to `y`. Its gradient is zero where they meet.

    Like `expmap` and `logmap`, it has derivatives of higher orders too, broadcasts, and computes in
    float64. What stands for no point, such as a singular covariance, is a `ValueError`. Only a
    point outside the Poincaré ball gives NaN.

    Args:
        x: Points: vectors along `dim`, or matrices in the last two axes.
        y: Other points.
        manifold: For vectors `"sphere"`, `"poincare"`, `"lorentz"` or `"simplex"`. For matrices
            `"spd"`, which may be Hermitian, `"rotation"` or `"grassmann"`. Two rotations that
            differ by the angle θ in one plane are √2·θ apart.
        curvature: A positive c, for a hyperbolic space of curvature −c. By default 1. A tensor
            gets its gradient.
        radius: That of a sphere, or of the matrices' columns. By default 1.
        dim: The axis along which vectors lie.

    Examples:
        >>> distance(torch.zeros(2), torch.tensor([[0.5, 0.0], [0.0, 0.9]]), "poincare")
        tensor([1.0986, 2.9444])
    """
    form, pair = _prepared({"x": x, "y": y}, manifold, dim, curvature=curvature, radius=radius)
    return (in_pieces(form.manifold.distance, pair[0], pair[1], form.axes) * form.radius).to(
        form.dtype.to_real()
    )


def expmap(
    x: Tensor,
    u: Tensor,
    manifold: str,
    *,
    curvature: float | Tensor | None = None,
    radius: float | None = None,
    dim: int = -1,
) -> Tensor:
    """Where the geodesic from `x` with the velocity `u` is after a unit of time.

    `u` is a tangent vector at `x`, in the same coordinates. The options are those of `distance`.

    Examples:
        >>> expmap(torch.tensor([1.0, 0.0]), torch.tensor([0.0, torch.pi / 6]), "sphere")
        tensor([0.8660, 0.5000])
    """
    form, pair = _prepared({"x": x, "u": u}, manifold, dim, curvature=curvature, radius=radius)
    return form.restore_point(form.manifold.expmap(*pair))


def logmap(
    x: Tensor,
    y: Tensor,
    manifold: str,
    *,
    curvature: float | Tensor | None = None,
    radius: float | None = None,
    dim: int = -1,
    coordinates: bool = False,
) -> Tensor:
    """The tangent vector at `x` that `expmap` takes to `y`.

    Points with no one shortest path between them, such as antipodes, are refused. The options are
    those of `distance`.

    With `coordinates`, it is given in an orthonormal frame at `x`: as real, flat features, whose
    length is the distance. For `"spd"` they are the upper triangle of log(X^(−½)·Y·X^(−½)), row by
    row, with √2 off the diagonal, and then any imaginary parts. For `"grassmann"` they are the
    tangent's own entries.

    Examples:
        >>> logmap(torch.eye(1), torch.tensor([[torch.e**2]]), "spd")
        tensor([[2.]])
        >>> logmap(torch.eye(2), torch.e * torch.eye(2), "spd", coordinates=True)
        tensor([1.0000, 0.0000, 1.0000])
    """
    form, pair = _prepared({"x": x, "y": y}, manifold, dim, curvature=curvature, radius=radius)
    form.manifold.check_path(pair[0], pair[1], form.dtype)
    tangent = form.manifold.logmap(*pair)
    if not coordinates:
        return form.restore(tangent)
    flat = form._replace(dim=form.dim if form.axes == 1 else -1, dtype=form.dtype.to_real())
    return flat.restore(form.manifold.features(pair[0], tangent))


def mean(
    points: Tensor,
    manifold: str,
    weights: Tensor | Sequence[float] | None = None,
    *,
    curvature: float | Tensor | None = None,
    radius: float | None = None,
    dim: int = -1,
) -> Tensor:
    """The Fréchet mean along the first axis: the point with the least sum of squared distances.

    It is differentiable, and any other axes are a batch. Points that are spread over more than half
    of a sphere, or likewise rotations and subspaces, may have several local means. It then searches
    from a dozen starts, and returns the best that it finds. The options are those of `distance`.

    Args:
        points: One after another along the first axis.
        manifold: As for `distance`.
        weights: One for each point, or for each in the batch too. They need not sum to 1.

    Examples:
        >>> mean(torch.tensor([[[1.0]], [[100.0]]]), "spd")
        tensor([[10.]])
    """
    form, (taken,) = _prepared(
        {"points": points}, manifold, dim, curvature=curvature, radius=radius
    )
    batch = taken.shape[: -form.axes]
    if not batch or not batch[0] or form.dim == -taken.ndim:
        raise ValueError(f"points has shape {tuple(points.shape)}. Stack them along a first axis.")
    shares = torch.ones(batch[0]) if weights is None else weights
    shares = torch.as_tensor(shares, dtype=taken.real.dtype, device=taken.device)
    if not shares.ndim or shares.shape != batch[: shares.ndim]:
        raise ValueError(
            f"weights has shape {tuple(shares.shape)}. Give {batch[0]}, one for each point."
        )
    shares = shares / shares.sum(0).abs()
    refuse(~(shares >= 0), "weights must be finite and not negative, and not all zero.")
    shares = shares[(..., *(None,) * (taken.ndim - shares.ndim))]
    return form.restore_point(frechet_mean(form.manifold, taken, shares, form.axes, form.dtype))

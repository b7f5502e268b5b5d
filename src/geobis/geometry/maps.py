"""`distance`, `expmap` and `logmap`: a user's points and options, brought to `geodesics`."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from geobis.geometry.catalogue import build_geometry
from geobis.geometry.constraints import radius_of
from geobis.geometry.geodesics import GEODESICS
from geobis.geometry.hyperbolic import LARGEST_RADIUS
from geobis.geometry.smooth import root
from geobis.kernels.operands import widen


class _Pair(NamedTuple):
    """Two arguments at radius 1, real, along the last axis and at the highest precision."""

    x: Tensor
    other: Tensor
    radius: float
    dim: int
    dtype: torch.dtype

    def restore(self, vectors: Tensor) -> Tensor:
        if self.dtype.is_complex:
            vectors = torch.complex(*vectors.chunk(2, -1))
        return (vectors * self.radius).movedim(-1, self.dim).to(self.dtype)


def _pair(x: Tensor, other: Tensor, name: str, manifold: str, dim: int, **scale: Any) -> _Pair:
    if manifold not in GEODESICS:
        raise ValueError(f"manifold={manifold!r} has no such map. Use one of {list(GEODESICS)}.")
    if not isinstance(x, Tensor) or not isinstance(other, Tensor):
        raise ValueError(f"x and {name} must be tensors. Convert them with torch.as_tensor.")
    options = {"manifold": manifold, **scale}
    geometry, dtype = build_geometry(options), torch.promote_types(x.dtype, other.dtype)
    if (radius := radius_of(geometry, options)) is None:
        raise ValueError("radius='start' is for training. Give a number.")
    if dtype not in geometry.dtypes:
        raise ValueError(
            f"manifold={manifold!r} does not take {dtype}. Convert x and {name} to one of "
            f"{list(geometry.dtypes)}."
        )
    if dim != -1 and not geometry.rowwise:
        raise ValueError(f"dim={dim!r} is for vectors, and not for matrices. Leave it out.")
    try:
        count = len(torch.broadcast_shapes(x.shape, other.shape))
        pair = [each[(None,) * (count - each.ndim)].movedim(dim, -1) for each in (x, other)]
        ends = {each.shape[axis] for each in pair for axis in (-1, -1 if geometry.rowwise else -2)}
    except (RuntimeError, IndexError, TypeError):
        ends = set()
    if len(ends) != 1 or not x.ndim:
        held = f"vectors of one length along dim={dim}" if geometry.rowwise else "square matrices"
        raise ValueError(
            f"x has shape {tuple(x.shape)}, and {name} {tuple(other.shape)}. Give {held}, in "
            "batches that broadcast."
        )
    pair = [widen(each.to(dtype)) / radius for each in pair]
    if dtype.is_complex:
        pair = [torch.cat([each.real, each.imag], -1) for each in pair]
    GEODESICS[manifold].check("x", pair[0], x.dtype if x.dtype in geometry.dtypes else dtype)
    if name == "y":
        rounded = other.dtype if other.dtype in geometry.dtypes else dtype
        GEODESICS[manifold].check("y", pair[1], rounded)
    return _Pair(pair[0], pair[1], radius, dim, dtype)


def distance(
    x: Tensor,
    y: Tensor,
    manifold: str,
    *,
    curvature: float | None = None,
    radius: float | None = None,
    dim: int = -1,
) -> Tensor:
    """The length of the shortest path from `x` to `y`. Its gradient is zero where they meet.

    Like `expmap` and `logmap`, it has derivatives of higher orders too, broadcasts, and computes in
    float64. What stands for no point, such as a singular covariance, is a `ValueError`. Only a point
    outside the Poincaré ball gives NaN.

    Args:
        x: Points: vectors along `dim`, or for `"spd"` matrices in the last two axes.
        y: Other points.
        manifold: `"sphere"`, `"poincare"`, `"lorentz"` or `"spd"`.
        curvature: A positive c, for a hyperbolic space of curvature −c. By default 1.
        radius: The sphere's. By default 1.
        dim: The axis along which vectors lie.

    Examples:
        >>> distance(torch.zeros(2), torch.tensor([[0.5, 0.0], [0.0, 0.9]]), "poincare")
        tensor([1.0986, 2.9444])
    """
    pair = _pair(x, y, "y", manifold, dim, curvature=curvature, radius=radius)
    lengths = root(GEODESICS[manifold].squared_distance(*pair[:2]))
    return (lengths * pair.radius).to(pair.dtype.to_real())


def expmap(
    x: Tensor,
    u: Tensor,
    manifold: str,
    *,
    curvature: float | None = None,
    radius: float | None = None,
    dim: int = -1,
) -> Tensor:
    """Where the geodesic from `x` with the velocity `u` is after a unit of time.

    `u` is a tangent vector at `x`, in the same coordinates. The options are those of `distance`.

    Examples:
        >>> expmap(torch.tensor([1.0, 0.0]), torch.tensor([0.0, torch.pi / 6]), "sphere")
        tensor([0.8660, 0.5000])
    """
    pair = _pair(x, u, "u", manifold, dim, curvature=curvature, radius=radius)
    arrived = GEODESICS[manifold].expmap(*pair[:2])
    if manifold == "poincare":
        # Rounding must not carry a point onto the rim.
        squares, bound = arrived.square().sum(-1, keepdim=True), LARGEST_RADIUS[pair.dtype]
        arrived = arrived * (squares / bound**2).clamp(min=1).rsqrt()
    return pair.restore(arrived)


def logmap(
    x: Tensor,
    y: Tensor,
    manifold: str,
    *,
    curvature: float | None = None,
    radius: float | None = None,
    dim: int = -1,
) -> Tensor:
    """The tangent vector at `x` that `expmap` takes to `y`. Antipodes of a sphere are refused.

    The options are those of `distance`.

    Examples:
        >>> logmap(torch.eye(1), torch.tensor([[torch.e**2]]), "spd")
        tensor([[2.]])
    """
    pair = _pair(x, y, "y", manifold, dim, curvature=curvature, radius=radius)
    GEODESICS[manifold].check_path(*pair[:2], pair.dtype)
    return pair.restore(GEODESICS[manifold].logmap(*pair[:2]))

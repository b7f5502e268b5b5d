"""The tangent space of a matrix X with orthonormal columns, and the retractions of a tangent U.

No retraction forms a d×d array. Each returns the new point, and may overwrite X and U.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from geobis.kernels.rotations import exponential, identity_like, orthonormal_factor, polar_factor
from geobis.kernels.widths import widen

# With its rows this near to the identity's, a Gram matrix has a condition number below 7.
CHOLESKY_REACH = 0.75


def project_tangent(
    point: Tensor, vectors: Tensor, horizontal: bool, out: Tensor | None = None
) -> Tensor:
    """V − X·sym(XᴴV); or, on the Grassmann manifold, the horizontal V − X·XᴴV."""
    along = point.mH @ vectors
    removed = along if horizontal else (along + along.mH) / 2
    return torch.baddbmm(vectors, point, removed, alpha=-1, out=out)


def _cayley(point: Tensor, tangent: Tensor) -> Tensor:
    """(I − W/2)⁻¹(I + W/2)X with WX = U, whose 2p×2p solve reduces to a p×p one.

    With U = XA + N and S = NᴴN, the change of X is (U − XS/2)(I − A/2 + S/4)⁻¹.
    """
    along = point.mH @ tangent
    # Rounding leaves U a normal part. Kept, it would grow the error of X at each step.
    normal = (along + along.mH) / 2
    outside = tangent.mH @ tangent - along.mH @ along
    system = identity_like(point) - (along - normal) / 2 + outside / 4
    tangent.baddbmm_(point, normal + outside / 2, alpha=-1)
    return point.baddbmm_(tangent, torch.linalg.inv_ex(system).inverse)


def _exponential(point: Tensor, tangent: Tensor) -> Tensor:
    """The geodesic of the Euclidean metric (Edelman, Arias and Smith 1998)."""
    point, tangent = widen(point), widen(tangent)
    columns = point.shape[-1]
    along = point.mH @ tangent
    tangent = tangent - point @ ((along + along.mH) / 2)
    along = (along - along.mH) / 2
    # Scaling U to unit size balances the blocks below, which keeps large steps accurate.
    size = torch.linalg.matrix_norm(tangent, keepdim=True).clamp(min=1)
    upper = torch.cat([along, -(tangent.mH @ tangent) / size], -1)
    lower = torch.cat([identity_like(point) * size, along], -1)
    flow = exponential(torch.cat([upper, lower], -2))[..., :columns]
    return torch.cat([point, tangent / size], -1) @ (flow @ exponential(-along))


def _qr(point: Tensor, tangent: Tensor) -> Tensor:
    """Q of X + U. A short step takes two products, through its Gram matrix's Cholesky factor."""
    moved = tangent.add_(point)
    identity = identity_like(point)
    gram = moved.mH @ moved
    if not (gram - identity).abs().sum(-1).max() < CHOLESKY_REACH:
        # Rounding leaves U a normal part, which at this size could make X + U singular.
        along = point.mH @ (moved - point)
        return orthonormal_factor(moved.baddbmm_(point, along + along.mH, alpha=-0.5))
    triangle = torch.linalg.cholesky_ex(gram, upper=True).L
    change = torch.linalg.solve_triangular(triangle, identity - triangle, upper=True)
    return torch.baddbmm(moved, moved, change, out=point)


RETRACTIONS: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "cayley": _cayley,
    "exp": _exponential,
    "qr": _qr,
    "polar": lambda point, tangent: polar_factor(point + tangent),
}

"""Subspaces, each held as an orthonormal basis."""

import math

import torch
from torch import Tensor
from torch.linalg import svdvals

from geobis.blocks.probes import Count
from geobis.kernels.matrices import Matrices
from geobis.kernels.rotations import identity_like
from geobis.manifolds.angular import Angular
from geobis.numerics.norms import matrix_sizes
from geobis.numerics.smooth import arctangent, polar


def _outside(x: Tensor, u: Tensor) -> Tensor:
    """The part of u that lies outside the span of x."""
    return u - x @ torch.linalg.solve_ex(x.mT @ x, x.mT @ u).result


class Grassmann(Angular):
    """The gradient is ξ = G − XXᵀG."""

    block_kinds = ("columns", "rows")
    horizontal = True
    convex_radius = math.pi / 4
    cut_locus = "are at right angles in some direction"

    def tangent_sizes(self, points: Matrices, vectors: Matrices, step: Count) -> Tensor:
        tangent = self.tangent(points.points(), vectors.read())
        share = 1 - points.columns / points.rows
        return matrix_sizes(points.kernels.row_sizes(tangent)) / math.sqrt(share)

    def scaled_tangent(self, point: Tensor, followed: Tensor, scales: Tensor) -> Tensor:
        return self.tangent(point, followed).div_(scales[..., None])

    def cosines(self, x: Tensor, y: Tensor) -> Tensor:
        return x.mT @ y

    def angles(self, x: Tensor, y: Tensor) -> Tensor:
        return torch.atan2(svdvals(_outside(x, y)), svdvals(x.mT @ y).flip(-1))

    def expmap(self, x: Tensor, u: Tensor) -> Tensor:
        # The point and its velocity follow a linear equation, whose flow has no singular case.
        u = _outside(x, u)
        gram = u.mT @ u
        zeros = torch.zeros_like(gram)
        upper = torch.cat([zeros, -gram], -1)
        lower = torch.cat([zeros + identity_like(x), zeros], -1)
        flow = torch.linalg.matrix_exp(torch.cat([upper, lower], -2))
        count = x.shape[-1]
        return x @ flow[..., :count, :count] + u @ flow[..., count:, :count]

    def logmap(self, x: Tensor, y: Tensor) -> Tensor:
        # In the basis of y that is nearest to x, tan(θ/2) is sin θ over 1 + cos θ.
        turn = polar(y.mT @ x)
        halves = torch.linalg.inv_ex(identity_like(x) + x.mT @ y @ turn).inverse
        return 2 * arctangent(_outside(x, y - x) @ turn @ halves)

    def features(self, x: Tensor, u: Tensor) -> Tensor:
        return u.flatten(-2)

    def centre(self, points: Tensor, weights: Tensor) -> Tensor:
        side_by_side = torch.cat((points * weights.sqrt()).unbind(), -1)
        return torch.linalg.svd(side_by_side, full_matrices=False).U[..., : points.shape[-1]]

    def represent(self, mean: Tensor, points: Tensor) -> Tensor:
        # This is the basis that is nearest to the first point's.
        first = mean.where(self.is_cut(mean, points[0])[..., None, None], points[0])
        return mean @ polar(mean.mT @ first)

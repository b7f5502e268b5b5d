"""Orthogonal matrices of determinant +1."""

import math

import torch
from torch import Tensor
from torch.linalg import svdvals

from geobis.kernels.rotations import identity_like
from geobis.kernels.widths import decomposed, widen
from geobis.manifolds.angular import Angular
from geobis.numerics.refusals import refuse
from geobis.numerics.smooth import arctangent, polar
from geobis.numerics.triangles import upper_entries


def _reflects(matrices: Tensor) -> Tensor:
    # The determinant itself underflows on the way, so only its sign is asked for.
    return decomposed(lambda each: torch.linalg.slogdet(each).sign, matrices) < 0


def _nearest(matrices: Tensor) -> Tensor:
    left, _, right = torch.linalg.svd(matrices)
    # Of all the ways to mend a reflection, reversing the weakest direction costs the least.
    weakest = torch.linalg.slogdet(left @ right).sign[..., None, None] * left[..., -1:]
    return torch.cat([left[..., :-1], weakest], -1) @ right


class Rotation(Angular):
    """No step on the orthogonal group changes the determinant, so the step is `Orthogonal`'s."""

    square = True
    convex_radius = math.pi / math.sqrt(2)
    cut_locus = "differ by a half turn"

    def project(self, matrices: Tensor) -> Tensor:
        return decomposed(_nearest, widen(matrices)).to(matrices.dtype)

    def error(self, matrices: Tensor) -> Tensor:
        return super().error(matrices) + 2 * _reflects(matrices).any()

    def quick_error(self, matrices: Tensor, turn: int) -> Tensor:
        error = super().quick_error(matrices, turn)
        # The determinant of a large matrix costs many steps.
        if turn % math.ceil(matrices.shape[-1] / 256):
            return error
        return error + 2 * _reflects(matrices).any()

    def advice(self, dtype: torch.dtype) -> str:
        return "A determinant of −1 is refused: negate one row, or use manifold='orthogonal'."

    def check_points(self, name: str, points: Tensor, dtype: torch.dtype) -> None:
        super().check_points(name, points, dtype)
        message = f"{name} is a reflection, with a determinant of −1. Negate one row."
        refuse(_reflects(points.detach()), message)

    def cosines(self, x: Tensor, y: Tensor) -> Tensor:
        return (x + y) / 2

    def angles(self, x: Tensor, y: Tensor) -> Tensor:
        return 2 * torch.atan2(svdvals(y - x), svdvals(y + x).flip(-1))

    def expmap(self, x: Tensor, u: Tensor) -> Tensor:
        return x @ torch.linalg.matrix_exp((x.mT @ u - u.mT @ x).contiguous() / 2)

    def logmap(self, x: Tensor, y: Tensor) -> Tensor:
        # The rotation that goes half the way has the Cayley transform tan(θ/4), which is at most 1.
        identity = identity_like(x)
        half = polar(identity + x.mT @ (y - x) / 2)
        quarter = torch.linalg.solve_ex(half + identity, half - identity).result
        return x @ arctangent((quarter - quarter.mT) / 2) * 4

    def features(self, x: Tensor, u: Tensor) -> Tensor:
        return upper_entries(x.mT @ u - u.mT @ x, 1) / 2

    def centre(self, points: Tensor, weights: Tensor) -> Tensor:
        return _nearest(super().centre(points, weights))

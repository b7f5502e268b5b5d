"""One block for each matrix, for the manifolds on which sampling would save nothing."""

from collections.abc import Callable

import torch
from torch import Tensor

from geobis.blocks.base import Blocks
from geobis.blocks.plan import Plan
from geobis.kernels.matrices import Matrices
from geobis.kernels.operands import Direction
from geobis.numerics.norms import frobenius_norms

#: Takes a tangent's coordinates and a step size for each matrix, and gives the new points.
Descend = Callable[[Tensor, Tensor], Tensor]


class Whole(Blocks):
    def __init__(
        self, points: Matrices, direction: Direction, plan: Plan, descend: Descend
    ) -> None:
        super().__init__(points, direction, plan)
        self._descend = descend
        self._scales = direction.divisors(points, 1.0)[:, :1, None]

    def norms(self) -> Tensor:
        norms = frobenius_norms(self.followed) / self._scales
        return norms[:, 0].to(self.like.dtype.to_real())

    def move_all(self, step_size: float) -> None:
        self._move(torch.full_like(self._scales, step_size))

    def move(self, indices: Tensor, step_sizes: Tensor) -> None:
        by_matrix = torch.zeros_like(self._scales)
        by_matrix.view(-1)[indices] = step_sizes.to(by_matrix.dtype)
        self._move(by_matrix)

    def _move(self, step_sizes: Tensor) -> None:
        self.points.tensor.copy_(self._descend(self.followed, step_sizes / self._scales))

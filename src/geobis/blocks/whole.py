"""Each matrix of a stack as one block, on the manifolds that move only whole matrices."""

from collections.abc import Callable

from torch import Tensor

from geobis.blocks.base import Blocks
from geobis.blocks.plan import Plan
from geobis.kernels.matrices import Matrices
from geobis.kernels.operands import Direction
from geobis.numerics.norms import frobenius_norms

#: Takes the indices of some matrices, or None for all; their tangents' coordinates; and their step
#: sizes. Gives the new points.
Descend = Callable[[Tensor | None, Tensor, Tensor], Tensor]


class Whole(Blocks):
    """A design sees the stack as one list of blocks, so a budget counts matrices."""

    def __init__(
        self, points: Matrices, direction: Direction, plan: Plan, descend: Descend
    ) -> None:
        super().__init__(points, direction, plan)
        self.matrices = 1
        self._descend = descend
        self._scales = direction.divisors(points, 1.0)[:, :1, None]

    def norms(self) -> Tensor:
        norms = frobenius_norms(self.followed) / self._scales
        return norms.view(1, -1).to(self.like.dtype.to_real())

    def move_all(self, step_size: float) -> None:
        self.points.tensor.copy_(self._descend(None, self.followed, step_size / self._scales))

    def move(self, indices: Tensor, step_sizes: Tensor) -> None:
        if len(indices):
            scaled = step_sizes.to(self._scales.dtype)[:, None, None] / self._scales[indices]
            self.points.tensor[indices] = self._descend(indices, self.followed[indices], scaled)

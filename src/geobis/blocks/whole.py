"""Each matrix of a stack as one block, on the manifolds that move only whole matrices."""

from collections.abc import Callable

from torch import Tensor

from geobis.blocks.base import Blocks
from geobis.blocks.plan import Plan
from geobis.kernels import is_accelerated
from geobis.kernels.matrices import Matrices
from geobis.kernels.operands import Direction
from geobis.numerics.norms import frobenius_norms

#: The indices of some matrices of a stack, or `EVERY`.
Chosen = Tensor | slice
EVERY = slice(None)
#: Takes some matrices, their tangents' coordinates and their step sizes, and gives the new points.
Descend = Callable[[Chosen, Tensor, Tensor], Tensor]
# Picking matrices out of a stack pays if it has at least this many, and at most half are picked.
LEAST_STACK = 16


def nonzero_matrices(stack: Tensor) -> Chosen:
    """Those that are worth working on: in a table, a minibatch leaves most gradients at zero."""
    # A GPU would make the host wait for their number.
    if len(stack) < LEAST_STACK or is_accelerated(stack):
        return EVERY
    chosen = stack.flatten(1).count_nonzero(1).nonzero()[:, 0]
    return chosen if 0 < len(chosen) <= len(stack) // 2 else EVERY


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
        # This is water-filling at a budget that caps every score but the zeros, so it is exact.
        self._move(nonzero_matrices(self.followed), step_size)

    def move(self, indices: Tensor, step_sizes: Tensor) -> None:
        if len(indices):
            self._move(indices, step_sizes.to(self._scales.dtype)[:, None, None])

    def _move(self, chosen: Chosen, step_sizes: float | Tensor) -> None:
        tangent = self.followed[chosen]
        moved = self._descend(chosen, tangent, step_sizes / self._scales[chosen])
        self.points.tensor[chosen] = moved

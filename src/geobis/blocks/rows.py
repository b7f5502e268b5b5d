"""`blocks="factors"`: the blocks of a table, in which each row is a point of its own."""

import torch
from torch import Tensor

from geobis.blocks.base import Blocks, grouped
from geobis.blocks.plan import Plan
from geobis.kernels.matrices import Matrices
from geobis.kernels.operands import Direction, RowSpace, RowStep
from geobis.kernels.reference import retract_rows
from geobis.numerics.norms import row_norms


class Factors(Blocks):
    """Each block is a group of rows. Different rows are orthogonal."""

    def __init__(self, points: Matrices, direction: Direction, plan: Plan, space: RowSpace) -> None:
        super().__init__(points, direction, plan)
        self._space = space
        self._scales = direction.divisors(points, 1.0)

    def norms(self) -> Tensor:
        lengths = row_norms(self.followed)[..., 0] / self._scales
        if self.block_size == 1:
            return lengths
        return row_norms(grouped(lengths, self.block_size, 1))[..., 0]

    def move_all(self, step_size: float) -> None:
        if not self.direction.pending:
            self._move_rows(slice(None), step_size)
            return
        step = RowStep(
            self._space, self.points, self.direction, self._scales, step_size, self.plan.retraction
        )
        self.kernels.move_rows(step)

    def move(self, indices: Tensor, step_sizes: Tensor) -> None:
        first_rows = indices % self.count * self.block_size
        rows = first_rows[:, None] + torch.arange(self.block_size, device=indices.device)
        # A matrix's last block may be short.
        real = rows < self.rows
        rows += (indices // self.count * self.rows)[:, None]
        by_row = step_sizes[:, None].expand_as(rows)[real]
        self._move_rows(rows[real], by_row[:, None])

    def _move_rows(self, rows: Tensor | slice, step_sizes: float | Tensor) -> None:
        table = self.points.tensor.flatten(0, 1)
        radii = self.points.row_radii().flatten()[rows]
        tangent = self.followed.flatten(0, 1)[rows] / self._scales.flatten()[rows, None]
        table[rows] = retract_rows(
            self._space, table[rows], radii, tangent, step_sizes, self.plan.retraction
        )

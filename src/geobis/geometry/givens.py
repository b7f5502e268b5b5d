"""Blocks that rotate pairs of rows: the entries of a skew generator Ω, with X ← exp(−ηΩ)X."""

import math
from functools import cached_property

import torch
from torch import Tensor

from geobis.geometry.base import Blocks, Split
from geobis.kernels import backend, reference
from geobis.kernels.operands import CellStep, Scale, widen
from geobis.kernels.pairs import pair_rows, round_robin
from geobis.kernels.rotations import ANGLES

# No sampled plane turns further than this in one step. Shears lose accuracy towards a half turn.
LARGEST_ANGLE = math.pi / 2


class Givens(Blocks):
    """Block (i, j) is Ω_ij(E_ij − E_ji)X, with Ω_ij = (F_i·X_j − X_i·F_j) / divisor."""

    takes_padding = True

    def __init__(
        self,
        point: Tensor,
        pushes: Tensor,
        scale: Scale,
        split: Split,
        proxy_sizes: Tensor | None,
        row_norms: Tensor | None = None,
    ) -> None:
        """A caller that knows the norms of the point's rows spares a pass by giving them."""
        super().__init__(point, split)
        self.pushes, self.scale, self.proxy_sizes = pushes, scale, proxy_sizes
        self.kernels, self._known_norms = backend(point), row_norms

    @cached_property
    def _product(self) -> Tensor:
        return self.pushes @ self.point.mH

    @cached_property
    def _row_norms(self) -> Tensor:
        if self._known_norms is not None:
            return self._known_norms
        return self.kernels.row_sizes(self.point) * math.sqrt(self.point.shape[-1])

    @cached_property
    def _norms(self) -> Tensor:
        return self._combine(self.kernels.pair_scores(self._product, self.scale, self._row_norms))

    @cached_property
    def _proxies(self) -> Tensor:
        return self._combine(
            self.kernels.proxy_scores(self.proxy_sizes, self.scale, self._row_norms)
        )

    def _combine(self, pair_norms: Tensor) -> Tensor:
        return pair_norms

    def norms(self) -> Tensor:
        return self._norms

    def scores(self) -> Tensor:
        return self._norms if self.proxy_sizes is None else self._proxies

    def squared_norm(self) -> float:
        tangent = reference.generators(self._product, self.scale) @ self.point
        return float(torch.linalg.vector_norm(widen(tangent))) ** 2

    def _entries(self, first: Tensor, second: Tensor) -> Tensor:
        """Ω at these pairs of rows: read off the product if it exists, else two dot products."""
        if "_product" in self.__dict__:
            shift = first // self.rows * self.rows
            forward = self._product.take(first * self.rows + second - shift)
            differences = forward - self._product.take(second * self.rows + first - shift)
        else:
            differences = self.kernels.pair_products(self.pushes, self.point, first, second)
        spread, lengths = self.scale.spread.contiguous(), self.scale.lengths.contiguous()
        left, right = spread.take(first) * lengths.take(second), spread.take(second)
        return differences / right.mul_(lengths.take(first)).hypot_(left).add_(self.scale.offset)

    def cosines(self, left: Tensor, right: Tensor) -> Tensor:
        # Blocks overlap when they share a row and their other rows are not orthogonal.
        def ends(indices: Tensor) -> tuple[Tensor, Tensor]:
            first, second = pair_rows(indices.flatten(), self.rows)
            norms = self._row_norms.take(first).hypot(self._row_norms.take(second))
            sign = self._entries(first, second).sign() / norms.clamp(min=1e-30)
            rows = self.point.flatten(0, 1)
            moves = torch.stack([rows[second], -rows[first]], 1) * sign[:, None, None]
            moved = torch.stack([first, second], 1).view(*indices.shape[:-1], -1)
            return moved, moves.view(*moved.shape, rows.shape[1])

        (left_rows, left_moves), (right_rows, right_moves) = ends(left), ends(right)
        inner = left_moves @ right_moves.mT * (left_rows[..., None] == right_rows[..., None, :])
        return inner.view(*left.shape, 2, right.shape[-1], 2).sum((-3, -1))

    def move(self, indices: Tensor, step_sizes: Tensor) -> None:
        first, second = pair_rows(indices, self.rows)
        angles = ANGLES[self.split.retraction](self._entries(first, second) * -step_sizes)
        # A step that a device flag has turned off has a size of zero, but may have NaN entries.
        angles.nan_to_num_()
        self.kernels.rotate_pairs(
            self.point, first, second, angles.clamp_(-LARGEST_ANGLE, LARGEST_ANGLE)
        )

    def move_cells(
        self, order: Tensor, cells: int, weight: float | Tensor, step_size: float
    ) -> None:
        step = CellStep(self.point, self.pushes, self.scale, order, weight, step_size)
        self.kernels.step_cells(step, cells, self.split.retraction)

    def single_cell(self) -> tuple[Tensor, int, float | Tensor]:
        """The order, number of cells and weight of the partition that holds every pair."""
        return torch.arange(self.rows, device=self.point.device).expand(self.matrices, -1), 1, 1.0

    def move_all(self, step_size: float) -> None:
        self.move_cells(*self.single_cell(), step_size)


class Matchings(Givens):
    """Each block is one round-robin matching: d/2 rotations in disjoint planes."""

    def _combine(self, pair_norms: Tensor) -> Tensor:
        rounds = round_robin(self.rows, self.point.device)
        return self.kernels.row_sizes(pair_norms[:, rounds]) * math.sqrt(rounds.shape[1])

    def cosines(self, left: Tensor, right: Tensor) -> Tensor:
        # Exact on the orthogonal group. Elsewhere the small overlaps are not worth their cost.
        return Blocks.cosines(self, left, right)

    def move(self, indices: Tensor, step_sizes: Tensor) -> None:
        rounds = round_robin(self.rows, self.point.device)
        pairs = rounds[indices % self.count] + (indices // self.count * rounds.numel())[:, None]
        super().move(pairs.flatten(), step_sizes.repeat_interleave(rounds.shape[1]))


PAIR_BLOCKS = {"givens": Givens, "matchings": Matchings}

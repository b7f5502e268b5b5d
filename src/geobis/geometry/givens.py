"""Blocks that rotate pairs of rows: the entries of a skew generator Ω, with X ← exp(−ηΩ)X."""

import math
from functools import cached_property

import torch
from torch import Tensor

from geobis.geometry.base import Blocks, Count, Direction, Split
from geobis.geometry.probes import probes
from geobis.kernels import reference
from geobis.kernels.matrices import Matrices
from geobis.kernels.operands import CellStep, gated, widen
from geobis.kernels.pairs import in_order, pair_rows, round_robin
from geobis.kernels.rotations import ANGLES

# No sampled plane turns further than this in one step. Shears lose accuracy towards a half turn.
LARGEST_ANGLE = math.pi / 2


def generator_sizes(points: Matrices, vectors: Matrices, step: Count, factor: float = 1) -> Tensor:
    """The root mean square of each row of VXᴴ − XVᴴ, over √2, since an entry has two terms."""
    like, rows = points.like, points.rows
    # A real generator has nothing on its diagonal.
    deviation = factor * (2 * (rows if like.is_complex() else max(rows - 1, 1))) ** -0.5
    sizes = points.kernels.probe_generators(points, vectors, probes(rows, step, like, deviation))
    return sizes if points.radii is None else sizes.div_(points.radii)


class Givens(Blocks):
    """Block (i, j) is Ω_ij(E_ij − E_ji)X, with Ω_ij = (F_i·X_j − X_i·F_j) / hypot(s_i, s_j).

    F is what the direction follows, and s its scales. With none, the divisor is 2.
    """

    takes_padding = True

    def __init__(
        self, points: Matrices, direction: Direction, split: Split, unit_rows: bool = False
    ) -> None:
        """A caller that knows the points' rows to have length 1 spares a pass by saying so."""
        blend = direction.blend
        super().__init__(
            points, blend if split.unread else blend.settled(points.kernels.mix(blend)), split
        )
        self.proxy_sizes, self.signed = direction.proxy_sizes, direction.signed
        # Kernels multiply by the weight and not by its point, so the radius divides twice.
        self.scales = direction.divisors(points, math.sqrt(2), 0 if self.signed else 2)
        self._unit_rows, self._stirred = unit_rows, direction.stirred

    @cached_property
    def _product(self) -> Tensor:
        return self.followed @ self.points.tensor.mH

    @cached_property
    def _row_norms(self) -> Tensor:
        if self._unit_rows:
            return torch.ones_like(self.scales)
        return self.kernels.row_sizes(self.point) * math.sqrt(self.points.columns)

    @cached_property
    def _norms(self) -> Tensor:
        return self._combine(self.kernels.pair_scores(self._product, self.scales, self._row_norms))

    @cached_property
    def _proxies(self) -> Tensor:
        assert self.proxy_sizes is not None
        sizes = self.proxy_sizes * (1 if self.points.radii is None else self.points.radii)
        return self._combine(self.kernels.proxy_scores(sizes, self.scales, self._row_norms))

    def _combine(self, pair_norms: Tensor) -> Tensor:
        return pair_norms

    def norms(self) -> Tensor:
        return self._norms

    def scores(self) -> Tensor:
        return self._norms if self.proxy_sizes is None else self._proxies

    def squared_norm(self) -> float:
        tangent = reference.generators(self._product, self.scales) @ self.point
        return float(torch.linalg.vector_norm(widen(tangent))) ** 2

    def _entries(self, first: Tensor, second: Tensor) -> Tensor:
        """Ω at these pairs of rows: read off the product if it exists, else two dot products."""
        if "_product" in self.__dict__:
            shift = first // self.rows * self.rows
            forward = self._product.flatten()[first * self.rows + second - shift]
            differences = forward - self._product.flatten()[second * self.rows + first - shift]
        else:
            differences = self.kernels.pair_products(
                self.followed, self.points.tensor, first, second
            )
        return differences / self.scales.flatten()[first].hypot_(self.scales.flatten()[second])

    def cosines(self, left: Tensor, right: Tensor) -> Tensor:
        # Blocks overlap when they share a row and their other rows are not orthogonal.
        def ends(indices: Tensor) -> tuple[Tensor, Tensor]:
            first, second = pair_rows(indices.flatten(), self.rows)
            norms = self._row_norms.flatten()[first].hypot(self._row_norms.flatten()[second])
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
        angles = gated(self.blend.healthy, angles.nan_to_num_(), 0.0)
        angles.clamp_(-LARGEST_ANGLE, LARGEST_ANGLE)
        for matrices in (self.points, *self.blend.carried):
            self.kernels.rotate_pairs(matrices.tensor, first, second, angles)

    def move_cells(
        self, order: Tensor, cells: int, weight: float | Tensor, step_size: float
    ) -> None:
        # A sign has no size for a sampling weight to restore.
        weight = 1.0 if self.signed else weight
        step_sizes = step_size if self._stirred is None else step_size * self._stirred
        sample = order, cells, weight, step_sizes, self.split.retraction, self.signed
        self.kernels.turn_cells(CellStep(self.points, self.blend, self.scales, *sample))

    def move_all(self, step_size: float) -> None:
        self.move_cells(in_order(self.matrices, self.rows, self.like.device), 1, 1.0, step_size)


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

"""Blocks that rotate pairs of rows: the entries of a skew generator Ω, with X ← exp(−ηΩ)X."""

import math
from functools import cached_property

import torch
from torch import Tensor

from geobis.blocks.base import Blocks
from geobis.blocks.plan import Plan
from geobis.blocks.probes import Count, probes
from geobis.kernels import reference
from geobis.kernels.matrices import Matrices
from geobis.kernels.operands import CellStep, Direction, gated
from geobis.kernels.pairs import in_order, pair_rows, round_robin
from geobis.kernels.rotations import ANGLES
from geobis.kernels.widths import widen

# No sampled plane turns further than this in one step. Shears lose accuracy towards a half turn.
LARGEST_ANGLE = math.pi / 2


def generator_sizes(points: Matrices, vectors: Matrices, step: Count, factor: float = 1) -> Tensor:
    """The root mean square of each row of VXᴴ − XVᴴ, over √2, since an entry has two terms."""
    # A real generator has nothing on its diagonal.
    entries = points.rows if points.like.is_complex() else max(points.rows - 1, 1)
    deviation = factor * (2 * entries) ** -0.5
    probing = probes(points.rows, step, points.like, deviation)
    sizes = points.kernels.probe_generators(points, vectors, probing)
    return sizes if points.radii is None else sizes.div_(points.radii)


class Givens(Blocks):
    """Block (i, j) is Ω_ij(E_ij − E_ji)X, with Ω_ij = (F_i·X_j − X_i·F_j) / hypot(s_i, s_j).

    F is what the direction follows, and s its scales. With no scales, the divisor is 2.
    """

    takes_padding = True

    def __init__(
        self, points: Matrices, direction: Direction, plan: Plan, unit_rows: bool = False
    ) -> None:
        """Give `unit_rows=True` if the points' rows have length 1. That saves measuring them."""
        super().__init__(points, direction, plan)
        self._unit_rows = unit_rows
        # Kernels multiply by the weight, which is the radius times the point. So the scales take
        # the radius twice: once to undo that, and once to shorten the point's step.
        self._scales = direction.divisors(points, math.sqrt(2), 0 if direction.signed else 2)

    @cached_property
    def _product(self) -> Tensor:
        return self.followed @ self.points.tensor.mH

    @cached_property
    def _row_norms(self) -> Tensor:
        if self._unit_rows:
            return torch.ones_like(self._scales)
        return self.kernels.row_sizes(self.point) * math.sqrt(self.points.columns)

    @cached_property
    def _norms(self) -> Tensor:
        pair_norms = self.kernels.pair_scores(self._product, self._scales, self._row_norms)
        return self._by_block(pair_norms)

    @cached_property
    def _proxies(self) -> Tensor:
        sizes = self.direction.proxy_sizes
        assert sizes is not None
        if self.points.radii is not None:
            sizes = sizes * self.points.radii
        return self._by_block(self.kernels.proxy_scores(sizes, self._scales, self._row_norms))

    def _by_block(self, pair_norms: Tensor) -> Tensor:
        return pair_norms

    def norms(self) -> Tensor:
        return self._norms

    def scores(self) -> Tensor:
        return self._norms if self.direction.proxy_sizes is None else self._proxies

    def squared_norm(self) -> float:
        tangent = reference.generators(self._product, self._scales) @ self.point
        return float(torch.linalg.vector_norm(widen(tangent))) ** 2

    def _entries(self, first: Tensor, second: Tensor) -> Tensor:
        """Ω at these pairs of rows: read off the product if it exists, else two dot products."""
        if "_product" in self.__dict__:
            product = self._product.flatten()
            forward = product[first * self.rows + second % self.rows]
            differences = forward - product[second * self.rows + first % self.rows]
        else:
            weights = self.points.tensor
            differences = self.kernels.pair_products(self.followed, weights, first, second)
        scales = self._scales.flatten()
        return differences / scales[first].hypot_(scales[second])

    def cosines(self, left: Tensor, right: Tensor) -> Tensor:
        # Blocks overlap when they share a row and their other rows are not orthogonal.
        left_rows, left_moves = self._unit_moves(left)
        right_rows, right_moves = self._unit_moves(right)
        shared = left_rows[..., None] == right_rows[..., None, :]
        products = left_moves @ right_moves.mT * shared
        return products.view(*left.shape, 2, right.shape[-1], 2).sum((-3, -1))

    def _unit_moves(self, indices: Tensor) -> tuple[Tensor, Tensor]:
        """The two rows that each block changes, and its changes to them, scaled to norm 1."""
        first, second = pair_rows(indices.flatten(), self.rows)
        lengths = self._row_norms.flatten()
        norms = lengths[first].hypot(lengths[second])
        factors = self._entries(first, second).sign() / norms.clamp(min=1e-30)
        rows = self.point.flatten(0, 1)
        moves = torch.stack([rows[second], -rows[first]], 1) * factors[:, None, None]
        moved = torch.stack([first, second], 1).view(*indices.shape[:-1], -1)
        return moved, moves.view(*moved.shape, rows.shape[1])

    def move(self, indices: Tensor, step_sizes: Tensor) -> None:
        first, second = pair_rows(indices, self.rows)
        angles = ANGLES[self.plan.retraction](self._entries(first, second) * -step_sizes)
        angles = gated(self.direction.healthy, angles.nan_to_num_(), 0.0)
        angles.clamp_(-LARGEST_ANGLE, LARGEST_ANGLE)
        for matrices in (self.points, *self.direction.carried):
            self.kernels.rotate_pairs(matrices.tensor, first, second, angles)

    def move_cells(
        self, order: Tensor, cells: int, weight: float | Tensor, step_size: float
    ) -> None:
        direction = self.direction
        step = CellStep(
            self.points,
            direction,
            self._scales,
            order,
            cells,
            # A matrix sign discards the gradient's size, so it takes no sampling weight.
            weight=1.0 if direction.signed else weight,
            step_size=step_size if direction.moving is None else step_size * direction.moving,
            retraction=self.plan.retraction,
            signed=direction.signed,
        )
        self.kernels.turn_cells(step)

    def move_all(self, step_size: float) -> None:
        self.move_cells(in_order(self.matrices, self.rows, self.like.device), 1, 1.0, step_size)


class Matchings(Givens):
    """Each block is one round-robin matching: d/2 rotations in disjoint planes."""

    def _by_block(self, pair_norms: Tensor) -> Tensor:
        rounds = round_robin(self.rows, self.like.device)
        return self.kernels.row_sizes(pair_norms[:, rounds]) * math.sqrt(rounds.shape[1])

    def cosines(self, left: Tensor, right: Tensor) -> Tensor:
        # Matchings are treated as orthogonal to each other, which is exact on the orthogonal group.
        # Elsewhere their overlaps are small, and not worth computing.
        return Blocks.cosines(self, left, right)

    def move(self, indices: Tensor, step_sizes: Tensor) -> None:
        rounds = round_robin(self.rows, self.like.device)
        earlier_pairs = indices // self.count * rounds.numel()
        pairs = rounds[indices % self.count] + earlier_pairs[:, None]
        super().move(pairs.flatten(), step_sizes.repeat_interleave(rounds.shape[1]))


PAIR_BLOCKS = {"givens": Givens, "matchings": Matchings}

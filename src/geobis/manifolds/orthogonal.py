"""Matrices with orthonormal columns or rows, whichever are fewer."""

import math
from typing import ClassVar

import torch
from torch import Tensor

from geobis.blocks.base import Blocks
from geobis.blocks.givens import PAIR_BLOCKS, generator_sizes
from geobis.blocks.plan import Plan
from geobis.blocks.probes import AT_THE_START, Count, probes
from geobis.blocks.projected import PROJECTED_BLOCKS
from geobis.kernels import reference
from geobis.kernels.matrices import Matrices
from geobis.kernels.operands import AllReduce, Direction
from geobis.kernels.rotations import polar_factor
from geobis.kernels.signs import matrix_sign
from geobis.layout import Layout
from geobis.manifolds.base import COMPLEX_TYPES, Manifold
from geobis.numerics.norms import frobenius_norms, matrix_sizes
from geobis.numerics.stiefel import RETRACTIONS, project_tangent

# Columns are checked or corrected this many at a time, so that neither copies the whole matrix.
PANEL = 256
# Up to this many columns, the exact error costs no more than a step.
FEW_COLUMNS = 64


def _excess(point: Tensor, begin: int, over_rows: AllReduce | None = None) -> Tensor:
    """XᴴX − I, for one panel of columns against itself and all earlier ones."""
    end = begin + PANEL
    gram = point[..., :end].mH @ point[..., begin:end]
    if over_rows:
        gram = over_rows(gram)
    gram.diagonal(-begin, -2, -1).sub_(1)
    return gram


def _bounded(excess: Tensor) -> Tensor:
    """The excess at a norm of at most 1/4. Far off the manifold, a full correction diverges."""
    return excess.div_(torch.linalg.matrix_norm(excess, keepdim=True).clamp_(min=0.25) * 4)


class Orthogonal(Manifold):
    """The Stiefel manifold XᴴX = I with the Euclidean metric; if square, the orthogonal group.

    The Riemannian gradient is ξ = G − X·sym(XᴴG). A wide matrix is stepped as its transpose.
    """

    block_kinds: ClassVar[tuple[str, ...]] = ("givens", "matchings", "rows", "columns")
    dtypes = (*Manifold.dtypes, *COMPLEX_TYPES)
    options = ("radius", "gain")
    geoopt_name = "Stiefel"
    embedded = True
    drifts = True
    takes_signs = True
    #: Whether a turn within the span of the columns counts as no move.
    horizontal = False

    def project(self, matrices: Tensor) -> Tensor:
        return polar_factor(matrices).to(matrices.dtype)

    def error(self, matrices: Tensor) -> Tensor:
        panels = range(0, matrices.shape[-1], PANEL)
        return torch.stack([_excess(matrices, begin).abs().max() for begin in panels]).max()

    def quick_error(self, matrices: Tensor, turn: int) -> Tensor:
        if matrices.shape[-1] <= FEW_COLUMNS:
            return Orthogonal.error(self, matrices)
        # An entry of (XᴴX − I)z is about as large as the norm of that row of XᴴX − I.
        vectors = probes(matrices.shape[-1], turn + AT_THE_START, matrices).T.to(matrices.dtype)
        return (matrices.mH @ (matrices @ vectors) - vectors).abs().max()

    def sides(self, layout: Layout) -> list[Layout]:
        return [layout._replace(transposed=layout.rows < layout.columns)]

    def correct(self, point: Tensor, over_rows: AllReduce | None = None) -> None:
        # Gram–Schmidt between panels and a Newton–Schulz step inside one take one product in all.
        for begin in range(0, point.shape[-1], PANEL):
            excess = _excess(point, begin, over_rows)
            excess[:, begin:] /= 2
            point[..., begin : begin + PANEL] -= point[..., : begin + PANEL] @ _bounded(excess)

    def drift_of(self, weights: Tensor, columns: Tensor, radii: Tensor | None) -> Tensor:
        gram = weights.mH @ weights.index_select(2, columns)
        if radii is not None:
            gram = gram / radii[..., None] ** 2
        identity = torch.arange(gram.shape[1], device=gram.device)[:, None] == columns
        excess = gram - identity.to(gram.dtype)
        # Between two of these columns, each takes half of the correction.
        shared = identity.any(1, keepdim=True)
        return weights @ _bounded(torch.where(shared, excess / 2, excess))

    def coordinates(self, frame: Tensor, gradient: Tensor) -> Tensor:
        return self.tangent(frame, gradient)

    def tangent(self, frame: Tensor, coordinates: Tensor) -> Tensor:
        return project_tangent(frame, coordinates, self.horizontal)

    def descend(self, frame: Tensor, tangent: Tensor, step_sizes: float | Tensor) -> Tensor:
        # QR leaves no drift to correct.
        return RETRACTIONS["qr"](frame.clone(), tangent * -step_sizes)

    def size_count(self, rows: int, columns: int) -> int:
        # With one size for each row, a thin matrix's generator would no longer have low rank.
        return rows if rows == columns else 1

    def tangent_sizes(self, points: Matrices, vectors: Matrices, step: Count) -> Tensor:
        if points.rows == points.columns:
            return generator_sizes(points, vectors, step)
        factor = math.sqrt(points.rows / points.columns)
        return matrix_sizes(generator_sizes(points, vectors, step, factor))

    def fuses(self, plan: Plan) -> bool:
        # Otherwise `blocks` multiplies by what is followed, so it must exist.
        is_square = plan.layout.rows == plan.layout.columns
        return plan.blocks == "givens" and (is_square or plan.normalised or plan.signed)

    def update_momentum(self, points: Matrices, direction: Direction, plan: Plan) -> Direction:
        direction = super().update_momentum(points, direction, plan)
        # A rotation carries the momentum along. After any other move it must be projected.
        if plan.blocks in PROJECTED_BLOCKS:
            for carried in direction.carried:
                vectors = carried.tensor
                project_tangent(points.points(), vectors, self.horizontal, out=vectors)
        return direction

    def blocks(self, points: Matrices, direction: Direction, plan: Plan) -> Blocks:
        count, rows, columns = points.shape
        if direction.scales is not None and rows > columns and not self.horizontal:
            # This factor gives an entry of ΩX the size 1 under pure noise, whatever the shape.
            factor = math.sqrt((1 + columns / rows) / 2)
            direction = direction._replace(scales=direction.scales.expand(count, rows) * factor)
        if plan.blocks in PROJECTED_BLOCKS:
            tangent = self._followed_tangent(points, direction)
            return PROJECTED_BLOCKS[plan.blocks](points, direction, plan, tangent, self.horizontal)
        if direction.scales is None and rows > columns and not direction.signed:
            # Rotating rows by skew(GXᴴ) would halve the part of ξ outside the span of X.
            point = points.points()
            followed = direction.gradient.read()
            doubled = torch.baddbmm(followed, point, point.mH @ followed, beta=2, alpha=-1)
            direction = direction.updated(Matrices.of(doubled))
        return PAIR_BLOCKS[plan.blocks](points, direction, plan, unit_rows=rows == columns)

    def _followed_tangent(self, points: Matrices, direction: Direction) -> Tensor:
        """The tangent along which the points are to descend, in new memory."""
        point = points.points()
        followed = direction.gradient.read()
        if direction.scales is not None:
            tangent = self.scaled_tangent(point, followed, direction.scales)
        elif direction.gradient in direction.carried:
            # The momentum itself is followed, and it has been projected.
            tangent = followed.clone()
        else:
            tangent = self.tangent(point, followed)

        if not direction.signed:
            return tangent if points.radii is None else tangent.div_(points.radii[..., None])
        # A sign is not quite tangent, so its projection is brought back to the point's norm.
        tangent = self.tangent(point, matrix_sign(tangent))
        tangent /= frobenius_norms(tangent).clamp_(min=1e-30) / math.sqrt(points.columns)
        if direction.moving is not None:
            tangent *= direction.moving[:, None, None]
        return tangent

    def scaled_tangent(self, point: Tensor, followed: Tensor, scales: Tensor) -> Tensor:
        """ΩX for the generator of `Givens`. Ω itself is formed only if the matrix is square."""
        if point.shape[1] == point.shape[2]:
            return reference.generators(followed @ point.mH, scales) @ point
        tangent = torch.baddbmm(followed, point, followed.mH @ point, alpha=-1)
        return tangent.div_(scales[:, :1, None] * math.sqrt(2))

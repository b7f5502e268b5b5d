"""Matrices with orthonormal columns or rows, whichever are fewer; and the subspaces they span."""

import math
from typing import ClassVar

import torch
from torch import Tensor

from geobis.geometry.base import Blocks, Count, Direction, Frame, Geometry, Split
from geobis.geometry.givens import PAIR_BLOCKS, generator_sizes
from geobis.geometry.layout import Layout
from geobis.geometry.stiefel import (
    PROJECTED_BLOCKS,
    StiefelFrame,
    matrix_sizes,
    project_tangent,
)
from geobis.kernels import backend, reference
from geobis.kernels.matrices import Matrices
from geobis.kernels.operands import Seam
from geobis.kernels.rotations import polar_factor

# Columns checked or corrected at once, so that neither takes a second copy of the matrix.
PANEL = 256


def _excess(point: Tensor, begin: int, over_rows: Seam | None = None) -> Tensor:
    """XᴴX − I, for one panel of columns against itself and all earlier ones."""
    end = begin + PANEL
    gram = point[..., :end].mH @ point[..., begin:end]
    gram = over_rows(gram) if over_rows else gram
    gram.diagonal(-begin, -2, -1).sub_(1)
    return gram


def _bounded(excess: Tensor) -> Tensor:
    """Far off the manifold the full correction would diverge."""
    return excess.div_(torch.linalg.matrix_norm(excess, keepdim=True).clamp_(min=0.25) * 4)


class Orthogonal(Geometry):
    """The Stiefel manifold XᴴX = I with the Euclidean metric; if square, the orthogonal group.

    The Riemannian gradient is ξ = G − X·sym(XᴴG). A wide matrix is stepped as its transpose.
    """

    block_kinds: ClassVar[tuple[str, ...]] = ("givens", "matchings", "rows", "columns")
    dtypes = (*Geometry.dtypes, torch.complex64, torch.complex128)
    drifts = takes_signs = True
    scale_options = ("radius", "gain")

    def passes(self, layout: Layout) -> list[Layout]:
        return [layout._replace(transposed=layout.rows < layout.columns)]

    def project(self, matrices: Tensor) -> Tensor:
        return polar_factor(matrices).to(matrices.dtype)

    def error(self, matrices: Tensor) -> Tensor:
        panels = range(0, matrices.shape[-1], PANEL)
        return torch.stack([_excess(matrices, begin).abs().max() for begin in panels]).max()

    def correct(self, point: Tensor, over_rows: Seam | None = None) -> None:
        # Gram–Schmidt between panels and a Newton–Schulz step inside one: one product in all.
        for begin in range(0, point.shape[-1], PANEL):
            excess = _excess(point, begin, over_rows)
            excess[:, begin:] /= 2
            point[..., begin : begin + PANEL] -= point[..., : begin + PANEL] @ _bounded(excess)

    def drift_of(self, weights: Tensor, columns: Tensor, radii: Tensor | None) -> Tensor:
        gram = weights.mH @ weights.index_select(2, columns)
        own = torch.arange(gram.shape[1], device=gram.device)[:, None] == columns
        excess = (gram if radii is None else gram / radii[..., None] ** 2) - own.to(gram.dtype)
        return weights @ _bounded(torch.where(own.any(1, keepdim=True), excess / 2, excess))

    def size_count(self, rows: int, columns: int) -> int:
        # With one size for each row, a thin matrix's generator would no longer have low rank.
        return rows if rows == columns else 1

    def tangent_sizes(self, points: Matrices, vectors: Matrices, step: Count) -> Tensor:
        if points.rows == points.columns:
            return generator_sizes(points, vectors, step)
        factor = math.sqrt(points.rows / points.columns)
        return matrix_sizes(generator_sizes(points, vectors, step, factor))

    gradient_sizes = tangent_sizes  # type: ignore[assignment]

    def blocks(self, points: Matrices, direction: Direction, split: Split) -> Blocks:
        scales, (count, rows, columns) = direction.scales, points.shape
        if scales is not None and rows > columns:
            # This factor gives an entry of ΩX the size 1 under pure noise, whatever the shape.
            scales = scales.expand(count, rows) * math.sqrt((1 + columns / rows) / 2)
            direction = direction._replace(scales=scales)
        if split.kind in PROJECTED_BLOCKS:
            return PROJECTED_BLOCKS[split.kind](points, direction, split, self._tangent, False)
        if scales is None and rows > columns and not direction.signed:
            # Rotating rows by skew(GXᴴ) would halve the part of ξ outside the span of X.
            point, followed = points.points(), points.kernels.mix(direction.blend).read()
            doubled = torch.baddbmm(followed, point, point.mH @ followed, beta=2, alpha=-1)
            direction = direction._replace(blend=direction.blend.settled(Matrices.of(doubled)))
        return PAIR_BLOCKS[split.kind](points, direction, split, unit_rows=rows == columns)

    def frame(self, point: Tensor) -> Frame:
        return StiefelFrame(point, horizontal=False)

    def _tangent(self, point: Tensor, direction: Direction, followed: Tensor) -> Tensor:
        """ΩX, without Ω unless the matrix is square."""
        if direction.scales is None:
            return project_tangent(point, followed, horizontal=False)
        if point.shape[1] == point.shape[2]:
            return reference.generators(followed @ point.mH, direction.scales) @ point
        tangent = torch.baddbmm(followed, point, followed.mH @ point, alpha=-1)
        return tangent.div_(direction.scales[:, :1, None] * math.sqrt(2))


class Grassmann(Orthogonal):
    """Subspaces, each held as an orthonormal basis. The gradient is ξ = G − XXᵀG."""

    block_kinds = ("columns", "rows")
    dtypes = Geometry.dtypes

    def tangent_sizes(self, points: Matrices, vectors: Matrices, step: Count) -> Tensor:
        tangent = project_tangent(points.points(), vectors.read(), horizontal=True)
        share = 1 - points.columns / points.rows
        return matrix_sizes(backend(tangent).row_sizes(tangent)) / math.sqrt(share)

    gradient_sizes = tangent_sizes

    def blocks(self, points: Matrices, direction: Direction, split: Split) -> Blocks:
        return PROJECTED_BLOCKS[split.kind](points, direction, split, self._tangent, True)

    def _tangent(self, point: Tensor, direction: Direction, followed: Tensor) -> Tensor:
        tangent = project_tangent(point, followed, horizontal=True)
        return tangent if direction.scales is None else tangent.div_(direction.scales[..., None])

    def frame(self, point: Tensor) -> Frame:
        return StiefelFrame(point, horizontal=True)

"""Symmetric positive-definite matrices, with the affine-invariant metric tr(X⁻¹UX⁻¹V)."""

import math

import torch
from torch import Tensor

from geobis.geometry.base import Frame
from geobis.geometry.hyperbolic import LONGEST_STEP
from geobis.geometry.layout import Layout
from geobis.geometry.unsplit import Unsplit
from geobis.kernels.operands import decomposed, widen
from geobis.kernels.rotations import identity_like

# Eigenvalues are kept this many rounding errors of a matrix's norm above zero.
MARGIN = 8.0
# The largest entry stays in these bounds, so that no product overflows or vanishes.
SCALES = {torch.float32: (1e-18, 1e18), torch.float64: (1e-100, 1e100)}


def symmetric(matrices: Tensor) -> Tensor:
    """The symmetric part."""
    return (matrices + matrices.mT) / 2


def _largest(matrices: Tensor) -> Tensor:
    return matrices.diagonal(dim1=1, dim2=2).abs().amax(1)[:, None, None]


def _margin(like: Tensor) -> float:
    return MARGIN * math.sqrt(like.shape[-1]) * torch.finfo(like.dtype).eps


def _falls_below(matrices: Tensor, floors: Tensor) -> Tensor:
    """Which matrices have an eigenvalue below their floor."""
    shifted = torch.addcmul(matrices, floors, identity_like(matrices), value=-1)
    return torch.linalg.cholesky_ex(shifted).info[:, None, None] != 0


class SPD(Unsplit):
    """The gradient is X·sym(G)·X, and steps follow geodesics."""

    retractions = ("exp",)
    dtypes = (torch.float32, torch.float64)
    advice = (
        "It must be symmetric, and positive definite by more than its rounding: for a condition "
        "number above 1e5, use float64."
    )

    def passes(self, layout: Layout) -> list[Layout]:
        if layout.rows != layout.columns:
            raise ValueError(
                f"manifold='spd' takes square matrices, not {layout.rows}×{layout.columns}. "
                "Give a shape that ends in two equal sizes."
            )
        return [layout]

    def dimension(self, rows: int, columns: int) -> int:
        return rows * (rows + 1) // 2

    def project(self, matrices: Tensor) -> Tensor:
        def raised(wide: Tensor) -> Tensor:
            values, vectors = torch.linalg.eigh(wide)
            scales = values.abs().amax(1, keepdim=True).clamp(min=SCALES[matrices.dtype][0])
            lacking = (_margin(matrices) * scales - values).clamp(min=0)
            return symmetric(wide + vectors * lacking[:, None] @ vectors.mT)

        return decomposed(raised, symmetric(widen(matrices))).to(matrices.dtype)

    def error(self, matrices: Tensor) -> Tensor:
        # The boundary is infinitely far away, so the error jumps there.
        scales = _largest(matrices).clamp(min=torch.finfo(matrices.dtype).tiny)
        outside = _falls_below(symmetric(widen(matrices)), widen(scales) * _margin(matrices) / 4)
        return ((matrices - matrices.mT).abs() / scales).maximum(outside.to(scales.dtype)).max()

    def frame(self, point: Tensor) -> Frame:
        return _CholeskyFrame(point)


class _CholeskyFrame(Frame):
    """With X = LLᵀ, the tangent LSLᵀ has the coordinates S."""

    def __init__(self, point: Tensor) -> None:
        self.point, self.factor = point, torch.linalg.cholesky_ex(point).L

    def coordinates(self, gradient: Tensor) -> Tensor:
        # The skew part is normal, and goes first so that its rounding is not magnified.
        return symmetric(self.factor.mT @ symmetric(gradient) @ self.factor)

    def descend(self, tangent: Tensor, step_sizes: float | Tensor) -> Tensor:
        point, factor, identity = self.point, self.factor, identity_like(self.point)
        # The largest row sum bounds every eigenvalue.
        reach = tangent.abs().sum(2, keepdim=True).amax(1, keepdim=True)
        step = tangent * -(LONGEST_STEP / reach).clamp_(max=step_sizes).nan_to_num_()
        moved = symmetric(torch.baddbmm(point, factor @ _expm1(step), factor.mT))
        floors = _margin(point) * _largest(point).maximum(_largest(moved))
        if (short := _falls_below(moved, floors / 2)).any():
            moved.addcmul_(floors * short, identity)
        scales = _largest(moved)
        return moved.mul_(scales.clamp(*SCALES[point.dtype]) / scales)


def _expm1(steps: Tensor) -> Tensor:
    """exp(S) − I for symmetric S. A usual step needs two or three terms of the series."""
    reach = float(steps.abs().sum(2).max())
    halvings = max(math.frexp(2 * reach)[1], 0)
    steps, reach, terms = steps * 0.5**halvings, reach * 0.5**halvings, 1
    while reach ** (terms + 1) / math.factorial(terms + 1) > torch.finfo(steps.dtype).eps / 2:
        terms += 1
    total = steps / terms
    for term in range(terms - 1, 0, -1):
        total = torch.baddbmm(steps, steps, total, beta=1 / term, alpha=1 / term)
    for _ in range(halvings):
        total = torch.baddbmm(total, total, total, beta=2)
    return total

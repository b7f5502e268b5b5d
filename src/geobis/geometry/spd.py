"""Positive-definite matrices, real or complex, with the affine-invariant metric tr(X⁻¹UX⁻¹V)."""

import math

import torch
from torch import Tensor

from geobis.geometry.base import Frame
from geobis.geometry.hyperbolic import LONGEST_STEP
from geobis.geometry.layout import Layout
from geobis.geometry.unsplit import Unsplit
from geobis.kernels.operands import decomposed, widen
from geobis.kernels.rotations import identity_like

# Scaled to a unit diagonal, a matrix keeps its eigenvalues this many rounding errors above zero.
MARGIN = 8.0
# The largest asymmetry that counts as rounding, over the largest entry.
ASYMMETRY = 1e-4


def symmetric(matrices: Tensor) -> Tensor:
    """The symmetric, or Hermitian, part."""
    return torch.add(matrices / 2, matrices.mH, alpha=0.5)


def _diagonal(matrices: Tensor) -> Tensor:
    return matrices.real.diagonal(0, -2, -1)[..., None, :]


def _largest(matrices: Tensor) -> Tensor:
    return _diagonal(matrices).abs().amax(-1, keepdim=True)


def _margin(size: int, dtype: torch.dtype) -> float:
    return MARGIN * math.sqrt(size) * torch.finfo(dtype).eps


def _floors(matrices: Tensor, dtype: torch.dtype) -> Tensor:
    """The rounding of each entry of the diagonal, which may have a unit of its own."""
    sizes = _diagonal(matrices).clamp(min=_largest(matrices) * torch.finfo(dtype).eps)
    return sizes * _margin(matrices.shape[-1], dtype)


def _falls_below(matrices: Tensor, floors: Tensor) -> Tensor:
    """Which matrices are not positive definite, once their diagonal has lost the floors."""
    shifted = matrices - floors * identity_like(matrices)
    return torch.linalg.cholesky_ex(shifted).info[..., None, None] != 0


def _errors(matrices: Tensor, dtype: torch.dtype) -> Tensor:
    wide = widen(matrices)
    wide = wide / (scales := _largest(wide)).masked_fill(scales == 0, 1)
    # The boundary is infinitely far away, so the error jumps there.
    outside = _falls_below(symmetric(wide), _floors(wide, dtype) / 4)
    return (wide - wide.mH).abs().amax((-2, -1), keepdim=True).maximum(outside.to(scales.dtype))


def is_unsound(matrices: Tensor, dtype: torch.dtype) -> Tensor:
    """Which matrices, once rounded to this type, an optimizer would refuse."""
    return ~(_errors(matrices, dtype) <= ASYMMETRY)


class SPD(Unsplit):
    """The gradient is X·sym(G)·X, and steps follow geodesics."""

    retractions = ("exp",)
    dtypes = (torch.float32, torch.float64, torch.complex64, torch.complex128)

    def advice(self, dtype: torch.dtype) -> str:
        return (
            "It must be symmetric, and positive definite by more than its rounding. A covariance "
            "of channels that sum to zero, or of too few samples, is singular: drop a channel, or "
            "add a small multiple of the identity."
        ) + " For a condition number above 1e5, compute it in float64." * (
            dtype.to_real() != torch.float64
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
            floors = values.abs().amax(1, keepdim=True) * _margin(wide.shape[-1], matrices.dtype)
            lacking = (floors.clamp(min=torch.finfo(matrices.dtype).tiny) - values).clamp(min=0)
            return symmetric(wide + vectors * lacking[:, None] @ vectors.mH)

        return decomposed(raised, symmetric(widen(matrices))).to(matrices.dtype)

    def error(self, matrices: Tensor) -> Tensor:
        return _errors(matrices, matrices.dtype).max().to(matrices.dtype.to_real())

    def frame(self, point: Tensor) -> Frame:
        return _CholeskyFrame(point)


class _CholeskyFrame(Frame):
    """With X = LLᵀ, the tangent LSLᵀ has the coordinates S."""

    def __init__(self, point: Tensor) -> None:
        # The step is taken at a size near 1. A power of two rounds nothing.
        self.point, self.unit = point, _largest(point).log2().floor_().exp2_()
        self.factor = torch.linalg.cholesky_ex(point / self.unit).L

    def coordinates(self, gradient: Tensor) -> Tensor:
        # The skew part is normal, and goes first so that its rounding is not magnified.
        return symmetric(self.factor.mH @ symmetric(gradient * self.unit) @ self.factor)

    def descend(self, tangent: Tensor, step_sizes: float | Tensor) -> Tensor:
        point, factor, limits = self.point / self.unit, self.factor, torch.finfo(self.point.dtype)
        # The largest row sum bounds every eigenvalue.
        reach = tangent.abs().sum(2, keepdim=True).amax(1, keepdim=True)
        step = tangent * -(LONGEST_STEP / reach).clamp_(max=step_sizes).nan_to_num_()
        moved = symmetric(torch.baddbmm(point, factor @ _expm1(step), factor.mH))
        floors = _floors(point, point.dtype).maximum(_floors(moved, point.dtype))
        # Channels that share a unit go on sharing it, which bounds the condition number.
        margin = _margin(point.shape[-1], point.dtype)
        alike = _diagonal(point).amin(-1, keepdim=True) > margin * _largest(point) / 8
        floors = floors.amax(-1, keepdim=True).where(alike, floors)
        if (short := _falls_below(moved, floors / 2)).any():
            moved.addcmul_(floors * short, identity_like(point))
        # Only the ends of the type's own range stop it.
        least = limits.tiny / _diagonal(moved).amin(-1, keepdim=True)
        return moved.mul_(self.unit.clamp(least, limits.max / 4 / _largest(moved)))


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

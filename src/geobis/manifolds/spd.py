"""Positive-definite matrices, real or complex, with the affine-invariant metric tr(X⁻¹UX⁻¹V)."""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from geobis.kernels.rotations import identity_like
from geobis.kernels.widths import decomposed, widen
from geobis.manifolds.base import COMPLEX_TYPES, FLOAT_TYPES
from geobis.manifolds.dense import DenseManifold
from geobis.numerics.norms import dot
from geobis.numerics.refusals import refuse
from geobis.numerics.smooth import log_of_square, log_with_spectrum, polar, ratio, root
from geobis.numerics.triangles import upper_entries
from geobis.updates.scales import positive

# Scaled to a unit diagonal, a matrix keeps its eigenvalues this many rounding errors above zero.
MARGIN = 8.0
# The largest asymmetry that counts as rounding, over the largest entry.
ASYMMETRY = 1e-4
# No eigenvalue changes by more than the exponential of this in one step.
LONGEST_STEP = 10.0
NEWTON_ITERATIONS = 3


class CholeskyFrame(NamedTuple):
    """With X = unit·LLᴴ, the tangent unit·LSLᴴ has the coordinates S."""

    point: Tensor
    #: A power of two near X's size. Dividing by it rounds nothing, and keeps products in range.
    unit: Tensor
    factor: Tensor


class SPD(DenseManifold):
    """The gradient is X·sym(G)·X, and steps follow geodesics."""

    dtypes = (*FLOAT_TYPES, *COMPLEX_TYPES)
    geoopt_name = "SymmetricPositiveDefinite"
    square = True
    has_boundary = True

    def project(self, matrices: Tensor) -> Tensor:
        def raised(wide: Tensor) -> Tensor:
            values, vectors = torch.linalg.eigh(wide)
            floors = values.abs().amax(1, keepdim=True) * _margin(wide.shape[-1], matrices.dtype)
            lacking = (floors.clamp(min=torch.finfo(matrices.dtype).tiny) - values).clamp(min=0)
            return _symmetric(wide + vectors * lacking[:, None] @ vectors.mH)

        return decomposed(raised, _symmetric(widen(matrices))).to(matrices.dtype)

    def error(self, matrices: Tensor) -> Tensor:
        return _errors(matrices, matrices.dtype).max().to(matrices.dtype.to_real())

    def advice(self, dtype: torch.dtype) -> str:
        advice = (
            "It must be symmetric, and positive definite by more than its rounding. A covariance "
            "of channels that sum to zero, or of too few samples, is singular: drop a channel, or "
            "add a small multiple of the identity."
        )
        if dtype.to_real() != torch.float64:
            advice += " For a condition number above 1e5, compute it in float64."
        return advice

    def caution(self, dtype: torch.dtype) -> str:
        advice = self.advice(dtype).rstrip(".")
        return f"its least eigenvalues are raised, and hardly move there. {advice}"

    def dimension(self, rows: int, columns: int) -> int:
        return rows * (rows + 1) // 2

    def frame(self, point: Tensor) -> CholeskyFrame:
        unit = _largest(point).log2().floor_().exp2_()
        return CholeskyFrame(point, unit, torch.linalg.cholesky_ex(point / unit).L)

    def coordinates(self, frame: CholeskyFrame, gradient: Tensor) -> Tensor:
        # The skew part is normal. It is removed first, so that its rounding is not magnified.
        return _symmetric(frame.factor.mH @ _symmetric(gradient * frame.unit) @ frame.factor)

    def descend(self, frame: CholeskyFrame, tangent: Tensor, step_sizes: float | Tensor) -> Tensor:
        point = frame.point / frame.unit
        # The largest row sum bounds every eigenvalue.
        reach = tangent.abs().sum(2, keepdim=True).amax(1, keepdim=True)
        step = tangent * -(LONGEST_STEP / reach).clamp_(max=step_sizes).nan_to_num_()
        moved = _symmetric(torch.baddbmm(point, frame.factor @ _expm1(step), frame.factor.mH))
        _keep_definite_(moved, point)
        # The scale stops only at the ends of the type's own range.
        limits = torch.finfo(point.dtype)
        least = limits.tiny / _diagonal(moved).amin(-1, keepdim=True)
        most = limits.max / 4 / _largest(moved)
        return moved.mul_(frame.unit.clamp(least, most))

    def away_from_boundary(self, point: Tensor, gradient: Tensor) -> Tensor:
        def downhill(matrices: Tensor) -> Tensor:
            values, vectors = torch.linalg.eigh(_symmetric(matrices))
            return vectors * (-values).clamp(min=0)[:, None] @ vectors.mH

        growth = _symmetric(decomposed(downhill, gradient))
        return point + growth / positive(_largest(growth)) * _largest(point).clamp(min=1)

    def check_points(self, name: str, points: Tensor, dtype: torch.dtype) -> None:
        unsound = ~(_errors(points.detach(), dtype) <= ASYMMETRY)
        refuse(unsound, f"{name} is not positive definite. {self.advice(dtype)}")

    def distance(self, x: Tensor, y: Tensor) -> Tensor:
        _, logarithm = _logarithm(x, y)
        entries = logarithm.flatten(-2)
        return root(dot(entries, entries))[..., 0]

    def expmap(self, x: Tensor, u: Tensor) -> Tensor:
        factor = _factor(x)
        half = factor @ torch.linalg.matrix_exp(_whitened(factor, u).contiguous() / 2)
        return _symmetric(half @ half.mH)

    def logmap(self, x: Tensor, y: Tensor) -> Tensor:
        factor, logarithm = _logarithm(x, y)
        return _symmetric(factor @ logarithm @ factor.mH)

    def features(self, x: Tensor, u: Tensor) -> Tensor:
        # They are turned from the frame of the Cholesky factor into that of the symmetric root.
        factor = _factor(x)
        turn = polar(factor)
        whitened = turn @ _whitened(factor, u) @ turn.mH
        imaginary = [upper_entries(whitened.imag, 1)] if x.is_complex() else []
        return torch.cat([upper_entries(whitened.real, 0), *imaginary], -1)

    def centre(self, points: Tensor, weights: Tensor) -> Tensor:
        # Scales are averaged by their logarithms, or the largest matrix would swamp the others.
        scales = _largest(points)
        return super().centre(points / scales, weights) * (scales.log() * weights).sum(0).exp()

    def pull(self, x: Tensor, points: Tensor, weights: Tensor) -> tuple[Tensor, Tensor]:
        factor = _factor(x)
        roots = _solved(factor, identity_like(x)) @ _factor(points)
        logarithms, vectors, values = log_with_spectrum(roots)
        # A product with the Hessian costs a tenth of the decomposition, so take Newton's step.
        halves = ((values.mT - values) / 2).square()
        stiffness = weights.detach() / ratio(torch.tanh, halves)

        def hessian(tangent: Tensor) -> Tensor:
            return (vectors @ (vectors.mH @ tangent @ vectors * stiffness) @ vectors.mH).sum(0)

        step = _conjugate_gradients(hessian, (logarithms * weights).sum(0))
        return _symmetric(factor @ step @ factor.mH), step.detach().flatten(-2)


def _symmetric(matrices: Tensor) -> Tensor:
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
    """Each matrix's asymmetry, or 1 if it is not safely positive definite in this type."""
    wide = widen(matrices)
    scales = _largest(wide)
    wide = wide / scales.masked_fill(scales == 0, 1)
    outside = _falls_below(_symmetric(wide), _floors(wide, dtype) / 4)
    asymmetry = (wide - wide.mH).abs().amax((-2, -1), keepdim=True)
    return asymmetry.maximum(outside.to(scales.dtype))


def _keep_definite_(moved: Tensor, start: Tensor) -> None:
    """Raise the diagonal of each matrix that a step has brought within rounding of singular."""
    floors = _floors(start, start.dtype).maximum(_floors(moved, start.dtype))
    # Channels that share a unit go on sharing it, which bounds the condition number.
    margin = _margin(start.shape[-1], start.dtype)
    alike = _diagonal(start).amin(-1, keepdim=True) > margin * _largest(start) / 8
    floors = floors.amax(-1, keepdim=True).where(alike, floors)
    short = _falls_below(moved, floors / 2)
    if short.any():
        moved.addcmul_(floors * short, identity_like(start))


def _expm1(steps: Tensor) -> Tensor:
    """exp(S) − I for symmetric S. A usual step needs two or three terms of the series."""
    reach = float(steps.abs().sum(2).max())
    halvings = max(math.frexp(2 * reach)[1], 0)
    steps = steps * 0.5**halvings
    reach *= 0.5**halvings
    terms = 1
    while reach ** (terms + 1) / math.factorial(terms + 1) > torch.finfo(steps.dtype).eps / 2:
        terms += 1
    total = steps / terms
    for term in range(terms - 1, 0, -1):
        total = torch.baddbmm(steps, steps, total, beta=1 / term, alpha=1 / term)
    for _ in range(halvings):
        total = torch.baddbmm(total, total, total, beta=2)
    return total


def _factor(matrices: Tensor) -> Tensor:
    return torch.linalg.cholesky_ex(_symmetric(matrices)).L


def _solved(factor: Tensor, matrices: Tensor) -> Tensor:
    """L⁻¹M."""
    return torch.linalg.solve_triangular(factor, matrices, upper=False)


def _whitened(factor: Tensor, u: Tensor) -> Tensor:
    """L⁻¹UL⁻ᴴ."""
    return _symmetric(_solved(factor, _solved(factor, u).mH))


def _logarithm(x: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
    """X's factor L, and log(L⁻¹YL⁻ᴴ), from a root that is exactly I where Y is X."""
    factor, other = _factor(x), _factor(y)
    near = identity_like(x) + _solved(factor, other - factor)
    # Adding I would round a far smaller Y away.
    shrunk = near.real.diagonal(0, -2, -1).amin(-1)[..., None, None] < 0.5
    return factor, log_of_square(torch.where(shrunk, _solved(factor, other), near))


def _conjugate_gradients(product: Callable[[Tensor], Tensor], residual: Tensor) -> Tensor:
    """A few iterations. Their weights are constants, so the result is linear in the residual."""

    def inner(left: Tensor, right: Tensor) -> Tensor:
        total = dot(left.detach().flatten(-2), right.detach().flatten(-2))[..., None]
        return total.masked_fill(total == 0, 1)

    solution = 0 * residual
    heading = residual
    squares = inner(residual, residual)
    for _ in range(NEWTON_ITERATIONS):
        pushed = product(heading)
        length = squares / inner(heading, pushed)
        solution = solution + length * heading
        residual = residual - length * pushed
        last_squares = squares
        squares = inner(residual, residual)
        heading = residual + squares / last_squares * heading
    return solution

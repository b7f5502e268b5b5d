"""Geodesics of positive-definite matrices, rotations and subspaces."""

import math
from abc import abstractmethod
from collections.abc import Callable

import torch
from torch import Tensor
from torch.linalg import svdvals

from geobis.geometry.constraints import tolerance_of
from geobis.geometry.factors import dot
from geobis.geometry.refusals import anywhere, is_recording, refuse
from geobis.geometry.spd import SPD, is_unsound, symmetric
from geobis.kernels.rotations import identity_like
from geobis.maps.base import Geodesics
from geobis.maps.smooth import arctangent, log_of_square, log_with_spectrum, polar, ratio, root

# With a cosine below this, the direction of a path is lost in float64.
LEAST_COSINE = 1e-7
NEWTON_ITERATIONS = 3


def _factor(matrices: Tensor) -> Tensor:
    return torch.linalg.cholesky_ex(symmetric(matrices)).L


def _under(factor: Tensor, matrices: Tensor) -> Tensor:
    return torch.linalg.solve_triangular(factor, matrices, upper=False)


def _whitened(factor: Tensor, u: Tensor) -> Tensor:
    return symmetric(_under(factor, _under(factor, u).mH))


def _upper(matrices: Tensor, offset: int) -> Tensor:
    """The entries from this diagonal on, row by row. One off the main diagonal stands for two."""
    size = matrices.shape[-1]
    rows, columns = torch.triu_indices(size, size, offset, device=matrices.device)
    entries = matrices[..., rows, columns]
    return entries.where(rows == columns, entries * math.sqrt(2))


class OnCone(Geodesics):
    def check(self, name: str, points: Tensor, dtype: torch.dtype) -> None:
        message = f"{name} is not positive definite. {SPD().advice(dtype)}"
        refuse(is_unsound(points.detach(), dtype), message)

    def _logarithm(self, x: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
        """X's factor L, and log(L⁻¹YL⁻ᵀ), from a root that is exactly I where Y is X."""
        factor, other = _factor(x), _factor(y)
        identity = torch.eye(x.shape[-1], dtype=x.dtype, device=x.device)
        near = identity + _under(factor, other - factor)
        # Adding I would round a far smaller Y away.
        shrunk = near.real.diagonal(0, -2, -1).amin(-1)[..., None, None] < 0.5
        return factor, log_of_square(torch.where(shrunk, _under(factor, other), near))

    def distance(self, x: Tensor, y: Tensor) -> Tensor:
        logarithm = self._logarithm(x, y)[1].flatten(-2)
        return root(dot(logarithm, logarithm))[..., 0]

    def expmap(self, x: Tensor, u: Tensor) -> Tensor:
        factor = _factor(x)
        coordinates = _whitened(factor, u)
        root = factor @ torch.linalg.matrix_exp(coordinates.contiguous() / 2)
        return symmetric(root @ root.mH)

    def logmap(self, x: Tensor, y: Tensor) -> Tensor:
        factor, logarithm = self._logarithm(x, y)
        return symmetric(factor @ logarithm @ factor.mH)

    def coordinates(self, x: Tensor, u: Tensor) -> Tensor:
        # Turned from the frame of the Cholesky factor into that of the symmetric root.
        turn = polar(factor := _factor(x))
        whitened = turn @ _whitened(factor, u) @ turn.mH
        imaginary = [_upper(whitened.imag, 1)] if x.is_complex() else []
        return torch.cat([_upper(whitened.real, 0), *imaginary], -1)

    def pull(self, x: Tensor, points: Tensor, weights: Tensor) -> tuple[Tensor, Tensor]:
        factor = _factor(x)
        roots = _under(factor, identity_like(x)) @ _factor(points)
        logarithms, vectors, values = log_with_spectrum(roots)
        # A product with the Hessian costs a tenth of the decomposition, so take Newton's step.
        halves = ((values.mT - values) / 2).square()
        stiffness = weights.detach() / ratio(torch.tanh, halves)

        def hessian(tangent: Tensor) -> Tensor:
            return (vectors @ (vectors.mH @ tangent @ vectors * stiffness) @ vectors.mH).sum(0)

        step = _conjugate_gradients(hessian, (logarithms * weights).sum(0))
        return symmetric(factor @ step @ factor.mH), step.detach().flatten(-2)


def _conjugate_gradients(product: Callable[[Tensor], Tensor], residual: Tensor) -> Tensor:
    """A few iterations. Their weights are constants, so the result is linear in the residual."""

    def inner(left: Tensor, right: Tensor) -> Tensor:
        total = dot(left.detach().flatten(-2), right.detach().flatten(-2))[..., None]
        return total.masked_fill(total == 0, 1)

    solution, heading, squares = 0 * residual, residual, inner(residual, residual)
    for _ in range(NEWTON_ITERATIONS):
        length = squares / inner(heading, pushed := product(heading))
        solution, residual = solution + length * heading, residual - length * pushed
        last, squares = squares, inner(residual, residual)
        heading = residual + squares / last * heading
    return solution


class _OfBases(Geodesics):
    """Orthonormal columns, with the metric of their entries. A path turns them by some angles."""

    cut: str

    def check(self, name: str, points: Tensor, dtype: torch.dtype) -> None:
        errors = (points.mT @ points - identity_like(points)).abs()
        advice = f"Call geobis.project_({name})."
        refuse(~(errors <= tolerance_of(dtype)), f"{name} is not orthonormal. {advice}")

    @abstractmethod
    def _cosines(self, x: Tensor, y: Tensor) -> Tensor:
        """A matrix whose singular values fall to zero where the path is no longer unique."""

    @abstractmethod
    def _angles(self, x: Tensor, y: Tensor) -> Tensor:
        """From singular values, which have no second derivative where they repeat."""

    def _is_cut(self, x: Tensor, y: Tensor, least: float = LEAST_COSINE) -> Tensor:
        return svdvals(self._cosines(x, y).detach())[..., -1] < least

    def check_path(self, x: Tensor, y: Tensor, dtype: torch.dtype) -> None:
        cut = self._is_cut(x, y, max(LEAST_COSINE, 2 * torch.finfo(dtype).eps))
        refuse(cut, f"x and y {self.cut}, so no one path between them is shortest. Move one.")

    def distance(self, x: Tensor, y: Tensor) -> Tensor:
        cut = self._is_cut(x, y)
        tangent = self.logmap(x, x.where(cut[..., None, None], y))
        squares = tangent.square().sum((-2, -1))
        if not (is_recording() or anywhere(cut)):
            return root(squares)
        # The others get constants, whose derivatives cannot be NaN.
        far = (each.where(cut[..., None, None], each.detach()) for each in (x, y))
        return root(self._angles(*far).square().sum(-1).where(cut, squares))


class OnRotations(_OfBases):
    cut = "differ by a half turn"

    def check(self, name: str, points: Tensor, dtype: torch.dtype) -> None:
        super().check(name, points, dtype)
        reflects = torch.linalg.slogdet(points.detach()).sign < 0
        refuse(reflects, f"{name} is a reflection, with a determinant of −1. Negate one row.")

    def _cosines(self, x: Tensor, y: Tensor) -> Tensor:
        return (x + y) / 2

    def _angles(self, x: Tensor, y: Tensor) -> Tensor:
        return 2 * torch.atan2(svdvals(y - x), svdvals(y + x).flip(-1))

    def logmap(self, x: Tensor, y: Tensor) -> Tensor:
        # The half turn H has the Cayley transform tan(θ/4), which is at most 1.
        change, identity = x.mT @ (y - x), identity_like(x)
        half = polar(identity + change / 2)
        quarter = torch.linalg.solve_ex(half + identity, half - identity).result
        return x @ arctangent((quarter - quarter.mT) / 2) * 4

    def expmap(self, x: Tensor, u: Tensor) -> Tensor:
        return x @ torch.linalg.matrix_exp((x.mT @ u - u.mT @ x).contiguous() / 2)

    def coordinates(self, x: Tensor, u: Tensor) -> Tensor:
        return _upper(x.mT @ u - u.mT @ x, 1) / 2

    def centre(self, points: Tensor, weights: Tensor) -> Tensor:
        left, _, right = torch.linalg.svd(super().centre(points, weights))
        weakest = torch.linalg.slogdet(left @ right).sign[..., None, None] * left[..., -1:]
        return torch.cat([left[..., :-1], weakest], -1) @ right


class OnSubspaces(_OfBases):
    cut = "are at right angles in some direction"

    def _cosines(self, x: Tensor, y: Tensor) -> Tensor:
        return x.mT @ y

    def _outside(self, x: Tensor, u: Tensor) -> Tensor:
        return u - x @ torch.linalg.solve_ex(x.mT @ x, x.mT @ u).result

    def _angles(self, x: Tensor, y: Tensor) -> Tensor:
        return torch.atan2(svdvals(self._outside(x, y)), svdvals(x.mT @ y).flip(-1))

    def logmap(self, x: Tensor, y: Tensor) -> Tensor:
        # In the basis of y that is nearest to x, tan(θ/2) is sin θ over 1 + cos θ.
        turn = polar(y.mT @ x)
        halves = torch.linalg.inv_ex(identity_like(x) + x.mT @ y @ turn).inverse
        return 2 * arctangent(self._outside(x, y - x) @ turn @ halves)

    def expmap(self, x: Tensor, u: Tensor) -> Tensor:
        u = self._outside(x, u)
        gram, count = u.mT @ u, x.shape[-1]
        rows = [0 * gram, -gram], [0 * gram + identity_like(x), 0 * gram]
        flow = torch.linalg.matrix_exp(torch.cat([torch.cat(row, -1) for row in rows], -2))
        return x @ flow[..., :count, :count] + u @ flow[..., count:, :count]

    def coordinates(self, x: Tensor, u: Tensor) -> Tensor:
        return u.flatten(-2)

    def centre(self, points: Tensor, weights: Tensor) -> Tensor:
        side_by_side = torch.cat((points * weights.sqrt()).unbind(), -1)
        return torch.linalg.svd(side_by_side, full_matrices=False).U[..., : points.shape[-1]]

    def represent(self, mean: Tensor, points: Tensor) -> Tensor:
        first = mean.where(self._is_cut(mean, points[0])[..., None, None], points[0])
        return mean @ polar(mean.mT @ first)

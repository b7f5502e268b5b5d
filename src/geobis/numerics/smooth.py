"""Functions whose derivatives are right where the usual formulas divide by zero."""

from collections.abc import Callable
from itertools import permutations
from typing import Any

import numpy as np
import torch
from torch import Tensor

from geobis.kernels.rotations import identity_like
from geobis.numerics.refusals import anywhere, is_recording

# Below this square, three terms of a series are exact in float64.
SMALL = 1e-5
#: For each odd function, the coefficients of t³ and t⁵.
SERIES: dict[Callable[..., Tensor], tuple[float, float]] = {
    torch.sin: (-1 / 6, 1 / 120),
    torch.sinh: (1 / 6, 1 / 120),
    torch.tanh: (-1 / 3, 2 / 15),
    torch.asinh: (-1 / 6, 3 / 40),
    torch.atan: (-1 / 3, 1 / 5),
}
# What stands for a root of zero under `torch.func`'s derivatives. Float32 can hold it.
LEAST_ROOT = 1e-25
# Of the trapezoidal rule in log s, which ends this far below and above the eigenvalues' logarithms.
NODES = 160
BELOW = 36
ABOVE = 18
# Up to this condition number, the quicker decomposition of a square keeps twelve digits.
WELL_CONDITIONED = 1e4


def ratio(function: Callable[..., Tensor], squares: Tensor) -> Tensor:
    """f(t)/t as a function of t², for an f in `SERIES`."""
    small = squares < SMALL
    cubic, quintic = SERIES[function]
    roots = squares.masked_fill(small, 0.25).sqrt()
    near = squares.masked_fill(~small, 0)
    return torch.where(small, 1 + near * (cubic + near * quintic), function(roots) / roots)


def cosine(sine: Callable[..., Tensor], squares: Tensor) -> Tensor:
    """cos t or cosh t as a function of t², from its half-angle formula."""
    return 1 + 3 * SERIES[sine][0] * squares * ratio(sine, squares / 4).square()


def under_transformed_derivative() -> bool:
    """Whether `torch.func` is taking a derivative."""
    levels = torch._C._functorch.get_interpreter_stack() or ()
    return any(level.key().name in ("Grad", "Jvp") for level in levels)


def root(squares: Tensor) -> Tensor:
    """The square root. At zero its slope is 0, and its square still has the right derivatives."""
    zero = squares == 0
    if torch.compiler.is_compiling() or torch.jit.is_tracing():
        return squares.masked_fill(zero, 1).sqrt().masked_fill(zero, 0)
    if under_transformed_derivative():
        # There is no graph to ask, but 2d / 2d is right for any d that is not quite zero.
        return torch.where(zero, squares + LEAST_ROOT**2, squares).sqrt()
    return _Root.apply(squares)


class _Root(torch.autograd.Function):
    @staticmethod
    def forward(squares: Tensor) -> Tensor:
        return squares.sqrt()

    @staticmethod
    def setup_context(context: Any, inputs: Any, roots: Tensor) -> None:
        context.save_for_backward(roots)
        context.save_for_forward(roots)

    @staticmethod
    def vmap(info: Any, axes: tuple[int], squares: Tensor) -> tuple[Tensor, int]:
        return _Root.apply(squares), axes[0]

    @staticmethod
    def jvp(context: Any, change: Tensor) -> Tensor:
        (roots,) = context.saved_tensors
        return (change / (2 * roots)).masked_fill(roots == 0, 0)

    @staticmethod
    def backward(context: Any, slope: Tensor) -> Tensor:
        (roots,) = context.saved_tensors
        zero = roots == 0
        limit = slope.new_zeros(())
        if torch.is_grad_enabled() and slope.requires_grad and anywhere(zero):
            # A loss f has the slope f′(d) / 2d by d², which at zero is f″ / 2.
            options: Any = {"create_graph": True, "materialize_grads": True}
            (limit,) = torch.autograd.grad(slope.sum(), roots, **options)
        return torch.where(zero, limit, slope / roots.masked_fill(zero, 1)) / 2


def log_of_square(factor: Tensor) -> Tensor:
    """log(AAᴴ), to the precision of A's own singular values."""
    return log_with_spectrum(factor)[0]


def log_with_spectrum(factor: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The same, and as constants its eigenvectors, and its eigenvalues as a row."""
    square = factor @ factor.mH
    values, vectors = torch.linalg.eigh(square.detach().nan_to_num())
    logarithms = values.log()
    if is_recording() or anywhere(~(values[..., -1] < WELL_CONDITIONED * values[..., 0])):
        vectors, values, _ = torch.linalg.svd(factor.detach())
        logarithms = 2 * values.log()
    spectrum = vectors, logarithms[..., None, :]
    return _Logarithm.apply(square, *spectrum), *spectrum


def polar(matrices: Tensor) -> Tensor:
    """The nearest orthogonal matrices to invertible ones."""
    near = torch.linalg.matrix_exp(log_of_square(matrices).contiguous() / -2) @ matrices
    # The exponential's rounding grows with the condition number.
    return 1.5 * near - 0.5 * near @ near.mH @ near


def arctangent(matrices: Tensor) -> Tensor:
    """With each singular value t ≤ 1 turned into its arctangent, ∫₀¹ t / (1 + s²t²) ds."""
    gram = matrices.mT @ matrices
    total = 0
    for node, weight in zip(*np.polynomial.legendre.leggauss(12), strict=True):
        shifted = identity_like(gram) + float(node + 1) ** 2 / 4 * gram
        total = total + float(weight) / 2 * torch.linalg.inv_ex(shifted).inverse
    return matrices @ total


class _Logarithm(torch.autograd.Function):
    """log M, differentiated once along each direction. M's eigenvectors and log values are given.

    Autograd would divide by the gaps between eigenvalues. These derivatives are symmetric in all
    their directions and in a slope, so each gives the next.
    """

    generate_vmap_rule = True

    @staticmethod
    def forward(matrix: Tensor, vectors: Tensor, logarithms: Tensor, *directions: Tensor) -> Tensor:
        turned = [vectors.mH @ each @ vectors for each in directions]
        if not turned:
            return vectors * logarithms @ vectors.mH
        if len(turned) > 1:
            return vectors @ _by_resolvents(logarithms, turned) @ vectors.mH
        # The divided differences of the logarithm are the reciprocals of these.
        middles, gaps = (logarithms.mT + logarithms) / 2, (logarithms.mT - logarithms) / 2
        return vectors @ (turned[0] / middles.exp() / ratio(torch.sinh, gaps**2)) @ vectors.mH

    @staticmethod
    def setup_context(context: Any, inputs: Any, output: Tensor) -> None:
        context.save_for_backward(*inputs)
        context.save_for_forward(*inputs)

    @staticmethod
    def _along(context: Any, place: int, direction: Tensor) -> Tensor:
        """With one more direction for the matrix, or else with the one in this place replaced."""
        kept = [each for at, each in enumerate(context.saved_tensors) if at < 3 or at != place]
        return _Logarithm.apply(*kept, direction)

    @staticmethod
    def backward(context: Any, slope: Tensor) -> tuple[Tensor | None, ...]:
        needed = enumerate(context.needs_input_grad)
        along = _Logarithm._along
        return tuple(along(context, at, slope.mH).mH if need else None for at, need in needed)

    @staticmethod
    def jvp(context: Any, *changes: Tensor) -> Tensor:
        given = [(at, each) for at, each in enumerate(changes) if at not in (1, 2)]
        first, *others = (_Logarithm._along(context, at, each) for at, each in given)
        return sum(others, first)


def _by_resolvents(logarithms: Tensor, directions: list[Tensor]) -> Tensor:
    """The sum over all orders of ±∫ R·E₁·R·E₂ ⋯ R ds, for R = (Λ + s)⁻¹ and s > 0."""
    first = logarithms.amin(-1, keepdim=True) - BELOW
    spacing = (logarithms.amax(-1, keepdim=True) + ABOVE - first) / NODES
    total = directions[0] * 0
    for node in range(NODES):
        shift = (first + node * spacing).exp()
        resolvent = 1 / (logarithms.exp() + shift)
        for product, *others in permutations([each * -resolvent for each in directions]):
            for other in others:
                product = product @ other
            total = total - resolvent.mT * shift * product
    return total * spacing

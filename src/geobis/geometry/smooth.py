"""Functions whose derivatives are right where the usual formulas divide by zero."""

from collections.abc import Callable
from itertools import permutations
from typing import Any

import torch
from torch import Tensor

from geobis.geometry.refusals import anywhere
from geobis.geometry.spd import symmetric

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
NODES, BELOW, ABOVE = 160, 36, 18


def ratio(function: Callable[..., Tensor], squares: Tensor) -> Tensor:
    """f(t)/t as a function of t², for an f in `SERIES`."""
    small, (cubic, quintic) = squares < SMALL, SERIES[function]
    roots, near = squares.masked_fill(small, 0.25).sqrt(), squares.masked_fill(~small, 0)
    return torch.where(small, 1 + near * (cubic + near * quintic), function(roots) / roots)


def cosine(sine: Callable[..., Tensor], squares: Tensor) -> Tensor:
    """cos t or cosh t as a function of t², from its half-angle formula."""
    return 1 + 3 * SERIES[sine][0] * squares * ratio(sine, squares / 4).square()


def _under_transformed_derivative() -> bool:
    levels = torch._C._functorch.get_interpreter_stack() or ()
    return any(level.key().name in ("Grad", "Jvp") for level in levels)


def root(squares: Tensor) -> Tensor:
    """The square root. At zero its slope is 0, and its square still has the right derivatives."""
    zero = squares == 0
    if torch.compiler.is_compiling() or torch.jit.is_tracing():
        return squares.masked_fill(zero, 1).sqrt().masked_fill(zero, 0)
    if _under_transformed_derivative():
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
        zero, limit = roots == 0, slope.new_zeros(())
        if torch.is_grad_enabled() and slope.requires_grad and anywhere(zero):
            # A loss f has the slope f′(d) / 2d by d², which at zero is f″ / 2.
            options: Any = {"create_graph": True, "materialize_grads": True}
            (limit,) = torch.autograd.grad(slope.sum(), roots, **options)
        return torch.where(zero, limit, slope / roots.masked_fill(zero, 1)) / 2


def log_of_square(factor: Tensor) -> Tensor:
    """log(AAᵀ), to the precision of A's own singular values."""
    vectors, values, _ = torch.linalg.svd(factor.detach())
    return _Logarithm.apply(factor @ factor.mT, vectors, 2 * values.log()[..., None, :])


class _Logarithm(torch.autograd.Function):
    """log M, differentiated once along each direction. M's eigenvectors and log values are given.

    Autograd would divide by the gaps between eigenvalues. These derivatives are symmetric in all
    their directions and in a slope, so each gives the next.
    """

    generate_vmap_rule = True

    @staticmethod
    def forward(matrix: Tensor, vectors: Tensor, logarithms: Tensor, *directions: Tensor) -> Tensor:
        turned = [vectors.mT @ symmetric(each) @ vectors for each in directions]
        if not turned:
            return vectors * logarithms @ vectors.mT
        if len(turned) > 1:
            return vectors @ _by_resolvents(logarithms, turned) @ vectors.mT
        # The divided differences of the logarithm are the reciprocals of these.
        middles, gaps = (logarithms.mT + logarithms) / 2, (logarithms.mT - logarithms) / 2
        return vectors @ (turned[0] / middles.exp() / ratio(torch.sinh, gaps**2)) @ vectors.mT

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
        return tuple(_Logarithm._along(context, at, slope) if need else None for at, need in needed)

    @staticmethod
    def jvp(context: Any, *changes: Tensor) -> Tensor:
        given = [(at, each) for at, each in enumerate(changes) if at not in (1, 2)]
        first, *others = (_Logarithm._along(context, at, each) for at, each in given)
        return sum(others, first)


def _by_resolvents(logarithms: Tensor, directions: list[Tensor]) -> Tensor:
    """The sum over all orders of ±∫ R·E₁·R·E₂ ⋯ R ds, for R = (Λ + s)⁻¹ and s > 0."""
    first = logarithms.amin(-1, keepdim=True) - BELOW
    spacing, total = (logarithms.amax(-1, keepdim=True) + ABOVE - first) / NODES, 0
    for node in range(NODES):
        shift = (first + node * spacing).exp()
        resolvent = 1 / (logarithms.exp() + shift)
        for product, *others in permutations([each * -resolvent for each in directions]):
            for other in others:
                product = product @ other
            total = total - resolvent.mT * shift * product
    return total * spacing

"""The four retractions, as maps from a skew generator to a rotation."""

from collections.abc import Callable

import torch
from torch import Tensor

from geobis.kernels.widths import decomposed, widen

# A large oblong matrix is decomposed far sooner through its Gram matrix, unless that loses digits.
LEAST_FOR_GRAM = 256
GRAM_CONDITION = 1e4


def orthonormal_factor(matrices: Tensor) -> Tensor:
    """Q of the QR decomposition whose R has a positive diagonal."""

    def factor(matrices: Tensor) -> Tensor:
        orthonormal, triangle = torch.linalg.qr(matrices)
        return orthonormal * triangle.diagonal(dim1=-2, dim2=-1).sgn().unsqueeze(-2)

    return decomposed(factor, matrices)


def polar_factor(matrices: Tensor) -> Tensor:
    """The nearest matrices with orthonormal columns or rows."""

    def factor(matrices: Tensor) -> Tensor:
        rows, columns = matrices.shape[-2:]
        if rows < columns:
            return factor(matrices.mH).mH
        if LEAST_FOR_GRAM <= columns < 0.9 * rows:
            scaled = matrices / matrices.abs().amax((-2, -1), keepdim=True)
            values, vectors = torch.linalg.eigh((scaled.mH @ scaled).nan_to_num_())
            if (values[..., -1] < GRAM_CONDITION * values[..., 0]).all():
                return scaled @ (vectors * values.rsqrt()[..., None, :] @ vectors.mH)
        left, _, right = torch.linalg.svd(matrices, full_matrices=False)
        return left @ right

    return decomposed(factor, widen(matrices))


def exponential(matrices: Tensor) -> Tensor:
    """The matrix exponential."""
    return decomposed(torch.linalg.matrix_exp, widen(matrices).contiguous())


def identity_like(matrices: Tensor) -> Tensor:
    """The identity that fits these matrices' columns."""
    return torch.eye(matrices.shape[-1], dtype=matrices.dtype, device=matrices.device)


def _cayley(generator: Tensor) -> Tensor:
    system = generator * -0.5
    system.diagonal(dim1=-2, dim2=-1).add_(1)
    return torch.linalg.solve_ex(system, generator).result


def _exponential(generator: Tensor) -> Tensor:
    return exponential(generator) - identity_like(generator)


def _renormalised(factor: Callable[[Tensor], Tensor]) -> Callable[[Tensor], Tensor]:
    return lambda generator: (
        factor(widen(generator) + identity_like(generator)) - identity_like(generator)
    )


# Each gives R − I. Adding (R − I)X to X keeps bits that multiplying by R would round away.
INCREMENTS: dict[str, Callable[[Tensor], Tensor]] = {
    "cayley": _cayley,
    "exp": _exponential,
    "qr": _renormalised(orthonormal_factor),
    "polar": _renormalised(polar_factor),
}

# In one plane, the angle by which each retraction turns for a generator entry t.
ANGLES: dict[str, Callable[[Tensor], Tensor]] = {
    "cayley": lambda entry: 2 * torch.atan(entry / 2),
    "exp": lambda entry: entry,
    "qr": torch.atan,
    "polar": torch.atan,
}

"""The norm that a constrained weight keeps, or learns."""

import torch
from torch import Tensor

from geobis.kernels import working_type

# If a norm differs from its stored radius by more than this share, the user has rescaled the
# weight.
RADIUS_TOLERANCE = 1e-4
# A gain's logarithm moves at most this far in a step, and its radius stays clear of underflow.
LONGEST_GAIN_STEP = 0.5
RADIUS_BOUNDS = 1e-15, 1e15
# A tangent part below this share of its gradient cannot be told from the projection's rounding
# errors.
ROUNDING = {torch.float32: 2e-6, torch.float64: 1e-7}


def rounding_of(dtype: torch.dtype) -> float:
    """The share of a gradient of this type below which its tangent part is only rounding."""
    return max(torch.finfo(dtype).eps, ROUNDING[working_type(dtype).to_real()])


def positive(numbers: Tensor) -> Tensor:
    """The numbers, with the smallest positive normal number of their type in place of zero."""
    return numbers.clamp(min=torch.finfo(numbers.dtype).tiny)


def kept_radii(stored: Tensor, measured: Tensor) -> Tensor:
    """The stored radii where they still match the measured ones, and elsewhere the measured ones.

    Radii that were measured anew at each step would drift.
    """
    return stored.where((measured / stored - 1).abs() < RADIUS_TOLERANCE, measured)


def gain_factors(logarithms: Tensor, sizes: Tensor, dtype: torch.dtype) -> Tensor:
    """exp(logarithms), limited so that weights of this type neither overflow nor underflow.

    `sizes` has a bound on the entries of each weight.
    """
    factors = logarithms.clamp(-LONGEST_GAIN_STEP, LONGEST_GAIN_STEP).exp_()
    limits = torch.finfo(dtype)
    least = max(RADIUS_BOUNDS[0], limits.tiny) / sizes
    most = min(RADIUS_BOUNDS[1], limits.max / 2) / sizes
    return factors.clamp_(least.clamp_(max=1), most.clamp_(min=1))

"""Checking a layer's factors, and taking out what little the check lets through."""

from typing import NamedTuple

import torch
from torch import Tensor

from geobis.kernels.rotations import identity_like, polar_factor
from geobis.kernels.widths import decomposed, widen
from geobis.layout import is_sharded
from geobis.manifolds.base import tolerance_of
from geobis.numerics.refusals import anywhere, is_recording, refuse

# An average of orthogonal matrices never stretches. Below this, they had little in common.
LEAST_OF_AN_AVERAGE = 0.1
ADVICE = (
    "Train it with a geobis optimizer over geobis.param_groups(model). That call also mends "
    "factors that were drawn anew or rounded."
)


def _tall(factor: Tensor) -> Tensor:
    factor = factor.full_tensor() if is_sharded(factor) else factor  # type: ignore[attr-defined]
    return widen(factor.mT if factor.shape[-2] < factor.shape[-1] else factor).detach()


def _excess(tall: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """XᵀX − I, and whether that is more than rounding."""
    excess = tall.mT @ tall - identity_like(tall)
    return excess, ~(excess.abs().amax() <= tolerance_of(dtype))


def spoilt_flag(factor: Tensor) -> Tensor:
    """Whether the factor is off its manifold."""
    return _excess(_tall(factor), factor.dtype)[1]


def correction(factor: Tensor, layer: str, name: str, waits: bool = True) -> Tensor:
    """What to take from a factor so that it stretches nothing, or a `RuntimeError`.

    The check bounds each entry of XᵀX − I, and many small ones add up. But one Newton–Schulz step
    takes a singular value σ ≤ 2 to σ(3 − σ²)/2, which is at most 1. Unless it `waits` to learn
    of the check, a factor that fails gives NaN.
    """
    excess, spoilt = _excess(tall := _tall(factor), factor.dtype)
    change = tall @ excess / 2
    if waits and not (is_recording() or anywhere(~excess.isfinite())) and anywhere(spoilt):
        values = decomposed(torch.linalg.svdvals, tall).square()
        spoilt = (values > 1 + tolerance_of(factor.dtype)) | (values < LEAST_OF_AN_AVERAGE**2)
        change = tall - polar_factor(tall)
        spoilt = spoilt.any()
    if waits:
        message = f"{layer} is no longer orthogonal: its {name} is off. {ADVICE}"
        refuse(spoilt, message, RuntimeError)
    # A trace keeps no check, and its weights can still change.
    change = change.masked_fill(spoilt, torch.nan)
    return change.mT if factor.shape[-2] < factor.shape[-1] else change


class Checked(NamedTuple):
    """A factor as it was when the host last waited for its check, and its correction then."""

    stamp: tuple[object, ...]
    values: Tensor
    change: Tensor


def correction_on_device(factor: Tensor, layer: str, name: str, kept: dict[str, Checked]) -> Tensor:
    """`correction`, which waits only when PyTorch has seen a write to the factor.

    A write through `.data` is found on the device, which can mend rounding, but no average.
    """
    stamp = factor.is_inference() or factor._version, factor.data_ptr(), factor.dtype, factor.shape
    if name not in kept or kept[name].stamp != stamp:
        kept[name] = Checked(stamp, factor.detach().clone(), correction(factor, layer, name))
        return kept[name].change
    unchanged = (factor == kept[name].values).all()
    return torch.where(unchanged, kept[name].change, correction(factor, layer, name, waits=False))

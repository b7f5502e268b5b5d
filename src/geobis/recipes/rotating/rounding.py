"""Rounding to a few bits, and a smooth stand-in for its error."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

# The norm that stands in for the largest entry of a group: a power of two.
SMOOTH_POWER = 16


class Format(NamedTuple):
    """Symmetric integers, with one scale for each group of neighbours, or else for each row."""

    bits: int
    group_size: int | None = None

    @property
    def largest(self) -> int:
        return 2 ** (self.bits - 1) - 1

    def groups(self, rows: Tensor) -> Tensor:
        size = min(self.group_size or rows.shape[-1], rows.shape[-1])
        padded = (
            torch.nn.functional.pad(rows, (0, rest)) if (rest := -rows.shape[-1] % size) else rows
        )
        return padded.unflatten(-1, (-1, size))

    def rounded(self, rows: Tensor) -> Tensor:
        groups = self.groups(rows.float())
        steps = groups.abs().amax(-1, keepdim=True).clamp(min=1e-30) / self.largest
        levels = groups.div(steps).round_().mul_(steps)
        return levels.flatten(-2)[..., : rows.shape[-1]].to(rows.dtype).contiguous()

    def noise(self, rows: Tensor) -> Tensor:
        """For each group, a smooth stand-in for the variance of an entry's rounding error."""
        return _SmoothPeak.apply(self.groups(rows)) / (12 * self.largest**2)


class _SmoothPeak(torch.autograd.Function):
    """The square of a high norm. Autograd's powers would take longer than the rotation."""

    @staticmethod
    def forward(context: Any, groups: Tensor) -> Tensor:
        peaks = groups.abs().amax(-1, keepdim=True).clamp_(min=1e-30)
        unit = groups / peaks
        odd = unit
        square = unit * unit
        for _ in range(SMOOTH_POWER.bit_length() - 2):
            odd = odd * square
            square = square.square_()
        sums = (odd * unit).sum(-1, keepdim=True).clamp_(min=1)
        roots = sums ** (2 / SMOOTH_POWER)
        context.save_for_backward(odd, 2 * peaks * roots / sums)
        return (peaks * peaks * roots)[..., 0]

    @staticmethod
    def backward(context: Any, slope: Tensor) -> Tensor:
        odd, factors = context.saved_tensors
        return odd * (factors * slope[..., None])

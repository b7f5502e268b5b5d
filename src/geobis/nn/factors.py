"""An orthogonal kernel as a product of small orthogonal matrices.

The construction is that of "Preventing Gradient Attenuation in Lipschitz Constrained Convolutional
Networks", with strides as in "An Adaptive Orthogonal Convolution Scheme for Efficient and Flexible
CNN Architectures". An input meets, in this order:

- `embedding`, which widens the channels if the layer does;
- each of `projectors`, which delays half of the channels by one pixel along one axis;
- `mixer`, which maps windows that do not overlap to the outputs.
"""

import math

import torch
from torch import Tensor
from torch.nn.functional import pad

from geobis.nn.axes import Axis


def factor_shapes(
    inputs: int, outputs: int, groups: int, axes: list[Axis]
) -> dict[str, tuple[int, ...]]:
    """The factors that map this many channels of each group."""
    taps = math.prod(axis.window for axis in axes)
    delays = len(_delayed_axes(axes))
    width = max(inputs, outputs // taps) if delays else inputs
    shapes: dict[str, tuple[int, ...]] = {"mixer": (groups, outputs, taps * width)}
    if delays and width > 1:
        shapes["projectors"] = delays, groups, width, width // 2
    if width > inputs:
        shapes["embedding"] = groups, width, inputs
    return shapes


def _delayed_axes(axes: list[Axis]) -> list[int]:
    """The axis of each projector. The second half mirrors the first, apart from odd ones out."""
    counts = [axis.kernel_size - axis.window for axis in axes]
    half = [at for turn in range(max(counts)) for at, n in enumerate(counts) if turn < n // 2]
    return [*half, *reversed(half), *(at for at, count in enumerate(counts) if count % 2)]


def undo_delays_(projectors: Tensor, axes: list[Axis]) -> None:
    """Make the mirrored projectors cancel, so that the kernel lies at its centre."""
    half = _pairs(axes)
    projectors[half : 2 * half] = projectors[:half].flip(0)


def _pairs(axes: list[Axis]) -> int:
    return sum((axis.kernel_size - axis.window) // 2 for axis in axes)


def build_kernel(factors: dict[str, Tensor], axes: list[Axis]) -> Tensor:
    """The kernel, laid out as `torch.nn` does."""
    mixer = factors["mixer"]
    # The channels come last, so that each factor is one batched product.
    kernel = mixer.unflatten(2, (*(axis.window for axis in axes), -1))
    if "projectors" in factors:
        for index, basis in enumerate(factors["projectors"].unbind()):
            untouched = (0, 0) * (len(axes) - _delayed_axes(axes)[index])
            kept, moved = pad(kernel, (*untouched, 0, 1)), pad(kernel, (*untouched, 1, 0))
            if index >= _pairs(axes):
                kept, moved = moved, kept
            change = (moved - kept).flatten(1, -2) @ basis
            kernel = torch.baddbmm(kept.flatten(1, -2), change, basis.mT).view(kept.shape)
    else:
        # A single channel has no half to delay.
        spare = [axis.kernel_size - axis.window for axis in reversed(axes)]
        kernel = pad(kernel, (0, 0, *(side for n in spare for side in (n // 2, n - n // 2))))
    if "embedding" in factors:
        kernel = (kernel.flatten(1, -2) @ factors["embedding"]).view(*kernel.shape[:-1], -1)
    return kernel.flatten(0, 1).movedim(-1, 1).contiguous()

"""Hooks with which a plain circular layer takes the sizes that an orthogonal one does."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn


def check_stride(sizes: list[int], stride: list[int]) -> None:
    """Refuse sizes at which circular padding would stretch an input."""
    for axis in range(len(stride)):
        if sizes[axis - len(stride)] % stride[axis] != 0:
            raise ValueError(
                f"stride={stride} does not divide the input's size {sizes[-len(stride) :]}, so "
                "circular padding would count some pixels twice. Pad the input to a multiple of "
                "it, or give padding_mode='zeros'."
            )


def traced_check(image: Tensor, stride: Sequence[int]) -> Tensor:
    """The image. A trace forgets `check_stride`, so it gets reshapes that fail alike."""
    if not torch.jit.is_tracing():
        return image
    for axis, step in enumerate(stride, -len(stride)):
        image = image.unflatten(axis, (-1, step)).flatten(axis - 1, axis)
    return image


def hook(layer: nn.Module, stride: Sequence[int], paddings: list[tuple[int, int]]) -> None:
    """Equip the layer that pads: a convolution of this stride, or the layer before one."""
    reach = [max(pair) for pair in paddings]
    steps = [1] * len(reach) if isinstance(layer, nn.modules.padding._CircularPadNd) else stride
    if max(stride) > 1 or max(reach) > 1:
        layer.circle = list(stride), reach, list(steps)  # type: ignore[assignment]
        layer.register_forward_pre_hook(_before)
    if max(reach) > 1:
        layer.register_forward_hook(_after)


def _repeated(layer: Any, image: Any) -> Tensor:
    """PyTorch wraps around only once, so a smaller image is repeated, and its surplus noted."""
    _, reach, steps = layer.circle
    sizes = image.shape[-len(reach) :]
    times = [max(each, 1) for each in reach]
    if any(size < least for size, least in zip(sizes, reach, strict=True)):
        image = image.tile(times)
        image.surplus = [(k - 1) * n // s for k, n, s in zip(times, sizes, steps, strict=True)]
    return image


# TorchScript takes these two, but only with no type for the layer.
def _before(layer, inputs: tuple[Tensor]) -> tuple[Tensor]:  # type: ignore[no-untyped-def]
    check_stride(list(inputs[0].shape), layer.circle[0])
    if not torch.jit.is_scripting():
        inputs = (_repeated(layer, traced_check(inputs[0], layer.circle[0])),)
    return inputs


def _after(layer, inputs: tuple[Tensor], output: Tensor) -> Tensor:  # type: ignore[no-untyped-def]
    if not torch.jit.is_scripting():
        surplus = getattr(inputs[0], "surplus", ())
        for axis, extra in enumerate(surplus, -len(surplus)):
            output = output.narrow(axis, 0, output.shape[axis] - extra)
    return output

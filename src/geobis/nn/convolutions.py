"""Convolutions whose whole operator is orthogonal."""

from collections.abc import Callable, Sequence
from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from torch.nn import functional

from geobis.nn.axes import Sizes, for_each_axis
from geobis.nn.base import FactoredConvolution
from geobis.nn.exports import check_stride, hook, traced_check

_PADS: dict[str, dict[int, Any]] = {
    "circular": {1: nn.CircularPad1d, 2: nn.CircularPad2d},
    "zeros": {1: nn.ZeroPad1d, 2: nn.ZeroPad2d},
}


def _last_axis_first(pairs: list[tuple[int, int]]) -> list[int]:
    return [size for pair in reversed(pairs) for size in pair]


def _padded(input: Tensor, pairs: list[tuple[int, int]], mode: str) -> Tensor:
    if not any(sizes := _last_axis_first(pairs)):
        return input
    if mode == "zeros":
        return functional.pad(input, sizes)
    axes = list(enumerate(pairs, -len(pairs)))
    if all(max(pair) <= input.shape[axis] for axis, pair in axes):
        return functional.pad(input, sizes, "circular")
    # PyTorch wraps around only once, which is too little for an image smaller than the kernel.
    for axis, (before, after) in axes:
        places = torch.arange(-before, input.shape[axis] + after, device=input.device)
        input = input.index_select(axis, places % input.shape[axis])
    return input


class _Convolution(FactoredConvolution):
    _plain: ClassVar[type[nn.Module]]
    _convolve: Callable[..., Tensor]

    def _even_padding(self) -> tuple[int, ...] | None:
        before, after = zip(*self._paddings, strict=True)
        return before if before == after else None

    def forward(self, input: Tensor) -> Tensor:
        if circular := self.padding_mode == "circular":
            check_stride(list(input.shape), list(self.stride))
            input = traced_check(input, self.stride)
        padding = None if circular else self._even_padding()
        if padding is None:
            input = _padded(input, self._paddings, self.padding_mode)
        steps = self.stride, padding or 0, self.dilation
        return self._convolve(input, self._kernel(), self.bias, *steps, self.groups)

    def export(self) -> nn.Module:
        """A plain `torch.nn` convolution that computes the same, with weights of its own.

        Where one end of an axis needs more padding than the other, it is a `Sequential` of a
        padding layer and the convolution. Under circular padding, hooks make it refuse a size that
        the stride does not divide, and take an image that is smaller than its padding.

        Raises:
            RuntimeError: If a factor has left its manifold.
        """
        if padding := self._even_padding():
            plain = first = self._filled(
                self._plain, padding=padding, padding_mode=self.padding_mode
            )
        else:
            sizes = tuple(_last_axis_first(self._paddings))
            first = _PADS[self.padding_mode][self.dimensions](sizes)
            plain = nn.Sequential(first, self._filled(self._plain))
        if self.padding_mode == "circular":
            hook(first, self.stride, self._paddings)
        return plain


class OrthogonalConv2d(_Convolution):
    """A convolution whose singular values are all 1, or with zero padding at most 1.

    It takes the arguments of `torch.nn.Conv2d`. `param_groups` finds its parameters by itself, and
    only a geobis optimizer keeps them orthogonal. Outside training, it raises if they are not.

    Args:
        in_channels: As in `torch.nn.Conv2d`.
        out_channels: Likewise. With circular padding, and at least `in_channels` times the
            strides, the layer keeps every distance.
        kernel_size: An integer, or one for each axis.
        stride: Under circular padding it must divide the input's size.
        padding: `"same"` gives the input's size over the stride. With zeros, any padding will do.
        dilation: As in `torch.nn.Conv2d`.
        groups: Each group is orthogonal. One of a single channel at stride 1 can only copy it.
        bias: Whether to add a learnt offset.
        padding_mode: `"circular"` or `"zeros"`.
        device: Where to make the parameters.
        dtype: Their type.

    Examples:
        >>> layer, images = OrthogonalConv2d(3, 16, 3, stride=2), torch.randn(5, 3, 8, 8)
        >>> print(f"{layer(images).norm().detach() / images.norm():.4f}")
        1.0000
        >>> layer.export()
        Conv2d(3, 16, kernel_size=(3, 3), stride=(2, 2), padding=(1, 1), padding_mode=circular)
    """

    dimensions = 2
    _plain = nn.Conv2d
    _convolve = staticmethod(functional.conv2d)


class OrthogonalConv1d(_Convolution):
    """As `OrthogonalConv2d`, for sequences."""

    dimensions = 1
    _plain = nn.Conv1d
    _convolve = staticmethod(functional.conv1d)


class OrthogonalConvTranspose2d(FactoredConvolution):
    """The adjoint of an `OrthogonalConv2d`, with the arguments of `torch.nn.ConvTranspose2d`.

    By default its output is `stride` times the input's size. With `padding_mode="zeros"` and a
    number for `padding`, the size is that of the plain layer.

    Examples:
        >>> OrthogonalConvTranspose2d(16, 4, 3, stride=2)(torch.randn(5, 16, 4, 4)).shape
        torch.Size([5, 4, 8, 8])
    """

    dimensions, transposed = 2, True

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Sizes,
        stride: Sizes = 1,
        padding: Sizes | str = "same",
        output_padding: Sizes | None = None,
        groups: int = 1,
        bias: bool = True,
        dilation: Sizes = 1,
        padding_mode: str = "circular",
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        sizes = in_channels, out_channels, kernel_size, stride, padding, dilation, groups
        super().__init__(*sizes, bias, padding_mode, device, dtype)
        circular = padding_mode == "circular"
        # The input is extended by all that reaches the output, and the surplus is cropped.
        self._margins: list[tuple[int, int]] = []
        self._crops: list[int] = []
        filling = []
        for axis, (before, after) in zip(self._axes, self._paddings, strict=True):
            reach = max(axis.span - 1 - before, before + axis.stride - 1) // axis.stride
            margin = reach if circular else after - before
            self._margins.append((margin, margin + before - after))
            self._crops.append(before + margin * axis.stride)
            filling.append(axis.stride - axis.span + before + after)
        self.output_padding = self._output_padding(output_padding, tuple(filling))

    def _output_padding(self, given: Sizes | None, filling: tuple[int, ...]) -> tuple[int, ...]:
        keeps_size = self.padding == "same" or self.padding_mode == "circular"
        if given is None:
            return filling if keeps_size else (0, 0)
        sizes = for_each_axis("output_padding", given, 2, least=0)
        if keeps_size and sizes != filling:
            raise ValueError(
                f"output_padding={given!r} does not give stride times the input's size. Leave it "
                "out, or give padding_mode='zeros' and a number for padding."
            )
        limits = map(max, self.stride, self.dilation)
        if any(size >= limit for size, limit in zip(sizes, limits, strict=True)):
            raise ValueError(f"output_padding={given!r} must be below the stride or the dilation.")
        return sizes

    def _padding_for(self, input: Tensor, output_size: Sequence[int]) -> tuple[int, ...]:
        axes = zip(self._axes, self._paddings, input.shape[-2:], strict=True)
        least = [(size - 1) * axis.stride + axis.span - sum(pair) for axis, pair, size in axes]
        try:
            extra = [wanted - size for wanted, size in zip(output_size[-2:], least, strict=True)]
            return self._output_padding(extra, self.output_padding)
        except ValueError as error:
            raise ValueError(f"output_size={output_size!r} does not fit: {error}") from None

    def forward(self, input: Tensor, output_size: Sequence[int] | None = None) -> Tensor:
        extra = (
            self.output_padding if output_size is None else self._padding_for(input, output_size)
        )
        input = _padded(input, self._margins, self.padding_mode)
        steps = self.stride, self._crops, extra, self.groups, self.dilation
        return functional.conv_transpose2d(input, self._kernel(), self.bias, *steps)

    def export(self) -> nn.Module:
        """As `OrthogonalConv2d.export`. Circular padding always takes a layer of its own."""
        sizes = {"padding": tuple(self._crops), "output_padding": self.output_padding}
        plain = self._filled(nn.ConvTranspose2d, **sizes)
        margins = tuple(_last_axis_first(self._margins))
        if not any(margins):
            return plain
        pad = _PADS[self.padding_mode][2](margins)
        if self.padding_mode == "circular":
            hook(pad, (1, 1), self._margins)
        return nn.Sequential(pad, plain)

"""A convolution's arguments along each axis: checking them, and the padding that they call for."""

import math
from collections.abc import Sequence
from numbers import Integral
from typing import Any, NamedTuple

Sizes = int | Sequence[int]


class Axis(NamedTuple):
    """One axis of a convolution. A transposed one is described by its adjoint."""

    kernel_size: int
    stride: int
    dilation: int

    @property
    def span(self) -> int:
        return self.dilation * (self.kernel_size - 1) + 1

    @property
    def window(self) -> int:
        """The most taps in a row that no two outputs share."""
        return min(self.kernel_size, self.stride // math.gcd(self.stride, self.dilation))

    @property
    def same_paddings(self) -> list[tuple[int, int]]:
        """Each padding before and after that gives one output for every `stride` inputs."""
        even = range(max(self.span - self.stride + 1, 0) // 2, (self.span + 1) // 2)
        return [(each, each) for each in even] or [(self.span // 2 - 1, self.span // 2)]


def whole(name: str, value: Any, least: int = 1) -> int:
    """The value as an int, or a `ValueError`."""
    if not isinstance(value, Integral) or isinstance(value, bool) or int(value) < least:
        raise ValueError(f"{name}={value!r} is not valid. Give an integer of {least} or more.")
    return int(value)


def for_each_axis(name: str, value: Any, count: int, least: int = 1) -> tuple[int, ...]:
    """One integer for each axis, from that many or from one."""
    values = list(value) if isinstance(value, tuple | list) else [value]
    if len(values) not in (1, count):
        raise ValueError(f"{name}={value!r} is not valid. Give an integer, or {count} of them.")
    return tuple(whole(name, each, least) for each in values * (count // len(values)))


def paddings_of(axes: list[Axis], padding: Sizes | str, mode: str) -> list[tuple[int, int]]:
    """The padding before and after on each axis, or a `ValueError` if it could stretch an input."""
    if mode not in ("circular", "zeros"):
        raise ValueError(
            f"padding_mode={mode!r} is not valid. Use 'circular' or 'zeros': the other modes count "
            "some inputs twice."
        )
    if padding == "same":
        return [axis.same_paddings[0] for axis in axes]
    sizes = for_each_axis("padding", 0 if padding == "valid" else padding, len(axes), least=0)
    pairs = [(size, size) for size in sizes]
    fitting = (pair in axis.same_paddings for pair, axis in zip(pairs, axes, strict=True))
    if mode == "circular" and not all(fitting):
        raise ValueError(
            f"padding={padding!r} does not keep the size, as circular padding must. Leave it out, "
            "or give padding_mode='zeros'."
        )
    return pairs

"""Equal-shaped matrices that may lie in several tensors, so that one launch can step them all."""

from collections.abc import Sequence
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from geobis.kernels import backend


def is_wrapper(tensor: Tensor) -> bool:
    """Whether a subclass stands between PyTorch and the entries. It may have no memory at all."""
    return type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__


def is_plain(tensor: Tensor, dtype: torch.dtype) -> bool:
    """Whether the tensor's memory is just its entries, of this type, one after another."""
    return (
        not is_wrapper(tensor)
        and tensor.dtype is dtype
        and tensor.layout is torch.strided
        and tensor.is_contiguous()
        and not (tensor.is_neg() or tensor.is_conj())
        and tensor.data_ptr() != 0
    )


class Matrices:
    """A stack of `shape` (count, rows, columns), of which each contiguous part holds a like share.

    The parts' own shapes do not matter. Making a view of each would cost more than a small step.
    """

    def __init__(self, parts: Sequence[Tensor], shape: Sequence[int]) -> None:
        self.parts, self.like = parts, parts[0]
        self.count, self.rows, self.columns = self.shape = tuple(shape)

    @classmethod
    def of(cls, stack: Tensor) -> "Matrices":
        """The matrices of one contiguous tensor of three dimensions."""
        return cls([stack], stack.shape)

    def stacks(self) -> list[Tensor]:
        """Each part, viewed as a stack of its own."""
        return [part.detach().view(-1, self.rows, self.columns) for part in self.parts]

    @cached_property
    def addresses(self) -> np.ndarray | None:
        """Where each matrix starts. None unless the parts are plain, alike and of their size."""
        like, size, each = self.like, self.rows * self.columns, self.count // len(self.parts)
        dtype, device, entries = like.dtype, like.device, each * size
        starts = [
            part.data_ptr()
            for part in self.parts
            if is_plain(part, dtype) and part.numel() == entries and part.device == device
        ]
        if len(starts) * each != self.count:
            return None
        if each == 1:
            return np.array(starts)
        return np.add.outer(starts, np.arange(each) * size * dtype.itemsize).ravel()

    def joined(self) -> Tensor:
        """The stack as one tensor. Several parts are copied, and the copy takes their place."""
        if len(self.parts) > 1:
            self.parts = [torch.cat(self.stacks())]
            self.__dict__.pop("addresses", None)
        return self.stacks()[0]

    def assign(self, stack: Tensor) -> None:
        """Copy a stack into the parts."""
        torch._foreach_copy_(self.stacks(), stack.chunk(len(self.parts)))

    @cached_property
    def row_sizes(self) -> Tensor:
        """The root mean square of each row, as it was when first asked for."""
        return torch.cat([backend(stack).row_sizes(stack) for stack in self.stacks()])

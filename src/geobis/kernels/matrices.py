"""Equal-shaped matrices that may lie in several tensors, so that one launch can step them all."""

from collections.abc import Callable, Sequence
from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import Tensor

from geobis.kernels import HALF_TYPES, backend

if TYPE_CHECKING:
    from geobis.kernels.operands import Blend, CellStep, Seam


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

    The parts are taken as they are stored: in half precision, or each matrix `transposed`. The
    kernels of the default step read them so. Any other code asks for them `joined`.

    The parts' own shapes do not matter. Making a view of each would cost more than a small step.
    """

    def __init__(
        self, parts: Sequence[Tensor], shape: Sequence[int], transposed: bool = False
    ) -> None:
        self.parts, self.transposed, first = parts, transposed, parts[0]
        self.count, self.rows, self.columns = self.shape = tuple(shape)
        #: A tensor of the type in which the stack is stepped, on its device.
        self.like = first.new_empty(0, dtype=torch.float32) if first.dtype in HALF_TYPES else first
        self._original: Matrices | None = None

    @classmethod
    def of(cls, stack: Tensor) -> "Matrices":
        """The matrices of one contiguous tensor of three dimensions."""
        return cls([stack], stack.shape)

    @property
    def stored(self) -> "Matrices":
        """The same memory, as the matrices that it holds row by row."""
        if not self.transposed:
            return self
        stored = Matrices(self.parts, (self.count, self.columns, self.rows))
        stored.addresses = self.addresses
        return stored

    @property
    def is_half(self) -> bool:
        return self.parts[0].dtype in HALF_TYPES

    def stacks(self) -> list[Tensor]:
        """Each part, viewed as a stack of its own."""
        if self.transposed:
            return [stack.mT for stack in self.stored.stacks()]
        return [part.detach().view(-1, self.rows, self.columns) for part in self.parts]

    @cached_property
    def addresses(self) -> np.ndarray | None:
        """Where each matrix starts. None unless the parts are plain, alike and of their size."""
        first, size, each = self.parts[0], self.rows * self.columns, self.count // len(self.parts)
        dtype, device, entries = first.dtype, first.device, each * size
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
        """The stack as one contiguous tensor. If that takes a copy, it replaces the parts."""
        if len(self.parts) > 1 or self.transposed or self.is_half:
            stack = self.like.new_empty(self.shape)
            if self.transposed:
                backend(stack).transpose(self.stored, Matrices.of(stack))
            else:
                torch.cat(self.stacks(), out=stack)
            self._original = Matrices(self.parts, self.shape, self.transposed)
            self.parts, self.transposed = [stack], False
            self.__dict__.pop("addresses", None)
        return self.stacks()[0]

    def write_back(self) -> None:
        """Bring the first parts up to date, if a copy has replaced them."""
        if self._original is None:
            return
        if self._original.transposed:
            backend(self.like).transpose(self, self._original.stored)
        else:
            self._original.assign(self.joined())

    def assign(self, stack: Tensor) -> None:
        """Copy a stack into the parts."""
        torch._foreach_copy_(self.stacks(), stack.chunk(len(self.parts)))

    @cached_property
    def row_sizes(self) -> Tensor:
        """The root mean square of each row, as it was when first asked for."""
        return backend(self.like).row_sizes(self.joined())

    @cached_property
    def squares(self) -> Tensor:
        """Each matrix's inner product with itself, as it was when first asked for."""
        return self.inner(self)

    # The rest is all that the default step asks of a stack, and `Shards` does it without gathering.

    def inner(self, other: "Matrices") -> Tensor:
        """Each matrix's inner product with its fellow, of shape (count, 1), in the widest type."""
        pair = (self.stored, other.stored) if self.transposed == other.transposed else (self, other)
        return backend(self.like).row_products(*pair).sum(1, keepdim=True)

    def over(self, divisors: Tensor) -> "Matrices":
        """The quotients by a number for each row or matrix, in new memory."""
        turned = self.transposed and divisors.shape[1] == 1
        quotients = backend(self.like).divide_rows(self.stored if turned else self, divisors)
        return Matrices([quotients], self.shape, turned)

    def assign_scaled(self, sources: "Matrices", factors: Tensor, healthy: Tensor | None) -> None:
        """The inverse of `over`, unless the flag `healthy` is false."""
        pair = (sources.stored, self.stored) if sources.transposed == self.transposed else None
        sources, targets = pair or (sources, self)
        backend(self.like).scale_rows(sources, factors, targets, healthy)
        if targets is not self:
            targets.write_back()

    def probe(self, vectors: "Matrices", probes: Tensor) -> Tensor:
        """`Backend.probe_generators`, at these points."""
        return backend(self.like).probe_generators(self, vectors, probes)

    def settle(self, blend: "Blend") -> Tensor:
        """`Blend.settle`, for a blend at these points."""
        return blend.settle()

    def turn(self, step: "CellStep") -> None:
        """`Backend.turn_cells`, for a step of these points."""
        backend(self.like).turn_cells(step)

    def correct(
        self, correct: Callable[[Tensor, "Seam | None"], None], healthy: Tensor | None
    ) -> None:
        """Make nearly orthonormal columns orthonormal, given what does so to a tensor in place."""
        # Small matrices are quicker together, and large ones should not be copied.
        for stack in self.stacks() if self.rows * self.columns > 2**16 else [self.joined()]:
            corrected = stack if healthy is None else stack.clone()
            correct(corrected, None)
            if healthy is not None:
                stack.copy_(torch.where(healthy, corrected, stack))


def stored_alike(*stacks: Matrices | None) -> bool:
    """Whether all are transposed. If only some are, those are joined, so that none is."""
    turned = [stack for stack in stacks if stack is not None and stack.transposed]
    if len(turned) == len(stacks) - stacks.count(None):
        return True
    for stack in turned:
        stack.joined()
    return False

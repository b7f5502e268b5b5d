"""Equal-shaped matrices that may lie in several tensors, so that one launch can step them all."""

from collections.abc import Callable, Sequence
from functools import cached_property
from itertools import compress
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from geobis import kernels
from geobis.kernels import HALF_TYPES, is_accelerated

if TYPE_CHECKING:
    from geobis.kernels.operands import AllReduce

# At an address that is a multiple of this, a GPU loads several entries at once.
ALIGNMENT = 16
# Picking matrices out of a stack pays if it has at least this many, and at most half are picked.
LEAST_STACK = 16
_NO_DISPATCH = Tensor.__torch_dispatch__


def is_wrapper(tensor: Tensor) -> bool:
    """Whether a subclass stands between PyTorch and the entries. It may have no memory at all."""
    return type(tensor).__torch_dispatch__ is not _NO_DISPATCH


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


def is_gapless(tensor: Tensor) -> bool:
    """Whether its entries fill their memory in some order, as those of a channels-last one do."""
    return (
        tensor.is_contiguous()
        or tensor.stride() == torch.empty_like(tensor, device="meta").stride()
    )


def is_worth_cutting(count: int) -> bool:
    return count >= LEAST_STACK


def nonzero_matrices(stack: Tensor) -> Tensor | None:
    """Their indices, if it pays to work on them alone, as when a minibatch touches few of them."""
    # A GPU would make the host wait for their number.
    if not is_worth_cutting(len(stack)) or is_accelerated(stack):
        return None
    entries = (torch.view_as_real(stack) if stack.is_complex() else stack).flatten(1)
    # Most stacks show in their first entries that they are full.
    if entries[:, 0].count_nonzero() > len(stack) // 2:
        return None
    chosen = (entries.amax(1).bool() | entries.amin(1).bool()).nonzero()[:, 0]
    return chosen if 0 < len(chosen) <= len(stack) // 2 else None


class Matrices:
    """A stack of `shape` (count, rows, columns), spread evenly over some tensors, its parts.

    `read` gives the stack as one tensor, and `write` stores that back. Kernels take the parts as
    they are, and trust that they are plain, alike and of the right size. The parts may have any
    shape, be of half precision, or hold each matrix `transposed`. If there are `radii`, one for
    each matrix or row, the entries are those radii times the points of a manifold.
    """

    def __init__(
        self,
        parts: Sequence[Tensor],
        shape: Sequence[int],
        transposed: bool = False,
        radii: Tensor | None = None,
    ) -> None:
        first = parts[0]
        self.parts = parts
        self.transposed = transposed
        self.radii = radii
        self.count, self.rows, self.columns = self.shape = tuple(shape)
        self.is_half = first.dtype in HALF_TYPES
        #: A tensor of the type in which the stack is stepped, on its device.
        self.like = first.new_empty(0, dtype=torch.float32) if self.is_half else first
        self.kernels = kernels.backend(first)

    @staticmethod
    def of(stack: Tensor) -> "Matrices":
        """The matrices of one contiguous tensor of three dimensions."""
        assert stack.is_contiguous()
        return Matrices([stack], stack.shape)

    def at(self, radii: Tensor | None) -> "Matrices":
        """The same memory, with `radii` as its radii."""
        return Matrices(self.parts, self.shape, self.transposed, radii)

    def of_weights(self, chosen: Sequence[bool]) -> "Matrices":
        """The same memory, for only the chosen weights. Each weight has an equal share of it."""
        stored, radii = self.stored, self.radii
        shares = stored.stacks() if self.parts[1:] else stored.stacks()[0].chunk(len(chosen))
        if radii is not None:
            radii = torch.cat(list(compress(radii.chunk(len(chosen)), chosen)))
        shape = self.count // len(chosen) * sum(chosen), self.rows, self.columns
        return Matrices(list(compress(shares, chosen)), shape, self.transposed, radii)

    @property
    def local(self) -> "Matrices":
        """The matrices that this process holds."""
        return self

    @property
    def stored(self) -> "Matrices":
        """The same memory, as it is stored: without the transposition, if there is one."""
        if not self.transposed:
            return self
        return Matrices(self.parts, (self.count, self.columns, self.rows))

    @cached_property
    def least_aligned(self) -> Tensor:
        """The part with the worst alignment. If its address is aligned, so is every part's."""
        return max(self.parts, key=lambda part: part.data_ptr() % ALIGNMENT)

    def stacks(self) -> list[Tensor]:
        """Each part, viewed as a stack of its own."""
        if self.transposed:
            return [stack.mT for stack in self.stored.stacks()]
        return [part.detach().view(-1, self.rows, self.columns) for part in self.parts]

    @property
    def is_tensor(self) -> bool:
        """Whether it is stored as one contiguous tensor of the type in which it is stepped."""
        return len(self.parts) == 1 and not (self.transposed or self.is_half)

    @property
    def tensor(self) -> Tensor:
        """The stack's one tensor, to be changed in place. `is_tensor` must hold."""
        assert self.is_tensor
        return self.parts[0].detach().view(self.shape)

    def read(self) -> Tensor:
        """The stack as one contiguous tensor of the working type: a copy, unless `is_tensor`."""
        if self.is_tensor:
            return self.tensor
        stack = self.like.new_empty(self.shape)
        if self.transposed:
            self.kernels.transpose(self.stored, Matrices.of(stack))
        else:
            torch._foreach_copy_(stack.chunk(len(self.parts)), self.stacks())
        return stack

    def write(self, stack: Tensor) -> None:
        """Store the tensor that `read` gave, after it has been changed."""
        if self.transposed:
            self.kernels.transpose(Matrices.of(stack), self.stored)
        elif stack.data_ptr() != self.parts[0].data_ptr():
            torch._foreach_copy_(self.stacks(), stack.chunk(len(self.parts)))

    def points(self) -> Tensor:
        """The result of `read`, divided by the radii."""
        return self.read() if self.radii is None else self.read() / self.radii[..., None]

    @cached_property
    def squares(self) -> Tensor:
        """Each matrix's inner product with itself, as it was when first asked for."""
        return self.inner(self)

    @cached_property
    def row_squares(self) -> Tensor:
        """Each row's inner product with itself, as it was when first asked for."""
        return self.kernels.row_products(self, self)

    def row_radii(self) -> Tensor:
        """A radius for each row, which is 1 if it has none."""
        ones = self.like.new_ones(self.count, self.rows, dtype=self.like.dtype.to_real())
        return ones if self.radii is None else ones * self.radii

    def inner(self, other: "Matrices") -> Tensor:
        """Inner products with the matrices of `other`, of shape (count, 1), in the widest type."""
        return self.kernels.row_products(self.stored, other.stored).sum(1, keepdim=True)

    def scale(self, factors: Tensor, healthy: Tensor | None) -> None:
        """Multiply by a number for each matrix or row, unless the flag `healthy` is false."""
        self.kernels.combine(self.stored, factors, healthy=healthy)

    def correct(
        self, correct: Callable[[Tensor, "AllReduce | None"], None], healthy: Tensor | None
    ) -> None:
        """Make nearly orthonormal columns orthonormal. `correct` does that to a tensor in place."""
        # Small matrices are quicker together, and on the host large ones should not be copied.
        together = self.rows * self.columns <= 2**16 or is_accelerated(self.like)
        for stack in [self.read()] if together else self.stacks():
            corrected = stack if healthy is None else stack.clone()
            correct(corrected, None)
            if healthy is not None:
                stack.copy_(torch.where(healthy, corrected, stack))
        if together:
            self.write(stack)

"""Between a user's tensor, however it is stored or sharded, and a contiguous batch of matrices."""

from collections.abc import Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import torch
from torch import Tensor

from geobis.kernels import backend, working_type
from geobis.kernels.matrices import Matrices, is_plain, is_wrapper

FLATTENED = (
    "FSDP1 and DeepSpeed flatten parameters, and a flat shard has no matrix to constrain. "
    "Use FSDP2 (fully_shard), DistributedDataParallel or ZeroRedundancyOptimizer."
)


def is_sharded(tensor: Tensor) -> bool:
    """Whether this is a DTensor. Importing that class would double the time to import geobis."""
    return hasattr(tensor, "device_mesh")


def local_part(tensor: Any) -> Tensor:
    """The part of a tensor that this process holds."""
    return tensor.to_local() if is_sharded(tensor) else tensor


def is_flattened(tensor: Tensor) -> bool:
    """Whether FSDP1 or DeepSpeed has marked this as a piece of a flat buffer."""
    return any(hasattr(tensor, mark) for mark in ("_is_flat_param", "_fsdp_flattened", "ds_id"))


def unwrapped(tensor: Tensor) -> Tensor:
    """The tensor, or a wrapper's entries in memory of their own."""
    if not is_wrapper(tensor):
        return tensor
    copy = torch.empty(tensor.shape, dtype=tensor.dtype, device=tensor.device)
    with suppress(RuntimeError, TypeError, ValueError, AssertionError):
        if not is_wrapper(copy) and copy.copy_(tensor.detach()) is not NotImplemented:
            return copy
    raise ValueError(f"a {type(tensor).__name__} has no entries to read. Give a plain tensor.")


def _whole(tensor: Any) -> Tensor:
    return unwrapped(tensor.full_tensor() if is_sharded(tensor) else tensor).detach()


class Layout(NamedTuple):
    """A tensor as `count` matrices of `rows` × `columns`, then transposed if so marked."""

    count: int  # type: ignore[assignment]
    rows: int
    columns: int
    transposed: bool = False
    #: The axis, start and length of the part that it views, if not the whole tensor.
    part: tuple[int, int, int] | None = None

    @property
    def oriented(self) -> tuple[int, int, int]:
        """The shape of what `read` returns."""
        return (self.count, self.columns, self.rows) if self.transposed else self[:3]

    def read(self, tensor: Any) -> Tensor:
        """The contiguous matrices, in the working type: a view if that is possible, else a copy."""
        whole = _whole(tensor).narrow(*self.part) if self.part else _whole(tensor)
        matrices = whole.reshape(self[:3]).resolve_conj().resolve_neg()
        matrices = matrices.to(working_type(whole.dtype))
        if self.transposed:
            matrices = matrices.mT
        if matrices.is_contiguous() or not matrices.mT.is_contiguous():
            return matrices.contiguous()
        copy = matrices.new_empty(matrices.shape)
        backend(copy).transpose(Matrices.of(matrices.mT), Matrices.of(copy))
        return copy

    def write(self, tensor: Any, matrices: Tensor) -> None:
        """Store what `read` gave, changed, keeping the tensor's storage and strides."""
        if self.part:
            whole = _whole(tensor)
            self._replace(part=None).write(whole.narrow(*self.part), matrices)
            if is_wrapper(tensor):
                Layout(1, 1, whole.numel()).write(tensor, whole)
        elif is_sharded(tensor):
            from torch.distributed.tensor import distribute_tensor

            # Every process holds the same result, so each keeps its own part with no traffic.
            whole = self.restore(matrices, tensor.shape).to(tensor.dtype).contiguous()
            mesh, placements = tensor.device_mesh, tensor.placements
            tensor.copy_(distribute_tensor(whole, mesh, placements, src_data_rank=None))
        elif not is_wrapper(tensor) and matrices.data_ptr() == tensor.data_ptr():
            return
        elif self.transposed and is_plain(tensor, matrices.dtype):
            stored = Matrices([tensor], self[:3])
            backend(matrices).transpose(Matrices.of(matrices.contiguous()), stored)
        else:
            tensor.copy_(self.restore(matrices, tensor.shape))

    def restore(self, matrices: Tensor, sizes: Sequence[int]) -> Tensor:
        """The matrices in the tensor's own shape."""
        return (matrices.mT if self.transposed else matrices).reshape(sizes)

    def zeros_like(self, tensor: Tensor) -> Tensor:
        """Zeros of the tensor's shape and sharding, stored so that `read` need not copy them."""
        dtype = working_type(tensor.dtype)
        if is_sharded(tensor):
            return torch.zeros_like(tensor, dtype=dtype)
        if self.part:
            return torch.zeros(tensor.shape, dtype=dtype, device=tensor.device)
        return self.restore(
            torch.zeros(self.oriented, dtype=dtype, device=tensor.device), tensor.shape
        )

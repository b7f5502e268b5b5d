"""The checks of the shapes, types and memory that kernels take on trust.

What can be put right is: the step gets a gradient that it can read, and `.grad` stays as it is.
The rest is a `ValueError`, before anything is written.
"""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from geobis.kernels import working_type
from geobis.kernels.matrices import is_wrapper
from geobis.layout import is_sharded, local_part, unwrapped
from geobis.optim.weights import Weight

_FORGET = "Call optimizer.reset(parameter), or build a new optimizer."


def check_tensors(weight: Weight, state: Mapping[str, Any]) -> None:
    """Refuse an unsound weight, state or gradient."""
    parameter = weight.parameter
    gradient = weight.parameter.grad
    assert gradient is not None
    if parameter.is_meta or parameter.is_inference():
        raise ValueError(
            "it is on the meta device or was made in inference mode, and cannot be written. "
            "Give the optimizer a real parameter, or set its .grad to None."
        )
    _check_memory(parameter, "it", written=True)
    check_state(weight, state)
    if gradient.shape != parameter.shape or gradient.device != parameter.device:
        raise ValueError(
            f"it has shape {tuple(parameter.shape)} on {parameter.device}, and its gradient "
            f"{tuple(gradient.shape)} on {gradient.device}. Call zero_grad after changing a weight."
        )
    if not gradient._is_zerotensor():
        _check_memory(gradient, "its gradient")


def is_regular(parameter: Tensor) -> bool:
    """Whether its gradient is dense, unsharded and of its own type, and can be read as it is."""
    gradient = parameter.grad
    assert gradient is not None
    if is_wrapper(gradient) or is_sharded(parameter) or gradient.layout is not torch.strided:
        return False
    if gradient._is_zerotensor() or gradient.is_neg() or gradient.is_conj():
        return False
    return gradient.dtype is parameter.dtype


def readable_gradient(parameter: Tensor) -> Tensor:
    """A gradient that is not regular, as the step can take it."""
    gradient = parameter.grad
    gradient = _placed_like(parameter, gradient) if is_sharded(parameter) else _local(gradient)
    if gradient.dtype is not parameter.dtype:
        if gradient.is_complex() != parameter.is_complex():
            raise ValueError(f"its gradient is {gradient.dtype}. Call zero_grad after casting it.")
        gradient = gradient.to(working_type(parameter.dtype))
    return gradient


def check_state(weight: Weight, state: Mapping[str, Any]) -> None:
    """Refuse state tensors that do not fit the parameter."""
    for key, value in state.items():
        if key not in weight.slots:
            continue
        shape = weight.shapes[key]
        if not isinstance(value, Tensor) or value.shape != shape:
            held = (
                f"has shape {tuple(value.shape)}" if isinstance(value, Tensor) else "is no tensor"
            )
            raise ValueError(
                f"it has shape {tuple(weight.parameter.shape)}, and its {key} {held}. {_FORGET}"
            )
        _check_memory(value, f"its {key}", written=True)


def _check_memory(tensor: Tensor, subject: str, written: bool = False) -> None:
    if is_wrapper(tensor):
        if is_sharded(tensor):
            _check_memory(local_part(tensor), subject, written)
        return
    if tensor.layout is not torch.strided or not (span := tensor.numel()):
        return
    if not tensor.is_contiguous():
        axes = list(zip(tensor.shape, tensor.stride(), strict=True))
        span = 1 + sum((size - 1) * step for size, step in axes)
        shared = any(size > 1 and not step for size, step in axes)
        if written and (shared or span < tensor.numel()):
            raise ValueError(f"{subject} has entries that share memory. Make it with .clone().")
    needed = (tensor.storage_offset() + span) * tensor.itemsize
    if tensor._is_zerotensor() or tensor.untyped_storage().nbytes() < needed:
        raise ValueError(f"{subject} has no memory for its entries. Restore it before the step.")


def _local(gradient: Any) -> Tensor:
    if gradient.layout is not torch.strided:
        return gradient.coalesce() if gradient.is_sparse else gradient.to_dense()
    if is_wrapper(gradient):
        return unwrapped(gradient.full_tensor() if is_sharded(gradient) else gradient)
    if gradient._is_zerotensor():
        # Autograd's way of saying zero, with no memory behind it.
        return torch.zeros(gradient.shape, dtype=gradient.dtype, device=gradient.device)
    _check_memory(gradient, "its gradient")
    return gradient.resolve_conj().resolve_neg()


def _placed_like(parameter: Any, gradient: Any) -> Tensor:
    """A sharded parameter's gradient, cut as the parameter is, with any partial sums added up."""
    from torch.distributed.tensor import DTensor

    if not is_sharded(gradient):
        raise ValueError("it is a DTensor, and its gradient is not. Distribute the gradient alike.")
    mesh = parameter.device_mesh
    device = parameter.device.type
    if device != mesh.device_type:
        backends = [torch.distributed.get_backend_config(group) for group in mesh.get_all_groups()]
        if not all(f"{device}:" in backend for backend in backends):
            raise ValueError(
                f"it is offloaded to {device}, which its process group cannot reach. "
                'Call init_process_group(backend="cpu:gloo,cuda:nccl").'
            )
    gradient = gradient.redistribute(mesh, parameter.placements)
    shape = gradient.shape
    stride = gradient.stride()
    local = _local(gradient.to_local())
    return DTensor.from_local(local, mesh, parameter.placements, shape=shape, stride=stride)

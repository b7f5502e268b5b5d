"""All that a `StepCache` relies on, in a form that is quick to take and to compare.

It holds no tensor, so memory that the user frees between two steps is really freed.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from geobis.kernels.matrices import is_wrapper
from geobis.layout import is_sharded
from geobis.optim.options import DEFAULTS, OPTIONAL
from geobis.optim.weights import States

_WATCHED_KEYS = (*DEFAULTS, *OPTIONAL, "whiten", "lr_shares", "plans", "names", "param_names")


def has_gradient(parameter: Tensor) -> bool:
    """Whether a step takes it. An empty sparse gradient touches no row, so it counts as none."""
    gradient = parameter.grad
    return gradient is not None and not (gradient.is_sparse and not gradient._nnz())


def fingerprint(groups: Sequence[Mapping[str, Any]], states: States) -> list[Any]:
    """The options, which parameters have gradients, and how each of their tensors is stored."""
    marks: list[Any] = []
    for group in groups:
        marks.append(id(group))
        marks.extend(map(group.get, _WATCHED_KEYS))
        for parameter in group["params"]:
            if not has_gradient(parameter):
                marks.append(None)
                continue
            state = states.get(parameter, {})
            marks += id(parameter), _held(parameter), _gradient(parameter.grad), *state
            marks += [_held(value) for value in state.values() if isinstance(value, Tensor)]
    return marks


def _held(tensor: Tensor) -> tuple[Any, ...]:
    """The marks of a parameter, or of a tensor of its state."""
    if is_wrapper(tensor) or tensor.layout is not torch.strided:
        return _unusual(tensor, _held)
    return tensor.dtype, tensor.shape, tensor.stride(), tensor.is_neg(), tensor.data_ptr()


def _gradient(tensor: Tensor) -> tuple[Any, ...]:
    """A gradient has a new address after each `zero_grad`, so its memory is judged by its size."""
    if is_wrapper(tensor) or tensor.layout is not torch.strided:
        return _unusual(tensor, _gradient)
    return (
        tensor.dtype,
        tensor.shape,
        tensor.stride(),
        tensor.is_neg(),
        tensor.is_conj(),
        tensor.get_device(),
        tensor.storage_offset(),
        tensor._is_zerotensor() or tensor.untyped_storage().nbytes(),
    )


def _unusual(tensor: Any, marks_of: Callable[[Tensor], tuple[Any, ...]]) -> tuple[Any, ...]:
    """The marks of a sparse tensor, or of a subclass that has no memory of its own."""
    marks = type(tensor), tensor.dtype, tensor.shape, tensor.device, tensor.layout
    if is_sharded(tensor):
        return *marks, tensor.placements, marks_of(tensor.to_local())
    return (*marks, tensor.sparse_dim()) if tensor.is_sparse else marks

"""All that a binding relies on, in a form that is quick to take and to compare.

It holds no tensor, so memory that the user frees between two steps is really freed.
"""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from geobis.optim.binding.members import State
from geobis.optim.binding.options import DEFAULTS, OPTIONAL

_WATCHED = (*DEFAULTS, *OPTIONAL, "whiten", "lr_shares", "plans", "names", "param_names")
_NO_WRAPPER, _STRIDED = Tensor.__torch_dispatch__, torch.strided


class Fingerprint(NamedTuple):
    #: The options, who has a gradient, and how each tensor is stored.
    marks: list[Any]
    #: Each constrained weight's version and step count. A step changes these, and nobody else may.
    clock: list[Any]


def fingerprint(
    groups: Sequence[Mapping[str, Any]], states: Mapping[Tensor, State]
) -> tuple[Fingerprint, list[Any]]:
    """The fingerprint, and the gradients that there are."""
    marks: list[Any] = []
    held: list[Any] = []
    clock, gradients = [], []
    for group in groups:
        marks += id(group), *map(group.get, _WATCHED)
        constrained = group["manifold"] != "euclidean"
        for parameter in group["params"]:
            gradient = parameter.grad
            # An empty sparse gradient touches no row, like a parameter that was not used.
            if gradient is None or (gradient.is_sparse and not gradient._nnz()):
                marks.append(None)
                continue
            state = states.get(parameter) or {}
            marks += id(parameter), *state
            held += parameter, *state.values()
            gradients.append(gradient)
            if constrained:
                clock.append((parameter.is_inference() or parameter._version, state.get("step")))
    # A gradient has a new address after each `zero_grad`, so its memory is judged by its size.
    for tensors, placed in ((held, True), (gradients.copy(), False)):
        for each in tensors:
            if (dispatch := getattr(type(each), "__torch_dispatch__", None)) is None:
                marks.append(None)
            elif dispatch is not _NO_WRAPPER or each.layout is not _STRIDED:
                placements = getattr(each, "placements", None)
                marks += type(each), each.dtype, each.shape, each.device, each.layout, placements
                tensors += [] if placements is None else [each._local_tensor]
            else:
                marks += (
                    each.dtype,
                    each.shape,
                    each.is_contiguous() or each.stride(),
                    each.is_neg(),
                )
                if placed:
                    marks.append(each.data_ptr())
                else:
                    memory = each._is_zerotensor() or each.untyped_storage().nbytes()
                    marks += memory, each.storage_offset(), each.get_device(), each.is_conj()
    return Fingerprint(marks, clock), gradients

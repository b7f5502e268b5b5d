"""Which parameters of a group step together."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from itertools import pairwise
from typing import Any

from torch import Tensor

from geobis.designs.catalogue import DESIGNS
from geobis.geometry.layout import working_type
from geobis.kernels.matrices import is_wrapper
from geobis.optim.batch import Batch
from geobis.optim.masters import stepped_copy
from geobis.optim.plan.passes import Ready, State
from geobis.optim.state import follow

# The most entries in a batch of several parameters. It then stays in cache between the
# passes over it, and the Python around it is still a small part of its step.
BATCH_ENTRIES = 2**21


def batches_of(
    members: Sequence[Ready],
    states: Mapping[Tensor, State],
    options: Mapping[str, Any],
    healthy: Tensor | None,
) -> Iterator[list[Batch]]:
    """Count a step for each member, and yield each batch, or each list that shares a budget.

    A batch reads its weights as it is made, so step it before asking for the next.
    """
    alike: dict[object, list[Ready]] = defaultdict(list)
    for member in members:
        parameter, state = member.parameter, states[member.parameter]
        follow(parameter, state)
        state["step"] = int(state.get("step", 0)) + 1
        stepped_copy(member, state)
        kind = member.passes, parameter.dtype, parameter.device, state["step"]
        alike[kind if _may_join(member, options) else member.position].append(member)
    lots = [lot for like in alike.values() for lot in _split(like)]
    for pool in [lots] if options["share_budget"] else [[lot] for lot in lots]:
        gradients = [[_gradient(member) for member in lot] for lot in pool]
        for index in range(len(pool[0][0].passes)):
            yield [
                Batch(lot, index, [states[each.parameter] for each in lot], own, options, healthy)
                for lot, own in zip(pool, gradients, strict=True)
            ]


def _may_join(member: Ready, options: Mapping[str, Any]) -> bool:
    parameter = member.parameter
    return (
        not options["statistics"]
        and all(DESIGNS[each.plan.design].batched for each in member.passes)
        and parameter.is_contiguous()
        and not is_wrapper(parameter)
        and not member.gradient.is_sparse
    )


def _split(like: list[Ready]) -> list[list[Ready]]:
    """Lots of a bounded size. Weights that share memory must take turns."""
    if len(like) == 1:
        return [like]
    first, starts = like[0].parameter, sorted(member.parameter.data_ptr() for member in like)
    overlapping = min(later - earlier for earlier, later in pairwise(starts)) < first.nbytes
    # Transposed copies take as much room again.
    entries = first.numel() * (2 if like[0].passes[0].layout.transposed else 1)
    most = 1 if overlapping else max(BATCH_ENTRIES // entries, 1)
    return [like[begin : begin + most] for begin in range(0, len(like), most)]


def _gradient(member: Ready) -> Tensor:
    gradient = member.gradient
    if member.passes[0].last:
        return gradient
    # The first pass turns the gradient with the weight, and `.grad` must stay as it is.
    return gradient.detach().to_dense().to(working_type(gradient.dtype), copy=True)

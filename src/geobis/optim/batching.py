"""Which parameters of a group step together."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from itertools import pairwise
from typing import Any

from torch import Tensor

from geobis.designs.catalogue import DESIGNS
from geobis.geometry.layout import local_part
from geobis.kernels import backend, working_type
from geobis.kernels.matrices import is_wrapper
from geobis.optim.batch import Batch
from geobis.optim.guard import Clearance
from geobis.optim.masters import ready_masters
from geobis.optim.plan.passes import Ready, State
from geobis.optim.sharding import shard_group
from geobis.optim.state import follow

# The most entries in a batch of several parameters. It then stays in cache between the
# passes over it, and the Python around it is still a small part of its step.
BATCH_ENTRIES = 2**21
# The default step copies nothing, and gains more from less Python than it loses in the cache.
UNCOPIED_ENTRIES = 2**25
# Where launches or collectives count for more. A GPU launch has each address as an argument.
LARGE_BATCH_ENTRIES, LARGE_BATCH_MEMBERS = 2**27, 64


def batches_of(
    members: Sequence[Ready],
    states: Mapping[Tensor, State],
    options: Mapping[str, Any],
    clearance: Clearance,
) -> Iterator[list[Batch]]:
    """Count a step for each member, and yield each batch, or each list that shares a budget.

    A batch reads its weights as it is made, so step it before asking for the next.
    """
    alike: dict[tuple[Any, object], list[Ready]] = defaultdict(list)
    for member in members:
        parameter, state = member.parameter, states[member.parameter]
        follow(parameter, state)
        # The device counts the steps of a CUDA graph.
        state["step"] = int(state.get("step", 0)) + (clearance.elapsed is None)
        group = shard_group(member, state, options)
        kind = member.passes, parameter.dtype, parameter.device, state["step"]
        joins = group or _may_join(member, options)
        alike[group, kind if joins else member.position].append(member)
    lots = [(group, lot) for (group, _), like in alike.items() for lot in _split(like, group)]
    for pool in [lots] if options["share_budget"] else [[lot] for lot in lots]:
        opened = []
        for group, lot in pool:
            ready_masters(lot, own := [states[member.parameter] for member in lot])
            opened.append((lot, own, [_gradient(member) for member in lot], group))
        for index in range(len(opened[0][0][0].passes)):
            yield [
                Batch(lot, index, own, gradients, options, clearance, group)
                for lot, own, gradients, group in opened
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


def _split(like: list[Ready], group: Any) -> list[list[Ready]]:
    """Lots of a bounded size. Weights that share memory must take turns."""
    if len(like) == 1:
        return [like]
    weights = [local_part(member.parameter) for member in like]
    first, starts = weights[0], sorted(weight.data_ptr() for weight in weights)
    uncopied = like[0].passes[0].turns_small_cells
    most = (UNCOPIED_ENTRIES if uncopied else BATCH_ENTRIES) // first.numel()
    if group or (uncopied and backend(first).ASYNCHRONOUS):
        most = min(LARGE_BATCH_ENTRIES // first.numel(), LARGE_BATCH_MEMBERS)
    if not most or min(later - earlier for earlier, later in pairwise(starts)) < first.nbytes:
        most = 1
    return [like[begin : begin + most] for begin in range(0, len(like), most)]


def _gradient(member: Ready) -> Tensor:
    gradient = member.gradient
    if member.passes[0].last:
        return gradient
    # The first pass turns the gradient with the weight, and `.grad` must stay as it is.
    return gradient.detach().to_dense().to(working_type(gradient.dtype), copy=True)

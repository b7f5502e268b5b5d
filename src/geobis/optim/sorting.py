"""Sorting weights among the three kinds of step, and like weights into buckets."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from itertools import pairwise
from typing import Any

from torch import Tensor

from geobis.designs.catalogue import DESIGNS
from geobis.kernels import is_accelerated
from geobis.kernels.matrices import is_wrapper
from geobis.layout import local_part
from geobis.optim.free import FreeBucket, free_buckets
from geobis.optim.guard import obeys_flag
from geobis.optim.sampled.sharded import shard_group
from geobis.optim.sampled.step import SampledWeights
from geobis.optim.sampled.touched import may_be_cut
from geobis.optim.tiled.step import TiledWeights
from geobis.optim.weights import States, Weight
from geobis.optim.writes import Change

# The most entries in a bucket of several weights. It then stays in a processor's cache.
BUCKET_ENTRIES = 2**21
# On a GPU, or on shards, fewer buckets count for more. This limit only bounds a step's memory.
LARGE_BUCKET_ENTRIES = 2**27

#: Each has a method `step`, which takes the `StepInputs` and returns any statistics.
Stepper = FreeBucket | SampledWeights | TiledWeights


def steppers_for(
    weights: Sequence[Weight], states: States, changes: Mapping[Tensor, Change]
) -> list[Stepper]:
    """What steps these weights, which have gradients."""
    tiled = []
    by_rate: dict[object, list[Weight]] = defaultdict(list)
    for weight in weights:
        if weight.plans and weight.plans[0].tiled:
            tiled.append(weight)
        else:
            by_rate[weight.group, weight.rate_share].append(weight)

    steppers: list[Stepper] = []
    for some in by_rate.values():
        if not some[0].plans:
            steppers += free_buckets(some)
        elif some[0].options["share_budget"]:
            steppers.append(SampledWeights(list(_alike(some, states)), states, changes))
        else:
            steppers += [SampledWeights([like], states, changes) for like in _alike(some, states)]
    if tiled:
        steppers.append(TiledWeights(tiled, states, changes))
    return steppers


def _alike(weights: Sequence[Weight], states: States) -> Iterator[Sequence[Weight]]:
    """Lists of weights that can take the sampled step as one stack."""
    by_kind: dict[tuple[Any, object], list[Weight]] = defaultdict(list)
    for weight in weights:
        parameter = weight.parameter
        state = states.get(parameter, {})
        processes = shard_group(weight, state)
        # On a GPU, weights that have missed steps would each cost launches of their own.
        count = None if obeys_flag(weight) else int(state.get("step", 0))
        kind = weight.plans, parameter.dtype, parameter.device, count
        by_kind[processes, kind if processes or _may_join(weight) else weight].append(weight)
    for (processes, _), like in by_kind.items():
        most = _most_in_a_bucket(like, is_shared=processes is not None)
        yield from (like[begin : begin + most] for begin in range(0, len(like), most))


def _may_join(weight: Weight) -> bool:
    parameter: Any = weight.parameter
    return (
        not weight.options["statistics"]
        and all(DESIGNS[plan.design].batched for plan in weight.plans)
        and not may_be_cut(weight)
        and parameter.is_contiguous()
        and not is_wrapper(parameter)
        and not parameter.grad.is_sparse
    )


def _most_in_a_bucket(like: Sequence[Weight], is_shared: bool) -> int:
    if len(like) == 1:
        return 1
    tensors = [local_part(weight.parameter) for weight in like]
    first = tensors[0]
    addresses = sorted(tensor.data_ptr() for tensor in tensors)
    # Weights that share memory must take turns.
    if any(later - earlier < first.nbytes for earlier, later in pairwise(addresses)):
        return 1
    is_large = is_shared or (like[0].plans[0].is_replayable and is_accelerated(first))
    return max((LARGE_BUCKET_ENTRIES if is_large else BUCKET_ENTRIES) // first.numel(), 1)

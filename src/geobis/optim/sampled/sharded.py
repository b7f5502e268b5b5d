"""Sharded weights that the cell kernel steps where they lie. A plain bucket gathers the others."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from geobis.blocks.plan import Plan
from geobis.kernels.lending import LENT_ONE_IN
from geobis.kernels.matrices import Matrices
from geobis.kernels.shards import Shards
from geobis.layout import is_sharded, local_part
from geobis.optim.sampled.bucket import Bucket
from geobis.optim.weights import State, Weight


class ShardedBucket(Bucket):
    """Its stacks have the shape of the whole matrices, and hold this process's rows."""

    def __init__(self, weights: Sequence[Weight], plan: Plan, processes: Any) -> None:
        super().__init__(weights, plan)
        self._processes = processes
        self._layout = plan.layout._replace(rows=plan.layout.rows // processes.size())

    def _gather(self, name: str, tensors: Sequence[Tensor], changes: bool) -> Matrices:
        local = super()._gather(name, [local_part(tensor) for tensor in tensors], changes)
        return Shards(local, self._processes, cuts_rows=not self._layout.transposed)


def shard_group(weight: Weight, state: State) -> Any:
    """The processes among which the weight's rows are cut evenly. None if it must be gathered."""
    parameter: Any = weight.parameter
    if not is_sharded(parameter) or parameter.is_complex() or weight.options["statistics"]:
        return None
    from torch.distributed.tensor import Shard

    placements = parameter.placements
    cuts = [axis for axis, placement in enumerate(placements) if not placement.is_replicate()]
    if len(cuts) != 1 or type(placements[cuts[0]]) is not Shard or placements[cuts[0]].dim != 0:
        return None
    # A loaded state may be whole.
    large = [state[key] for key, slot in weight.slots.items() if key in state and not slot.shape]
    if any(getattr(tensor, "placements", None) != placements for tensor in large):
        return None
    processes = parameter.device_mesh.get_group(cuts[0])
    if processes.size() == 1 or len(parameter) % processes.size():
        return None
    fits = all(_fits(weight, plan, processes.size()) for plan in weight.plans)
    return processes if fits else None


def _fits(weight: Weight, plan: Plan, processes: int) -> bool:
    layout = plan.layout
    if plan.design == "dense" or not plan.turns_small_cells:
        return False
    if not weight.constraint.manifold.fuses(plan):
        return False
    if layout.part or (layout.count, layout.rows) != (1, len(weight.parameter)):
        return False
    return layout.transposed or layout.rows // processes >= LENT_ONE_IN

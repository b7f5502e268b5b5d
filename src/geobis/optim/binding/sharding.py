"""Which sharded parameters are stepped where they lie. The others are gathered, one at a time."""

from collections.abc import Mapping
from typing import Any

from geobis.geometry.layout import is_sharded
from geobis.kernels.lending import LENT_ONE_IN
from geobis.optim.binding.members import Member, State
from geobis.optim.binding.passes import Pass


def shard_group(member: Member, state: State, options: Mapping[str, Any], rule: Any) -> Any:
    """The process group over which the parameter's rows are cut, or None if it must be gathered."""
    parameter: Any = member.parameter
    if not is_sharded(parameter) or parameter.is_complex() or options["statistics"]:
        return None
    from torch.distributed.tensor import Shard

    mesh, placements = parameter.device_mesh, parameter.placements
    cuts = [axis for axis, placement in enumerate(placements) if not placement.is_replicate()]
    if len(cuts) != 1 or type(cut := placements[cuts[0]]) is not Shard or cut.dim != 0:
        return None
    # A loaded state may be whole.
    held = (
        state[key] for key, (slot, _) in member.slots.items() if key in state and not slot.shape
    )
    if any(getattr(each, "placements", None) != placements for each in held):
        return None
    rows, processes = parameter.shape[0], mesh.size(cuts[0])
    fits = all(_fits(each, rows, processes, rule) for each in member.passes)
    fits = fits and options["design"] != "dense"
    return mesh.get_group(cuts[0]) if fits and processes > 1 and not rows % processes else None


def _fits(each: Pass, rows: int, processes: int, rule: Any) -> bool:
    layout = each.layout
    if not each.takes_shards(rule) or each.plan.design == "dense":
        return False
    if layout.part or layout[:2] != (1, rows):
        return False
    return layout.transposed or rows // processes >= LENT_ONE_IN

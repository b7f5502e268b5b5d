"""Where a weight's whiteners are kept.

The state's key `whiteners` holds the whiteners of all the weight's tiles. In a sharded run each
process keeps only those of the tiles that it owns, under `own_whiteners`. For a checkpoint they are
put together again under `whiteners`.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from geobis.layout import is_sharded
from geobis.optim.tiled.bucket import Part
from geobis.optim.tiled.tiles import start_packed_
from geobis.optim.weights import State

OWN = "own_"


class OwnWhiteners(NamedTuple):
    packed: Tensor
    #: The rank of each tile's owner, and this process's rank.
    owners: tuple[int, ...]
    rank: int


def are_new(part: Part, state: State) -> bool:
    """Whether the whiteners start now: at step 1, or after a checkpoint that has none."""
    key = part.plan.key("whiteners")
    return state["step"] == 1 or not (key in state or OWN + key in state)


def whiteners_of(part: Part, state: State, owners: tuple[int, ...] | None) -> Tensor:
    """The packed whiteners of the tiles that this process whitens, to be changed in place."""
    weight = part.weight
    parameter = weight.parameter
    key = part.plan.key("whiteners")
    new = are_new(part, state)
    like: dict[str, Any] = {"dtype": weight.type_of(key), "device": parameter.device}
    if OWN + key in state and state[OWN + key].owners != owners:
        state[key] = _put_together(state.pop(OWN + key), parameter)
    if key in state and is_sharded(state[key]):
        state[key] = state[key].full_tensor()
    shape = weight.shapes[key]
    if owners is None:
        if key not in state:
            state[key] = torch.empty(shape, **like)
        packed = state[key]
    else:
        rank = part.share.group.rank() if part.share else 0
        mine = [tile for tile, owner in enumerate(owners) if owner == rank]
        if key in state:
            packed = state.pop(key)[mine]
        elif OWN + key in state:
            packed = state[OWN + key].packed
        else:
            packed = torch.empty(len(mine), *shape[1:], **like)
        packed = packed.to(**like)
        state[OWN + key] = OwnWhiteners(packed, owners, rank)
    return start_packed_(packed) if new else packed


def as_stored(state: State, parameter: Tensor) -> State:
    """A state that any number of processes can load. If sharded, every process must call this."""
    own = {key: value for key, value in state.items() if isinstance(value, OwnWhiteners)}
    stored = {key: value for key, value in state.items() if key not in own}
    return stored | {key.removeprefix(OWN): _put_together(own[key], parameter) for key in own}


def _put_together(own: OwnWhiteners, parameter: Any) -> Tensor:
    """All the tiles' whiteners, sharded evenly."""
    from torch.distributed.tensor import DTensor, Partial, Shard

    whole = own.packed.new_zeros(len(own.owners), *own.packed.shape[1:])
    whole[[tile for tile, owner in enumerate(own.owners) if owner == own.rank]] = own.packed
    summed, cut = (
        [each if each.is_replicate() else placement for each in parameter.placements]
        for placement in (Partial(), Shard(0))
    )
    mesh = parameter.device_mesh
    return DTensor.from_local(whole, mesh, summed).redistribute(mesh, cut).to(whole.device)

"""The optimizer's parameters, each with its passes and the state that it may hold."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.parameter import is_lazy

from geobis.kernels import working_type
from geobis.optim.binding.passes import Pass, passes_for
from geobis.optim.binding.plans import Plan

State = dict[str, Any]


class Slot(NamedTuple):
    """A tensor of a parameter's state. It is made when a step first asks for it.

    That is all that saving, loading, checking, casting and resetting need to know of it.
    """

    #: For a pass, the shape of some real numbers, with the matrices first. None for the weight's.
    shape: Callable[[Pass], tuple[int, ...]] | None = None
    #: What it is filled with, at first and by a reset.
    start: float = 0.0
    #: Under `side="both"`, each side keeps its own.
    per_side: bool = False
    #: A stored state is damaged if it lacks this, or if it has a negative entry.
    required: bool = False
    nonnegative: bool = False
    #: A reset of some rows of a table starts theirs anew. One of the weight's shape always is.
    by_row: bool = False
    #: In place of `shape`, for a Euclidean weight: the shape, from the weight's own.
    free_shape: Callable[[tuple[int, ...]], tuple[int, ...]] | None = None
    #: It is a stack of matrices that start as the identity.
    identities: bool = False
    #: Its type, if not that of the step.
    dtype: torch.dtype | None = None

    def fill_(self, tensor: Tensor) -> Tensor:
        """Give a tensor this slot's start."""
        tensor.fill_(self.start)
        if self.identities:
            tensor.diagonal(dim1=-2, dim2=-1).fill_(1)
        return tensor


def each_matrix(each: Pass) -> tuple[int, ...]:
    return (each.layout.count,)


def each_row(each: Pass) -> tuple[int, ...]:
    return each.layout.oriented[:2]


def each_point(each: Pass) -> tuple[int, ...]:
    """A number for each row of a table, and otherwise for each matrix."""
    return each_row(each) if each.geometry.rowwise else (each.layout.count, 1)


def each_tile(each: Pass) -> tuple[int, ...]:
    """Room for two symmetric matrices of a tile's size."""
    return each.tile_count, each.plan.tile_size + 1, each.plan.tile_size


def each_size(each: Pass) -> tuple[int, ...]:
    """The shape of `Batch.gradient_sizes`."""
    return each.layout.count, each.geometry.size_count(*each.layout.oriented[1:])


#: What the step itself keeps, under any rule.
SLOTS = {
    "master": Slot(),
    "radius": Slot(each_point, nonnegative=True),
    "proxy_sizes": Slot(each_row, per_side=True, nonnegative=True),
}


class Member(NamedTuple):
    """A parameter of the optimizer. A Euclidean one has no passes."""

    parameter: Tensor
    name: str
    #: Among all the optimizer's parameters. It names the parameter's random draws.
    position: int
    passes: tuple[Pass, ...]
    #: For each key of a tensor that its state may hold, the slot and the shape.
    slots: Mapping[str, tuple[Slot, Any]]

    def restored(self, key: str, value: Any) -> Any:
        """A copy of one saved value, on the parameter's device, at the precision of its step."""
        if not isinstance(value, Tensor):
            return list(value) if isinstance(value, list) else value
        return value.detach().to(self.parameter.device, self.type_of(key), copy=True)

    def type_of(self, key: str) -> torch.dtype | None:
        """None for the step count, which keeps its own type, and for anything of the user's."""
        if key not in self.slots:
            return None
        slot, dtype = self.slots[key][0], working_type(self.parameter.dtype)
        return slot.dtype or (dtype if slot.shape is None else dtype.to_real())

    def follow(self, state: State) -> None:
        """Bring the state along if its parameter was cast or moved since the last step."""
        for key in state.keys() & self.slots.keys():
            held, wanted = state[key], (self.type_of(key), self.parameter.device, False)
            if (held.dtype, held.device, held.is_inference()) != wanted:
                state[key] = self.restored(key, held)


def shape_of(parameter: Tensor) -> tuple[int, ...] | None:
    """None for a lazy parameter that has not yet been used."""
    return None if is_lazy(parameter) else tuple(parameter.shape)


def names_in(group: Mapping[str, Any], position: int) -> list[str]:
    """What to call each parameter of the group at this position."""
    names = group.get("param_names") or group.get("names") or ()
    if len(names) == len(group["params"]):
        return list(names)
    return [f"parameter {index} of group {position}" for index in range(len(group["params"]))]


def shares_in(group: Mapping[str, Any]) -> Sequence[float]:
    """What the group's rate is multiplied by for each parameter."""
    shares = group.get("lr_shares", ())
    return shares if len(shares) == len(group["params"]) else [1.0] * len(group["params"])


def members_of(groups: Sequence[Mapping[str, Any]], rule: Any = None) -> dict[Tensor, Member]:
    """Every parameter of these groups, as their plans and a kind of rule describe it."""
    members: dict[Tensor, Member] = {}
    for position, group in enumerate(groups):
        declared, shared = SLOTS | (rule.slots_of(group) if rule else {}), {}
        names = names_in(group, position)
        for parameter, name, saved in zip(group["params"], names, group["plans"], strict=True):
            plans = tuple(Plan(**fields) for fields in saved)
            if (kind := (shape_of(parameter), plans)) not in shared:
                passes = passes_for(parameter, plans, group)
                shared[kind] = passes, _slots(declared, kind[0], passes)
            members[parameter] = Member(parameter, name, len(members), *shared[kind])
    return members


def _slots(declared: Mapping[str, Slot], shape: Any, passes: Sequence[Pass]) -> dict[str, Any]:
    slots: dict[str, Any] = {}
    for name, slot in declared.items():
        if slot.shape is not None:
            slots |= {each.key(name, slot.per_side): (slot, slot.shape(each)) for each in passes}
        elif shape is not None:
            slots[name] = slot, slot.free_shape(shape) if slot.free_shape else shape
    return slots


def passes_of(group: Mapping[str, Any]) -> list[Pass]:
    """Each pass of each parameter of one group."""
    return [each for member in members_of([group]).values() for each in member.passes]

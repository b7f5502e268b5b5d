"""An optimizer's parameters, each with its plans and with the state that it may hold."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.parameter import is_lazy

from geobis.blocks.plan import STORED_FIELDS, Plan
from geobis.constraints.constraint import Constraint
from geobis.kernels import working_type
from geobis.manifolds.base import Manifold
from geobis.optim.options import constraint_of
from geobis.optim.planning.signs import tiled_matrices

if TYPE_CHECKING:
    from geobis.optim.rule import Rule

State = dict[str, Any]
States = Mapping[Tensor, State]


class Slot(NamedTuple):
    """Declares one tensor of a weight's state. The tensor is made when a step first asks for it.

    Saving, loading, checking, casting and resetting all work from this declaration.
    """

    #: Gives the shape of some real numbers, such as `each_row`. None means the weight's own shape.
    shape: Callable[[Manifold, Plan], tuple[int, ...]] | None = None
    #: What it is filled with, at first and by a reset.
    start: float = 0.0
    #: Under `side="both"`, each side keeps its own.
    per_side: bool = False
    #: A stored state is refused as damaged if it lacks this tensor, or if that has a negative
    #: entry.
    required: bool = False
    nonnegative: bool = False
    #: It has a number for each row of a table, and a reset of some rows starts theirs anew.
    by_row: bool = False
    #: For a Euclidean weight, in place of `shape`: gives the shape from the weight's own.
    free_shape: Callable[[tuple[int, ...]], tuple[int, ...]] | None = None
    #: It is a stack of matrices that start as the identity.
    identities: bool = False
    #: Its type, if that is not the type in which the weight is stepped.
    dtype: torch.dtype | None = None

    def fill_(self, tensor: Tensor) -> Tensor:
        """Give a tensor this slot's start."""
        tensor.fill_(self.start)
        if self.identities:
            tensor.diagonal(dim1=-2, dim2=-1).fill_(1)
        return tensor


def each_matrix(manifold: Manifold, plan: Plan) -> tuple[int, ...]:
    """A number for each matrix."""
    return (plan.layout.count,)


def each_row(manifold: Manifold, plan: Plan) -> tuple[int, ...]:
    """A number for each row of each matrix."""
    return plan.layout.oriented[:2]


def each_point(manifold: Manifold, plan: Plan) -> tuple[int, ...]:
    """A number for each row of a table, and otherwise for each matrix."""
    return each_row(manifold, plan) if manifold.rowwise else (plan.layout.count, 1)


def each_size(manifold: Manifold, plan: Plan) -> tuple[int, ...]:
    """As many numbers as `Bucket.gradient_sizes` gives."""
    count, rows, columns = plan.layout.oriented
    return count, manifold.size_count(rows, columns)


def each_tile(manifold: Manifold, plan: Plan) -> tuple[int, ...]:
    """Room for two symmetric matrices of a tile's size, for each tile."""
    return plan.tile_count, plan.tile_size + 1, plan.tile_size


#: What the step itself keeps, under any rule.
SLOTS = {
    "master": Slot(),
    "radius": Slot(each_point, nonnegative=True),
    "proxy_sizes": Slot(each_row, per_side=True, nonnegative=True),
}


@dataclass(frozen=True, eq=False)
class Weight:
    """One parameter of an optimizer, with all that its group says about it."""

    parameter: Tensor
    name: str
    #: Its position among all the optimizer's parameters. That seeds its random draws.
    position: int
    #: Its group's position, and the group itself.
    group: int
    options: Mapping[str, Any]
    #: What the group's rate is multiplied by for this weight.
    rate_share: float
    rule: "type[Rule] | None"
    #: Its plans, and the constraint that they serve. A Euclidean weight has neither.
    plans: tuple[Plan, ...]
    _constraint: Constraint | None
    #: For each key of a tensor that its state may hold: the declaration, and the shape.
    slots: Mapping[str, Slot]
    shapes: Mapping[str, tuple[int, ...]]

    @property
    def constraint(self) -> Constraint:
        assert self._constraint is not None
        return self._constraint

    def key(self, plan: Plan, name: str) -> str:
        """The key in its state of the slot with this name."""
        slot = self.slots[name]
        return name if slot.shape is None else plan.key(name, slot.per_side)

    def state_tensor(self, state: State, plan: Plan, name: str) -> Tensor:
        """A constrained weight's tensor for this slot, which is made if the state lacks it."""
        key = self.key(plan, name)
        if key not in state:
            if self.slots[key].shape is None:
                tensor = plan.zeros_like(self.parameter).to(self.type_of(key))
            else:
                device = self.parameter.device
                tensor = torch.empty(self.shapes[key], dtype=self.type_of(key), device=device)
            state[key] = self.slots[key].fill_(tensor)
        return state[key]

    def type_of(self, key: str) -> torch.dtype | None:
        """The type of this entry of its state. None for the step count, and for a user's entry."""
        if key not in self.slots:
            return None
        slot = self.slots[key]
        dtype = working_type(self.parameter.dtype)
        return slot.dtype or (dtype.to_real() if slot.shape or slot.free_shape else dtype)

    def restored(self, key: str, value: Any) -> Any:
        """A copy of one saved value, on the parameter's device and in the right type."""
        if not isinstance(value, Tensor):
            return list(value) if isinstance(value, list) else value
        return value.detach().to(self.parameter.device, self.type_of(key), copy=True)

    def bring_along(self, state: State) -> None:
        """Cast or move the state, if the parameter was cast or moved since the last step."""
        for key in state.keys() & self.slots.keys():
            tensor = state[key]
            fits = tensor.dtype == self.type_of(key) and tensor.device == self.parameter.device
            if not fits or tensor.is_inference():
                state[key] = self.restored(key, tensor)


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


def weights_of(
    groups: Sequence[Mapping[str, Any]], rule: "type[Rule] | None" = None
) -> dict[Tensor, Weight]:
    """Every parameter of these groups. Without a kind of rule, that rule's slots are left out."""
    weights: dict[Tensor, Weight] = {}
    for index, group in enumerate(groups):
        # Like parameters share one description, so that their plans are the same objects.
        descriptions = {}
        listed = group["params"], names_in(group, index), shares_in(group), group["plans"]
        for parameter, name, share, stored in zip(*listed, strict=True):
            kind = shape_of(parameter), tuple(tuple(fields.items()) for fields in stored)
            if kind not in descriptions:
                descriptions[kind] = _described(parameter, stored, group, rule)
            position = len(weights)
            weights[parameter] = Weight(
                parameter, name, position, index, group, share, rule, *descriptions[kind]
            )
    return weights


def plans_of(group: Mapping[str, Any]) -> list[Plan]:
    """The plans of all the parameters of one group."""
    return [plan for weight in weights_of([group]).values() for plan in weight.plans]


def _described(
    parameter: Tensor,
    stored: Sequence[Mapping[str, Any]],
    group: Mapping[str, Any],
    rule: "type[Rule] | None",
) -> tuple[tuple[Plan, ...], Constraint | None, dict[str, Slot], dict[str, Any]]:
    constraint = constraint_of(parameter, group) if stored else None
    plans = _plans(parameter, constraint, stored, group, rule) if constraint else ()
    slots, shapes = {}, {}
    whole = shape_of(parameter)
    for name, slot in (SLOTS | (rule.slots_of(group) if rule else {})).items():
        if slot.shape is None and whole is not None:
            slots[name] = slot
            shapes[name] = slot.free_shape(whole) if slot.free_shape else whole
        elif slot.shape is not None and constraint:
            for plan in plans:
                key = plan.key(name, slot.per_side)
                slots[key] = slot
                shapes[key] = slot.shape(constraint.manifold, plan)
    return plans, constraint, slots, shapes


def _plans(
    parameter: Tensor,
    constraint: Constraint,
    stored: Sequence[Mapping[str, Any]],
    group: Mapping[str, Any],
    rule: "type[Rule] | None",
) -> tuple[Plan, ...]:
    """The stored plans, which run through the sides of each part, with the fields they omit."""
    sides = len(stored) // len(constraint.layouts)
    tiled = tiled_matrices(parameter, group) if stored[0].get("tile_size") else None
    plans = []
    for position, fields in enumerate(stored):
        part, side = divmod(position, sides)
        plan = Plan(
            constraint.layouts[part]._replace(transposed=fields["transposed"]),
            **{name: fields[name] for name in STORED_FIELDS},
            tile_size=fields.get("tile_size", 0),
            tiled=tiled[part] if tiled else None,
            part=part,
            side=side,
            is_last_side=side == sides - 1,
            normalised=bool(rule and rule.normalised),
            signed=bool(rule and rule.signed),
        )
        plans.append(plan)
    return tuple(plans)

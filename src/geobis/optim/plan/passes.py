"""A constrained parameter, with its saved plans turned into what the step uses."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from torch import Tensor
from torch.nn.parameter import is_lazy

from geobis.geometry.base import Geometry
from geobis.geometry.constraints import locate
from geobis.geometry.layout import Layout
from geobis.optim.plan.choices import Plan

State = dict[str, Any]

SHAPED_LIKE_THE_WEIGHT = ("momentum", "master", "momentum_buffer", "exp_avg", "exp_avg_sq")
SIZES = ("pace", "gradient_rms", "gradient_rms_1", "proxy_sizes", "proxy_sizes_1")


@dataclass(frozen=True, eq=False)
class Pass:
    """One pass of the step over a weight. Only `side="both"` takes two.

    Like parameters of a group share the very same object, so it is quick to compare.
    """

    geometry: Geometry
    layout: Layout
    plan: Plan
    #: Its position among the weight's passes, and whether it ends them.
    side: int
    last: bool

    @property
    def block_count(self) -> int:
        """The number of blocks in each matrix."""
        return self.plan.split.count_blocks(*self.layout.oriented[1:])

    def key(self, name: str) -> str:
        """The state's key for something that each pass keeps for itself."""
        return f"{name}_{self.side}" if self.side else name


class Member(NamedTuple):
    """A parameter of the optimizer. A Euclidean one has no passes."""

    parameter: Tensor
    name: str
    #: Among all the optimizer's parameters. It names the parameter's random draws.
    position: int
    passes: tuple[Pass, ...]
    #: The shape of each tensor that its state may hold.
    state_shapes: Mapping[str, Any]


class Ready(NamedTuple):
    """A member that has passed the gate, with its gradient for this step."""

    parameter: Tensor
    name: str
    position: int
    passes: tuple[Pass, ...]
    state_shapes: Mapping[str, Any]
    gradient: Tensor
    #: It was cast up from half precision, and is off its manifold by that rounding.
    recast: bool


def shape_of(parameter: Tensor) -> tuple[int, ...] | None:
    """None for a lazy parameter that has not yet been used."""
    return None if is_lazy(parameter) else tuple(parameter.shape)


def names_in(group: Mapping[str, Any], position: int) -> list[str]:
    """What to call each parameter of the group at this position."""
    names = group.get("param_names") or group.get("names") or ()
    if len(names) == len(group["params"]):
        return list(names)
    return [f"parameter {index} of group {position}" for index in range(len(group["params"]))]


def members_of(groups: Sequence[Mapping[str, Any]]) -> dict[Tensor, Member]:
    """Every parameter of these groups, as their plans describe it."""
    members: dict[Tensor, Member] = {}
    for position, group in enumerate(groups):
        shared: dict[object, tuple[Pass, ...]] = {}
        names = names_in(group, position)
        for parameter, name, saved in zip(group["params"], names, group["plans"], strict=True):
            plans = tuple(Plan(**fields) for fields in saved)
            if (kind := (shape_of(parameter), plans)) not in shared:
                shared[kind] = _passes(parameter, plans, group)
            shapes = _state_shapes(kind[0], shared[kind])
            members[parameter] = Member(parameter, name, len(members), shared[kind], shapes)
    return members


def _state_shapes(shape: object, passes: Sequence[Pass]) -> dict[str, object]:
    shapes = dict.fromkeys(() if shape is None else SHAPED_LIKE_THE_WEIGHT, shape)
    for each in passes:
        count, rows, columns = each.layout.oriented
        shapes["pace"], shapes[each.key("proxy_sizes")] = (count,), (count, rows)
        shapes[each.key("gradient_rms")] = count, each.geometry.size_count(rows, columns)
    return shapes


def _passes(parameter: Tensor, plans: Sequence[Plan], group: Mapping[str, Any]) -> tuple[Pass, ...]:
    if not plans:
        return ()
    geometry, layout = locate(parameter, group)
    return tuple(
        Pass(geometry, layout._replace(transposed=plan.transposed), plan, side, plan is plans[-1])
        for side, plan in enumerate(plans)
    )


def passes_of(group: Mapping[str, Any]) -> list[Pass]:
    """Each pass of each parameter of one group."""
    return [each for member in members_of([group]).values() for each in member.passes]

"""A constrained parameter, with its saved plans turned into what the step uses."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

from torch import Tensor
from torch.nn.parameter import is_lazy

from geobis.designs.catalogue import DESIGNS
from geobis.geometry.base import Geometry
from geobis.geometry.constraints import Constraint
from geobis.geometry.layout import Layout
from geobis.kernels.operands import LARGEST_SMALL_CELL
from geobis.optim.plan.choices import Plan
from geobis.optim.plan.options import constraint_of

State = dict[str, Any]

SHAPED_LIKE_THE_WEIGHT = ("momentum", "master", "momentum_buffer", "exp_avg", "exp_avg_sq")
# The others have a real number for each matrix or row. Only a gain's momentum may be negative.
_OF_POINTS = ("radius", "gain_momentum", "gain_rms", "reset_step")
SMALL = ("pace", "gradient_rms", "gradient_rms_1", "proxy_sizes", "proxy_sizes_1", *_OF_POINTS)


def kind_of(key: object) -> str:
    """A state's key, without the part of the weight that it is for."""
    return str(key).partition("_part")[0]


@dataclass(frozen=True, eq=False)
class Pass:
    """One pass of the step over a weight. Each uneven part of a `split` takes its own, and
    `side="both"` takes two.

    Like parameters of a group share the very same object, so it is quick to compare.
    """

    constraint: Constraint
    layout: Layout
    plan: Plan
    #: The part of the weight that it steps, its place among that part's passes, and if it is last.
    part: int
    side: int
    last: bool

    @property
    def geometry(self) -> Geometry:
        return self.constraint.geometry

    @property
    def block_count(self) -> int:
        """The number of blocks in each matrix."""
        return self.plan.split.count_blocks(*self.layout.oriented[1:])

    @cached_property
    def turns_small_cells(self) -> bool:
        """Whether it is the default step, whose kernels take the matrices as they are stored."""
        plan = self.plan
        small = plan.retraction == "cayley" and plan.cell_size <= LARGEST_SMALL_CELL
        return small and plan.blocks == "givens" and DESIGNS[plan.design].batched

    def for_state(self, tensor: Tensor) -> Tensor:
        """Zeros for a momentum or a master, stored so that this pass need not copy them."""
        as_stored = self.layout._replace(transposed=False)
        return (as_stored if self.turns_small_cells else self.layout).zeros_like(tensor)

    def key(self, name: str) -> str:
        """The state's key for something that each pass keeps for itself."""
        return self.part_key(f"{name}_{self.side}" if self.side else name)

    def part_key(self, name: str) -> str:
        """The state's key for something that the passes over one part share."""
        return f"{name}_part{self.part}" if self.part else name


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
    #: PyTorch has seen no write to it since this optimizer's last.
    trusted: bool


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
        shapes[each.part_key("pace")], shapes[each.key("proxy_sizes")] = (count,), (count, rows)
        points = count, rows if each.geometry.rowwise else 1
        shapes |= dict.fromkeys(map(each.part_key, _OF_POINTS), points)
        shapes[each.key("gradient_rms")] = count, each.geometry.size_count(rows, columns)
    return shapes


def _passes(parameter: Tensor, plans: Sequence[Plan], group: Mapping[str, Any]) -> tuple[Pass, ...]:
    if not plans:
        return ()
    constraint = constraint_of(parameter, group)
    sides = len(plans) // len(constraint.layouts)
    passes = []
    for position, plan in enumerate(plans):
        part, side = divmod(position, sides)
        layout = constraint.layouts[part]._replace(transposed=plan.transposed)
        passes.append(Pass(constraint, layout, plan, part, side, side == sides - 1))
    return tuple(passes)


def passes_of(group: Mapping[str, Any]) -> list[Pass]:
    """Each pass of each parameter of one group."""
    return [each for member in members_of([group]).values() for each in member.passes]

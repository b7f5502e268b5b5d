"""A constrained parameter, with its saved plans turned into what the step uses."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from torch import Tensor

from geobis.designs.catalogue import DESIGNS
from geobis.geometry.base import Geometry
from geobis.geometry.constraints import Constraint
from geobis.geometry.layout import Layout
from geobis.kernels.operands import LARGEST_SMALL_CELL
from geobis.optim.binding.options import constraint_of
from geobis.optim.binding.plans import Plan
from geobis.optim.binding.signs import tiled_matrices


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
    #: If the plan has tiles: the matrices that are cut into them. `layout` has those flattened.
    matrices: Layout | None

    @cached_property
    def geometry(self) -> Geometry:
        return self.constraint.geometry

    @property
    def block_count(self) -> int:
        """The number of blocks in each matrix."""
        return self.plan.split.count_blocks(*self.layout.oriented[1:])

    @cached_property
    def tile_count(self) -> int:
        """The number of tiles in all its matrices."""
        if self.matrices is None:
            return 0
        count, rows, columns = self.matrices[:3]
        return count * -(-rows // self.plan.tile_size) * -(-columns // self.plan.tile_size)

    @cached_property
    def turns_small_cells(self) -> bool:
        """Whether it is the default step, whose kernels take the matrices as they are stored."""
        plan = self.plan
        small = plan.retraction == "cayley" and plan.cell_size <= LARGEST_SMALL_CELL
        return small and plan.blocks == "givens" and DESIGNS[plan.design].batched

    def is_replayable(self, signed: bool) -> bool:
        """Whether it has the same launches at each step, for any number of weights, and no wait."""
        return self.turns_small_cells or (signed and self.geometry.rowwise)

    def for_state(self, tensor: Tensor) -> Tensor:
        """Zeros for a momentum or a master, stored so that this pass need not copy them."""
        as_stored = self.layout._replace(transposed=False)
        return (as_stored if self.turns_small_cells else self.layout).zeros_like(tensor)

    def takes_shards(self, rule: Any) -> bool:
        """Whether it is that step with nothing before it, and so takes a weight in pieces."""
        # A raw direction on a long matrix takes the product XᵀG, which is as large as a shard.
        raw = not (rule.normalised or rule.signed) and self.layout.rows != self.layout.columns
        return self.turns_small_cells and not (raw and self.geometry.drifts)

    def key(self, name: str, per_side: bool = False) -> str:
        """The state's key for something of this part of the weight, or of this very pass."""
        name = f"{name}_{self.side}" if self.side and per_side else name
        return f"{name}_part{self.part}" if self.part else name


def passes_for(
    parameter: Tensor, plans: Sequence[Plan], group: Mapping[str, Any]
) -> tuple[Pass, ...]:
    """A pass for each of a parameter's plans."""
    if not plans:
        return ()
    constraint = constraint_of(parameter, group)
    sides = len(plans) // len(constraint.layouts)
    tiled, passes = tiled_matrices(parameter, group) if plans[0].tile_size else [], []
    for position, plan in enumerate(plans):
        part, side = divmod(position, sides)
        layout = constraint.layouts[part]._replace(transposed=plan.transposed)
        matrices = tiled[part] if tiled else None
        passes.append(Pass(constraint, layout, plan, part, side, side == sides - 1, matrices))
    return tuple(passes)

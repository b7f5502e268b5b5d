"""How one view of a weight is stepped, with no option left at "auto"."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from torch import Tensor

from geobis.designs.catalogue import DESIGNS
from geobis.kernels.operands import LARGEST_SMALL_CELL
from geobis.kernels.pairs import pair_count
from geobis.layout import Layout

# A checkpoint holds these, so a run goes on as it began when the defaults change.
STORED_FIELDS = (
    "design",
    "blocks",
    "block_size",
    "retraction",
    "budget",
    "floor",
    "cell_size",
    "proxy",
    "correction_interval",
)


def block_count(kind: str, block_size: int, shape: Sequence[int]) -> int:
    """The number of blocks of this kind in one matrix of a stack, or of whole ones in the stack."""
    matrices, rows, columns = shape
    if kind == "whole":
        return matrices
    if kind == "givens":
        return pair_count(rows)
    if kind == "matchings":
        return rows - 1 + rows % 2 if rows > 1 else 0
    length = columns if kind == "columns" else rows
    return math.ceil(length / block_size)


def budget_count(kind: str, layout: Layout) -> int:
    """Each matrix has a budget of its own, unless the blocks are whole matrices."""
    return 1 if kind == "whole" else layout.count


@dataclass(frozen=True, eq=False)
class Plan:
    """The layout, the design and the other choices for stepping a weight.

    Most weights have one plan. Each uneven part of a `split` has its own, and so has each side
    under `side="both"`. Like weights of a group share the same `Plan` objects, which compare by
    identity.
    """

    #: The matrices that are stepped. If the layout transposes them, the fields below refer to the
    #: transposed matrices.
    layout: Layout
    #: These six are the options of the same names.
    blocks: str
    retraction: str
    design: str = "dense"
    block_size: int = 1
    cell_size: int = 1
    budget: int | float | str = 1.0
    #: The least probability of a block. None means the default floor for proxy scores.
    floor: float | None = 0.0
    #: Whether blocks are scored by proxy.
    proxy: bool = False
    #: The steps between two corrections of the rounding drift, or 0 for none.
    correction_interval: int = 0

    #: For a fixed norm under Muon: the side of a tile, and the matrices that are cut into tiles.
    tile_size: int = 0
    tiled: Layout | None = None

    #: Which part of the weight this is, which of that part's sides, and whether that side is the
    #: last.
    part: int = 0
    side: int = 0
    is_last_side: bool = True
    #: Copies of the rule's attributes `normalised` and `signed`.
    normalised: bool = False
    signed: bool = False

    def stored(self) -> dict[str, Any]:
        """The plan as it stands in its group's `"plans"`."""
        fields = {"transposed": self.layout.transposed}
        fields |= {name: getattr(self, name) for name in STORED_FIELDS}
        # Distributed checkpointing asks a stored plan for each key here, and older plans have no
        # `tile_size`.
        return fields | {"tile_size": self.tile_size} if self.tile_size else fields

    @cached_property
    def block_count(self) -> int:
        """The number of blocks that a budget is spent on."""
        return block_count(self.blocks, self.block_size, self.layout.oriented)

    @property
    def budget_count(self) -> int:
        """How many times a step spends the budget."""
        return budget_count(self.blocks, self.layout)

    @cached_property
    def tile_count(self) -> int:
        """The number of tiles in all the matrices."""
        if self.tiled is None:
            return 0
        down = math.ceil(self.tiled.rows / self.tile_size)
        across = math.ceil(self.tiled.columns / self.tile_size)
        return self.tiled.count * down * across

    @cached_property
    def turns_small_cells(self) -> bool:
        """Whether this is the default step, which the fused cell kernel takes."""
        small = self.retraction == "cayley" and self.cell_size <= LARGEST_SMALL_CELL
        return small and self.blocks == "givens" and DESIGNS[self.design].batched

    @property
    def is_replayable(self) -> bool:
        """Whether a GPU gets the same launches at each step, and the host never waits for it."""
        return self.turns_small_cells or (self.signed and self.blocks == "factors")

    def key(self, name: str, per_side: bool = False) -> str:
        """The key under which a weight's state keeps something for this part, or for this side."""
        if self.side and per_side:
            name = f"{name}_{self.side}"
        return f"{name}_part{self.part}" if self.part else name

    def zeros_like(self, parameter: Tensor) -> Tensor:
        """Zeros for a momentum or a master, stored so that this step need not transpose them."""
        layout = self.layout._replace(transposed=False) if self.turns_small_cells else self.layout
        return layout.zeros_like(parameter)

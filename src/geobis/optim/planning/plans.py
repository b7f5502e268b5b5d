"""From a group's options and a parameter's shape to a plan with no "auto" left in it.

Plans are saved with the optimizer's state, so a checkpoint outlives a change of these defaults.
"""

from collections.abc import Mapping
from typing import Any

from torch import Tensor

from geobis.blocks.givens import PAIR_BLOCKS
from geobis.blocks.plan import STORED_FIELDS, Plan, block_count, budget_count
from geobis.blocks.projected import PROJECTED_BLOCKS
from geobis.designs.budgets import cell_size_for, check_floor, count_blocks
from geobis.designs.catalogue import DESIGNS, check_limit
from geobis.designs.partitions import slides_cell_size
from geobis.kernels.pairs import pair_count
from geobis.kernels.rotations import ANGLES
from geobis.layout import Layout
from geobis.manifolds.base import Manifold
from geobis.optim.options import constraint_of, optional_options
from geobis.optim.planning.limits import check_arrays, check_pairs, most_pairs
from geobis.optim.planning.signs import (
    SIGNED_CELL_SIZE,
    TILE_SIZE,
    check_signed,
    signed_design,
    tile_cell_size,
    tile_side,
    tiled_matrices,
)

# Up to this many rows, or this few orthonormal vectors, the dense step is too cheap to sample.
LARGEST_DENSE = 128
WIDEST_THIN = 64
CELL_SIZE = 32
# Up to this many entries a step is mostly overhead, so cells of twice the size come nearly free.
SMALL_MATRIX = 256 * 512
# Shares of the blocks drawn under budget="auto".
SHARES = {"givens": 0.02, "matchings": 0.05} | dict.fromkeys(
    ("rows", "columns", "factors", "whole"), 0.25
)
# Proxy scores keep this part of the budget for uniform sampling, unless a floor is given.
PROXY_FLOOR = 0.1
SHORTEST_CORRECTION_INTERVAL = 64

_OTHER_AXIS = {"rows": "columns", "columns": "rows"}


def check_plan(fields: Mapping[str, Any]) -> None:
    """Raise a `TypeError` or a `KeyError` unless a stored plan could have been made here."""
    is_complete = {"transposed", *STORED_FIELDS} == fields.keys() - {"tile_size"}
    is_known = (
        fields["design"] in DESIGNS
        and fields["blocks"] in SHARES
        and fields["retraction"] in ANGLES
    )
    sizes = [fields["block_size"], fields["cell_size"]]
    sizes += [fields["correction_interval"] + 1, fields.get("tile_size", 0) + 1]
    if not (is_complete and is_known and all(isinstance(size, int) and size > 0 for size in sizes)):
        raise TypeError(f"{fields} is no plan")


def make_plans(parameter: Tensor, group: Mapping[str, Any], signed: bool) -> list[Plan]:
    """A plan for each part and side that is stepped, or a `ValueError` that names the fault."""
    manifold, layouts, _ = constraint_of(parameter, group)
    if group["side"] != "input" and group["manifold"] != "isospectral":
        raise ValueError("side is for manifold='isospectral'. Set it on those groups only.")
    for option in ("grow_to", "tile_size", "half_state"):
        if option in optional_options(group) and not signed:
            raise ValueError(f"{option} is for Muon. Leave it out.")
    if group["manifold"] == "grassmann" and any(each.rows == each.columns for each in layouts):
        raise ValueError(
            "a square matrix spans the whole space, so manifold='grassmann' could not move it. "
            "Use manifold='orthogonal'."
        )
    _check_choices(manifold, group)
    if signed and (matrices := tiled_matrices(parameter, group)):
        plans = [_tiled_plan(manifold, each, group) for each in matrices]
    else:
        turned = [side for each in layouts for side in manifold.sides(each)]
        plans = [_plan(manifold, each, group, signed) for each in turned]
    if parameter.is_complex() and manifold.rowwise:
        if signed:
            raise ValueError("Muon takes no complex sphere. Give this parameter to geobis.Adam.")
    elif parameter.is_complex() and not all(DESIGNS[plan.design].batched for plan in plans):
        raise ValueError("a complex matrix takes design='dense', 'partition' or 'matching'.")
    return plans


def _check_choices(manifold: Manifold, group: Mapping[str, Any]) -> None:
    for option, allowed in (("retraction", manifold.retractions), ("blocks", manifold.block_kinds)):
        if group[option] not in ("auto", *allowed):
            raise ValueError(
                f"{option}={group[option]!r} does not fit manifold={group['manifold']!r}. "
                f"Use one of {['auto', *allowed]}."
            )


def _tiled_plan(manifold: Manifold, matrices: Layout, group: Mapping[str, Any]) -> Plan:
    """The plan for a fixed norm under Muon. Its cells are those that correct the whiteners."""
    check_signed(manifold, group)
    design = "partition" if group["design"] == "auto" else group["design"]
    _check_combination(manifold, design, group, signed=True)
    limit = optional_options(group).get("tile_size", TILE_SIZE)
    side = tile_side(min(matrices.rows, matrices.columns), limit)
    cell_size = side if design == "dense" else tile_cell_size(side)
    if design == "matching" or group["cell_size"] is not None or group["budget"] != "auto":
        # A cell that is asked for may be as long as the matrix. It is cut down to the tile.
        rows = max(side, 2) if group["cell_size"] in (None, "r*") else max(matrices[1:3])
        cell_size = min(_choose_cell_size(design, rows, rows, group, signed=True), side)
    retraction = "polar" if group["retraction"] == "auto" else group["retraction"]
    return Plan(matrices, "factors", retraction, design, cell_size=cell_size, tile_size=side)


def _plan(manifold: Manifold, layout: Layout, group: Mapping[str, Any], signed: bool) -> Plan:
    _, rows, columns = layout.oriented
    design = _choose_design(manifold, rows, columns, group)
    if signed:
        check_signed(manifold, group)
        if manifold.rowwise:
            design = signed_design(rows, columns, group)
    if manifold.block_kinds == ("whole",):
        _check_whole(layout, design, group)
    _check_combination(manifold, design, group, signed)
    if rows == 1 and (DESIGNS[design].partitions or not manifold.rowwise):
        # A single row has no pair to sample.
        design = "dense"
    blocks = _choose_blocks(manifold, layout, design, group)
    retraction = group["retraction"]
    if retraction == "auto":
        # Most of a long matrix's step is spent on thin products. QR takes two, and Cayley four.
        long = blocks in PROJECTED_BLOCKS and rows > max(columns, LARGEST_DENSE)
        retraction = "qr" if long else manifold.retractions[0]
    count = block_count(blocks, group["block_size"], layout.oriented)

    budget: int | float | str = 1.0
    cell_size = rows
    if DESIGNS[design].partitions:
        cell_size = _choose_cell_size(design, rows, columns, group, signed)
    elif design != "dense":
        budget = _choose_budget(design, blocks, layout, count, group)
    if blocks in PAIR_BLOCKS and (design == "dense" or DESIGNS[design].partitions):
        check_arrays(layout, cell_size, f"design={design!r} with cells of {cell_size} rows")
    proxy = group["scores"] == "proxy" and design != "dense"
    floor = group["floor"] if proxy else group["floor"] or 0.0

    interval = 0
    if manifold.drifts:
        # A correction costs one product of the full size. The cheaper the steps, the more of them
        # pass between corrections.
        cheap = blocks in PAIR_BLOCKS and (proxy or not DESIGNS[design].scored)
        reach = cell_size if DESIGNS[design].partitions or design == "dense" else CELL_SIZE
        interval = CELL_SIZE * columns // max(reach, CELL_SIZE // 2) if cheap else 0
        interval = max(interval, SHORTEST_CORRECTION_INTERVAL)
    return Plan(
        layout,
        blocks,
        retraction,
        design,
        block_size=group["block_size"],
        cell_size=cell_size,
        budget=budget,
        floor=floor,
        proxy=proxy,
        correction_interval=interval,
    )


def _check_whole(layout: Layout, design: str, group: Mapping[str, Any]) -> None:
    name = group["manifold"]
    if design != "dense" and layout.count == 1:
        raise ValueError(
            f"manifold={name!r} draws whole matrices from a stack, so a single one takes only "
            "design='dense'. Leave design, budget and the other options of sampling out."
        )
    if group["block_size"] > 1:
        raise ValueError(f"a block of manifold={name!r} is one matrix. Leave block_size out.")


def _choose_design(manifold: Manifold, rows: int, columns: int, group: Mapping[str, Any]) -> str:
    if group["design"] != "auto":
        return group["design"]
    pairs = "givens" in manifold.block_kinds
    if group["cell_size"] is not None:
        return "partition"
    if (
        group["scores"] == "proxy"
        or group["floor"]
        or group["share_budget"]
        or group["budget"] == "scheduled"
        or group["blocks"] not in ("auto", "givens")
        or group["block_size"] > 1
    ):
        return "bernoulli"
    if group["budget"] != "auto":
        return "partition" if pairs else "bernoulli"
    # Only a manifold with row blocks has a dense step that works on the shorter side.
    thin = "rows" in manifold.block_kinds and columns <= WIDEST_THIN
    return "partition" if pairs and rows > LARGEST_DENSE and not thin else "dense"


def _check_combination(
    manifold: Manifold, design: str, group: Mapping[str, Any], signed: bool
) -> None:
    chosen = DESIGNS[design]
    drawing = chosen.takes_budget and not chosen.partitions
    filled = [name for name, other in DESIGNS.items() if other.water_filled]
    sampled = [*filled, "uniform"]
    sized = ["partition", "weighted-partition"]
    for option, given, fits, designs in (
        ("budget", group["budget"] != "auto", chosen.takes_budget, sampled + sized),
        ("budget", group["budget"] == "scheduled", chosen.water_filled, filled),
        ("cell_size", group["cell_size"] is not None, design in sized, sized),
        ("scores", group["scores"] == "proxy", chosen.water_filled, filled),
        ("floor", group["floor"], chosen.water_filled, filled),
        ("share_budget", group["share_budget"], chosen.water_filled, filled),
        ("block_size", group["block_size"] > 1, drawing, sampled),
        ("blocks", group["blocks"] not in ("auto", "givens"), drawing, sampled),
    ):
        if given and not fits:
            raise ValueError(
                f"{option}={group[option]!r} does not fit design={design!r}. "
                f"Leave {option} out, or use a design in {designs}."
            )
    has_cells = "givens" in manifold.block_kinds or (signed and manifold.rowwise)
    if chosen.partitions and not has_cells:
        raise ValueError(
            f"design={design!r} rotates rows into each other, which does not fit "
            f"manifold={group['manifold']!r}. Use 'dense' or a design in {sampled}."
        )


def _choose_blocks(
    manifold: Manifold, layout: Layout, design: str, group: Mapping[str, Any]
) -> str:
    _, rows, columns = layout.oriented
    kinds = manifold.block_kinds
    proxy = group["scores"] == "proxy"
    # A matrix is thin if a rows×rows array would dwarf it.
    thin = rows > max(256, 4 * columns)
    if design == "dense":
        # All blocks sum to the same step, so take the cheapest form. A square matrix is rotated
        # whole, unless the retraction is QR. That factorises X + U for a tangent U, and is no
        # rotation.
        projected = rows > columns or group["retraction"] == "qr"
        return "columns" if projected and "columns" in kinds else kinds[0]
    blocks = group["blocks"]
    if blocks != "auto":
        blocks = _OTHER_AXIS.get(blocks, blocks) if layout.transposed else blocks
    elif DESIGNS[design].partitions or proxy or not {"givens", "rows"} <= set(kinds):
        blocks = kinds[0]
    else:
        blocks = "rows" if thin or group["block_size"] > 1 else "givens"

    if blocks in PAIR_BLOCKS and thin and (DESIGNS[design].scored or blocks == "matchings"):
        raise ValueError(
            f"scoring the pairs of a {layout.rows}×{layout.columns} matrix takes a {rows}×{rows} "
            "array. Use design='partition' or 'uniform'; or, on manifold='orthogonal', "
            "blocks='rows' or 'columns' with exact scores."
        )
    if blocks in PAIR_BLOCKS and group["block_size"] > 1:
        raise ValueError(f"block_size groups rows or columns, not {blocks}. Leave it out.")
    if blocks not in PAIR_BLOCKS and proxy:
        raise ValueError(
            "scores='proxy' is for blocks='givens' or 'matchings'. "
            "Other blocks have cheap exact scores: leave it out."
        )
    return blocks


def _choose_cell_size(
    design: str, rows: int, columns: int, group: Mapping[str, Any], signed: bool
) -> int:
    if group["cell_size"] is None:
        if group["budget"] != "auto":
            return cell_size_for(count_blocks(group["budget"], pair_count(rows)), rows)
        size = 2 * CELL_SIZE if rows * columns <= SMALL_MATRIX else CELL_SIZE
        size = SIGNED_CELL_SIZE if signed else size
        return 2 if design == "matching" else min(size, max(2, -(-rows // 2)))
    if group["budget"] != "auto":
        raise ValueError("cell_size stands in place of budget. Give one of the two.")
    if group["cell_size"] == "r*":
        return slides_cell_size(rows)
    if group["cell_size"] > rows:
        raise ValueError(
            f"cell_size={group['cell_size']} is more than the {rows} rows to split. "
            f"Give 2 to {rows}."
        )
    return group["cell_size"]


def _choose_budget(
    design: str, blocks: str, layout: Layout, count: int, group: Mapping[str, Any]
) -> int | float | str:
    budget = group["budget"]
    floor = group["floor"]
    limit = DESIGNS[design].limit
    copies = budget_count(blocks, layout)
    if budget == "auto":
        budget = count_blocks(SHARES[blocks], count)
        if blocks == "givens":
            # Fewer pairs than rows would leave rows idle.
            budget = max(min(budget, most_pairs(layout) // 8), min(layout.oriented[1], count))
        if limit is not None:
            budget = max(1, min(budget, limit // copies // len(group["params"])))
    drawn = count if budget == "scheduled" else count_blocks(budget, count)
    if blocks == "givens" and budget != "scheduled":
        check_pairs(layout, drawn)
    check_limit(design, copies * (1 if budget == "scheduled" else drawn))
    if floor is not None and not check_floor(floor, drawn, count) and group["scores"] == "proxy":
        raise ValueError(
            "floor=0 would never draw a block whose proxy score is zero, which biases the step. "
            "Give a positive floor, or leave it out."
        )
    return budget

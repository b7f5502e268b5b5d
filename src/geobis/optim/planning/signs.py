"""What a rule that follows a matrix sign asks of a plan: whole matrices, cells, or tiles."""

import math
from collections.abc import Mapping
from typing import Any

from torch import Tensor

from geobis.constraints.views import unflattened, views_of
from geobis.layout import Layout
from geobis.manifolds.base import Manifold
from geobis.manifolds.fixed_norm import FixedNorm
from geobis.optim.options import DEFAULTS, constraint_of, view_of

# Up to this many rows or columns, the sign of a whole matrix costs about what its cells' would.
LARGEST_DENSE = 128
# A sign loses more on small cells than an unbiased step does.
SIGNED_CELL_SIZE = 64
# Larger tiles save steps, but with tiles of side t a step costs about 8t operations for each entry.
TILE_SIZE = 1024
CELLS_IN_A_TILE = 4
_DESIGNS = ("auto", "dense", "partition", "matching")
_FOR_SAMPLED_BLOCKS = (
    "blocks",
    "share_budget",
    "costs",
    "block_size",
    "scores",
    "floor",
    "statistics",
)


def check_signed(manifold: Manifold, group: Mapping[str, Any]) -> None:
    """Refuse what has no meaning for a sign."""
    if not manifold.takes_signs:
        raise ValueError(
            f"Muon follows a sign, for which manifold={group['manifold']!r} has no step. "
            "Give this parameter to geobis.Adam."
        )
    if group["design"] not in _DESIGNS:
        raise ValueError(f"Muon takes no design={group['design']!r}. Use one of {list(_DESIGNS)}.")
    for option in _FOR_SAMPLED_BLOCKS:
        if group[option] not in (DEFAULTS[option], "givens"):
            raise ValueError(
                f"{option}={group[option]!r} is for an unbiased sample of blocks, and Muon follows "
                "a sign. Leave it out."
            )
    if group["manifold"] == "grassmann" and (group["cell_size"] or group["budget"] != "auto"):
        raise ValueError("Muon steps a subspace densely. Leave cell_size and budget out.")


def signed_design(rows: int, columns: int, group: Mapping[str, Any]) -> str:
    """Muon's design for a table, in which each row is a point on the sphere."""
    if group["design"] != "auto":
        return group["design"]
    sized = group["cell_size"] is not None or group["budget"] != "auto"
    return "partition" if sized or min(rows, columns) > LARGEST_DENSE else "dense"


def tiled_matrices(parameter: Tensor, group: Mapping[str, Any]) -> list[Layout]:
    """The matrices of fixed norm in each part of a weight. Empty for any other constraint.

    A sphere whose rows are whole matrices, as with `shape=(1, -1)`, is a fixed norm too.
    """
    if group["manifold"] == "fixed-norm":
        return views_of(parameter.shape, view_of(group), FixedNorm())
    if group["manifold"] != "sphere":
        return []
    tables = constraint_of(parameter, group).layouts
    found = [unflattened(table, parameter.shape) for table in tables]
    # If some parts of a split are matrices, a part with a single row counts as a matrix too.
    return [one or table for one, table in zip(found, tables, strict=True)] if any(found) else []


def tile_side(short_side: int, limit: int = TILE_SIZE) -> int:
    """The side of the fewest equal tiles, none beyond the limit, that span the short side."""
    tiles = math.ceil(short_side / limit)
    return math.ceil(short_side / tiles)


def tile_cell_size(side: int) -> int:
    """The rows in each cell of a tile's whitener."""
    return max(side // CELLS_IN_A_TILE, min(side, 2))

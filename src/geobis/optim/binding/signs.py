"""What a rule that follows a matrix sign asks of a plan: whole matrices, or cells of their rows."""

from collections.abc import Mapping
from typing import Any

from geobis.geometry.base import Geometry
from geobis.optim.binding.options import DEFAULTS

# Up to this many rows or columns, the sign of a whole matrix costs about what its cells' would.
LARGEST_DENSE = 128
# A sign loses more on small cells than an unbiased step does.
SIGNED_CELL_SIZE = 64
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


def check_signed(geometry: Geometry, group: Mapping[str, Any]) -> None:
    """Refuse what has no meaning for a sign."""
    if not geometry.takes_signs:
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
    """The design for a table, or for a matrix of fixed norm."""
    if group["design"] != "auto":
        return group["design"]
    sized = group["cell_size"] is not None or group["budget"] != "auto"
    return "partition" if sized or min(rows, columns) > LARGEST_DENSE else "dense"

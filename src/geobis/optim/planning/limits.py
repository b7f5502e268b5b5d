"""Limits that keep a step's memory in proportion to its weight. A step beyond them is refused."""

from geobis.layout import Layout

# An array over pairs of rows may have this many entries, or this many times the matrix's.
SMALL_ARRAY = 8192**2
LARGEST_MULTIPLE = 16
# A drawn pair takes about as much memory as this many entries.
PAIR_ENTRIES = 16


def room_for(layout: Layout) -> int:
    """The most entries that an array may have in the step of one of these matrices."""
    return max(SMALL_ARRAY, LARGEST_MULTIPLE * layout.rows * layout.columns)


def most_pairs(layout: Layout) -> int:
    """The most Givens blocks that may be drawn for one matrix."""
    return room_for(layout) // PAIR_ENTRIES


def check_pairs(layout: Layout, drawn: int) -> None:
    """Refuse a list of drawn pairs that would dwarf the matrix."""
    if drawn > most_pairs(layout):
        raise ValueError(
            f"budget asks for {drawn} pairs of a {layout.rows}×{layout.columns} matrix, and the "
            f"limit is {most_pairs(layout)}. Lower budget, or use design='partition'."
        )


def check_arrays(layout: Layout, partners: int, cause: str) -> None:
    """Refuse an array with this many entries for each rotated row, if it would dwarf the matrix."""
    rows = layout.oriented[1]
    if rows * partners > room_for(layout):
        raise ValueError(
            f"{cause} takes {rows}×{partners} arrays for a {layout.rows}×{layout.columns} matrix. "
            f"The limit is 8192² entries, or {LARGEST_MULTIPLE} times the matrix's. Use "
            "design='partition' with small cells, and no statistics."
        )

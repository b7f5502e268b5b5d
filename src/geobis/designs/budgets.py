"""Reading a budget and a floor, as users give them."""

from numbers import Integral, Real


def count_blocks(budget: object, blocks: int) -> int:
    """The number of blocks that an int (a count) or a float (a share) stands for."""
    if isinstance(budget, Integral) and not isinstance(budget, bool):
        if not 1 <= int(budget) <= blocks:
            raise ValueError(
                f"budget={budget} is impossible with {blocks} blocks. "
                f"Give an int from 1 to {blocks}, or a float in (0, 1] for a share of them."
            )
        return int(budget)
    if isinstance(budget, Real) and not isinstance(budget, bool) and 0 < float(budget) <= 1:
        return max(1, round(float(budget) * blocks))
    raise ValueError(
        f"budget={budget!r} is not a budget. "
        "Give an int for a number of blocks, or a float in (0, 1] for a share of them."
    )


def check_floor(floor: object, budget: int, blocks: int) -> float:
    """The floor as a float, if every block can have that probability within the budget."""
    if not isinstance(floor, Real) or isinstance(floor, bool) or not 0 <= float(floor) <= 1:
        raise ValueError(f"floor={floor!r} is not a probability. Give a number from 0 to 1.")
    if float(floor) * blocks > budget * (1 + 1e-12):
        raise ValueError(
            f"floor={floor} spends {float(floor) * blocks:g} on {blocks} blocks, more than the "
            f"budget of {budget}. Lower floor to at most {budget / blocks:.3g}, or raise budget."
        )
    return float(floor)


def cell_size_for(budget: int, rows: int) -> int:
    """The cell size s whose d(s − 1)/2 pairs come nearest to the budget."""
    return max(2, min(rows, round(1 + 2 * budget / rows)))

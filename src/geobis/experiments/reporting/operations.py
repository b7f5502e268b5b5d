"""The slides' table of operations in one step on a d×d matrix, for the steps as implemented."""

import time
from collections.abc import Callable
from statistics import median
from typing import Any

import torch

import geobis
from geobis.designs import slides_cell_size
from geobis.experiments.reporting.tables import markdown_table
from geobis.kernels.operands import LARGEST_SMALL_CELL

# The slides give the first two. Their counts for the exact step imply the others.
SLIDES_SIZES = [200, 400, 100, 626]
PERIODS = (20, 10, 8, 5, 4)
UNIT = 10_000
REPEATS = 30


def step_operations(size: int, cell_size: int) -> float:
    """For each of d/s cells: G·Xᵀ (2s²d), Cayley's map, and its product with X (2s²d).

    The exact step has one cell. The map is a Gauss–Jordan inverse (2s³) for a small cell, and an
    LU solve (8s³/3) for a large one. A single large cell is solved against X itself, so that only
    the factorisation (2s³/3) is extra.
    """
    solve = 2 if cell_size <= LARGEST_SMALL_CELL else 2 / 3 if cell_size == size else 8 / 3
    return 4 * size**2 * cell_size + solve * size * cell_size**2


def reorthogonalized_operations(size: int, period: int) -> float:
    """A free step, and a share of the projection: an SVD (about 21d³) and one product."""
    return 2 * size**2 + 23 * size**3 / period


def operations_table(sizes: list[int]) -> str:
    columns = [_column(size) for size in sizes]
    lines = [[method, *(column[method] for column in columns)] for method in columns[0]]
    table = markdown_table(["Step", *(f"d = {size}" for size in sizes)], lines)
    return (
        f"{table}\n\nOperations in units of {UNIT:,}, and the median time of a `geobis.SGD` step."
    )


def _column(size: int) -> dict[str, str]:
    cell_size = slides_cell_size(size)
    steps = {
        "exact": (step_operations(size, size), _time_step(size, design="dense")),
        "stochastic, s = 2": (step_operations(size, 2), _time_step(size, design="matching")),
        "stochastic, s = r*": (
            step_operations(size, cell_size),
            _time_step(size, design="partition", cell_size=cell_size),
        ),
    }
    free = _time_step(size, manifold="euclidean")
    start = _start(size)
    drifted = start + 1e-3 * torch.randn_like(start)
    projection = _time(lambda: geobis.project_(drifted.clone()))
    for period in PERIODS:
        count = reorthogonalized_operations(size, period)
        steps[f"re-orthogonalised, p = {period}"] = (count, free + projection / period)
    return {
        method: f"{count / UNIT:,.0f} in {seconds * 1e3:.2f} ms"
        for method, (count, seconds) in steps.items()
    }


def _start(size: int) -> torch.Tensor:
    return torch.nn.init.orthogonal_(torch.empty(size, size))


def _time_step(size: int, **options: Any) -> float:
    weight = torch.nn.Parameter(_start(size))
    weight.grad = torch.randn_like(weight)
    return _time(geobis.SGD([weight], lr=1e-4, **options).step)


def _time(action: Callable[[], object]) -> float:
    times = []
    for _ in range(REPEATS):
        started = time.perf_counter()
        action()
        times.append(time.perf_counter() - started)
    # The median ignores a first call that compiles.
    return median(times)

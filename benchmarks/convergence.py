"""Steps to the optimum of problems with no noise: the dense design against geoopt."""

import math
from collections.abc import Callable
from functools import partial
from pathlib import Path
from statistics import median
from typing import Any

import geoopt
import torch
from torch import Tensor, nn

import geobis
from benchmarks.page import figure, publish, table
from benchmarks.racing import TUNING_SEEDS

TOLERANCE = 1e-8
MOST_STEPS = 3000
SEEDS = range(5)
RATES = [2.0**rung for rung in range(-3, 3)]
# A start, the loss's gradient, and how far a point's loss is above the least.
Problem = tuple[Tensor, Callable[[Tensor], Tensor], Callable[[Tensor], Tensor]]


def _start(rows: int, columns: int) -> Tensor:
    return torch.linalg.qr(torch.randn(rows, columns, dtype=torch.float64)).Q.contiguous()


def _trace(rows: int, columns: int, ordered: bool) -> Problem:
    """−tr(XᵀAXN). With N = I that is PCA, and with distinct weights Brockett's problem."""
    start, data = _start(rows, columns), torch.randn(rows, rows, dtype=torch.float64)
    matrix = data @ data.T / rows
    weights = torch.arange(columns, 0, -1).double() / columns if ordered else torch.ones(columns)
    best = (torch.linalg.eigvalsh(matrix).flip(0)[:columns] * weights).sum()
    return (
        start,
        lambda point: -2 * (matrix @ point) * weights,
        lambda point: best - (point * (matrix @ point) * weights).sum(),
    )


def _procrustes(rows: int, columns: int) -> Problem:
    start, target = _start(rows, columns), torch.randn(rows, columns).double() / rows**0.5
    if rows == columns and (start.T @ target).det() < 0:
        # No path on the manifold leads to the other determinant.
        target[0] *= -1
    best = torch.linalg.svdvals(target).sum()
    return start, lambda _: -target, lambda point: best - (point * target).sum()


PROBLEMS = {
    "PCA, 20×4": partial(_trace, 20, 4, False),
    "PCA, 100×5": partial(_trace, 100, 5, False),
    "Procrustes, 20×20": partial(_procrustes, 20, 20),
    "Procrustes, 30×8": partial(_procrustes, 30, 8),
    "Brockett, 20×4": partial(_trace, 20, 4, True),
    "Brockett, 8×8": partial(_trace, 8, 8, True),
    "Brockett, 12×12": partial(_trace, 12, 12, True),
}


def _ours(rule: str, start: Tensor, rate: float) -> Any:
    weights = [nn.Parameter(start)]
    if rule == "momentum":
        return geobis.SGD(weights, rate, 0.9, design="dense")
    # geoopt's rate is the size of the whole step, and ours of one entry's.
    return geobis.Adam(weights, rate / start.numel() ** 0.5, design="dense")


def _geoopt(rule: str, start: Tensor, rate: float) -> Any:
    weights = [geoopt.ManifoldParameter(start, manifold=geoopt.EuclideanStiefel())]
    if rule == "momentum":
        return geoopt.optim.RiemannianSGD(weights, rate, momentum=0.9)
    return geoopt.optim.RiemannianAdam(weights, rate)


def steps(problem: str, rule: str, build: Any, rate: float, seed: int) -> float:
    """Until the loss is within the tolerance of the least. Infinite if it never is."""
    torch.manual_seed(seed)
    start, gradient, excess = PROBLEMS[problem]()
    optimizer = build(rule, start, rate)
    (weight,) = optimizer.param_groups[0]["params"]
    for step in range(MOST_STEPS):
        point = torch.Tensor(weight.data)
        if excess(point) < TOLERANCE:
            return step
        weight.grad = gradient(point)
        optimizer.step()
    return math.inf


def _row(problem: str, rule: str) -> list[str]:
    cells, medians, converged = [], [], []
    for build in (_ours, _geoopt):
        run = partial(steps, problem, rule, build)
        tried = {rate: [run(rate, seed) for seed in TUNING_SEEDS] for rate in RATES}
        # The best rate may lie on the edge of stability, and fail on other seeds. Try the next.
        for best in sorted(tried, key=lambda rate: max(tried[rate])):
            if (found := median(run(best, seed) for seed in SEEDS)) < math.inf:
                break
        medians.append(found)
        cells.append(f"{medians[-1]:g} at {best:g}")
        converged.append([count < math.inf for counts in tried.values() for count in counts])
    both = sum(ours and theirs for ours, theirs in zip(*converged, strict=True))
    counts = f"{both} of {sum(converged[1])}", str(sum(converged[0]) - both)
    return [problem, rule, *cells, figure(medians[0] / medians[1]) + "×", *counts]


def main(data_dir: Path | None) -> None:
    rows = []
    for problem in PROBLEMS:
        for rule in ("momentum", "Adam"):
            rows.append(_row(problem, rule))
            print(rows[-1], flush=True)
    header = ["Problem", "Rule", "geobis: steps at rate", "geoopt", "Ratio"]
    publish("convergence", table([*header, "We converge where it does", "And it does not"], rows))

"""`geobis.LBFGS` against pymanopt's solvers, each at its defaults, on problems with no noise."""

import math
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from statistics import median
from typing import Any, NamedTuple

import pymanopt
import torch
from threadpoolctl import threadpool_limits
from torch import Tensor, nn

import geobis
from benchmarks.page import figure, publish, table

TOLERANCE = 1e-10
SEEDS = range(5)
# One seed of this takes longer than all the others.
LARGE = "Eigenvectors, 2000×20"
Loss = Callable[[Tensor], Tensor]


class Problem(NamedTuple):
    start: Tensor
    loss: Loss
    #: None where it has no closed form.
    least: float | None = None
    manifold: str = "orthogonal"


def _noise(*shape: int) -> Tensor:
    return torch.randn(shape, dtype=torch.float64)


def _procrustes(size: int) -> Problem:
    inputs, start = _noise(2 * size, size) / size**0.5, geobis.project_(_noise(size, size))
    targets = inputs @ geobis.project_(_noise(size, size)) + _noise(2 * size, size) / size
    if (start.T @ inputs.T @ targets).det() < 0:
        # No path on the manifold leads to the other determinant.
        start[0] *= -1

    def loss(point: Tensor) -> Tensor:
        return (inputs @ point - targets).square().sum()

    return Problem(start, loss, float(loss(geobis.project_(inputs.T @ targets))))


def _eigenvectors(rows: int, columns: int) -> Problem:
    matrix = (matrix := _noise(rows, rows)).add(matrix.T) / (2 * rows) ** 0.5
    least = -float(torch.linalg.eigvalsh(matrix)[-columns:].sum())
    start = geobis.project_(_noise(rows, columns))
    return Problem(start, lambda point: -(point * (matrix @ point)).sum(), least, "grassmann")


def _joint_diagonalisation(size: int) -> Problem:
    basis, noise = geobis.project_(_noise(size, size)), _noise(10, size, size) / 50
    matrices = basis * _noise(10, 1, size) @ basis.T + noise + noise.mT
    start = geobis.project_(_noise(size, size))
    return Problem(start, lambda point: -(point * (matrices @ point)).sum(1).square().sum())


def _orbitals(rows: int, columns: int) -> Problem:
    """A Kohn–Sham energy in one dimension: kinetic, plus the repulsion of the density."""
    neighbours = torch.ones(rows - 1, dtype=torch.float64).diag(1)
    laplacian = 2 * torch.eye(rows) - neighbours - neighbours.T
    repulsion = laplacian.inverse()

    def loss(point: Tensor) -> Tensor:
        density = point.square().sum(1)
        return (point * (laplacian @ point)).sum() / 2 + density @ repulsion @ density / 4

    return Problem(geobis.project_(_noise(rows, columns)), loss, None, "grassmann")


PROBLEMS = {
    "Procrustes, 20×20": partial(_procrustes, 20),
    "Eigenvectors, 100×5": partial(_eigenvectors, 100, 5),
    "Joint diagonalisation, 12×12": partial(_joint_diagonalisation, 12),
    "Orbitals, 100×4": partial(_orbitals, 100, 4),
    LARGE: partial(_eigenvectors, 2000, 20),
}


def _ours(problem: Problem, loss: Loss) -> None:
    point = nn.Parameter(problem.start.clone())

    def closure() -> Tensor:
        (value := loss(point)).backward()
        return value

    geobis.LBFGS([point], manifold=problem.manifold).step(closure)


def _theirs(kind: Any, problem: Problem, loss: Loss) -> None:
    kinds = {"orthogonal": pymanopt.manifolds.Stiefel, "grassmann": pymanopt.manifolds.Grassmann}
    manifold = kinds[problem.manifold](*problem.start.shape)
    cost = pymanopt.function.pytorch(manifold)(lambda point: loss(point))
    solver = kind(verbosity=0, min_gradient_norm=1e-8)
    solver.run(pymanopt.Problem(manifold, cost), initial_point=problem.start.numpy())


SOLVERS = {
    "LBFGS": _ours,
    "Conjugate gradients": partial(_theirs, pymanopt.optimizers.ConjugateGradient),
    "Trust regions": partial(_theirs, pymanopt.optimizers.TrustRegions),
}


class Reached(Exception):
    """Ends a solver's run."""


def _least(problem: Problem) -> float:
    """The lowest loss that any solver ever sees."""
    seen = []

    def loss(point: Tensor) -> Tensor:
        seen.append((value := problem.loss(point)).item())
        return value

    for solver in SOLVERS.values():
        solver(problem, loss)
    return min(seen)


def cost(solver: Any, problem: Problem, least: float) -> tuple[float, float]:
    """Evaluations and seconds to the tolerance. A loss with no derivative is not counted."""
    evaluations, begin = 0, time.perf_counter()

    def loss(point: Tensor) -> Tensor:
        nonlocal evaluations
        evaluations += point.requires_grad
        if (value := problem.loss(point)) < least + TOLERANCE:
            raise Reached
        return value

    with suppress(Reached):
        solver(problem, loss)
        return math.inf, math.inf
    return evaluations, time.perf_counter() - begin


# With more, NumPy's threads and PyTorch's spin against each other, which cripples pymanopt.
@threadpool_limits.wrap(1)
def main(_: Path | None) -> None:
    rows = []
    for name, build in PROBLEMS.items():
        runs = []
        for seed in SEEDS[:1] if name == LARGE else SEEDS:
            torch.manual_seed(seed)
            problem = build()
            least = _least(problem) if problem.least is None else problem.least
            runs.append([cost(solver, problem, least) for solver in SOLVERS.values()])
            print(name, runs[-1], flush=True)
        medians = [list(map(median, zip(*own, strict=True))) for own in zip(*runs, strict=True)]
        (_, seconds), *others = medians
        rows.append([name, *(f"{each:g}" for each, _ in medians), figure(1e3 * seconds)])
        rows[-1].append(figure(seconds / min(each for _, each in others)) + "×")
    publish("solvers", table(["Evaluations", *SOLVERS, "LBFGS, ms", "Over their quicker"], rows))

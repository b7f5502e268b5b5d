"""`geobis.LBFGS` on published problems: max-cut relaxations and pose graphs; and its memory."""

import math
import time
from contextlib import suppress
from pathlib import Path
from statistics import median
from typing import Any

import numpy as np
import pymanopt
import torch
from threadpoolctl import threadpool_limits
from torch import Tensor
from torch.profiler import profile

import geobis
from benchmarks.page import figure, publish, table
from benchmarks.racing import RACE_SEEDS
from benchmarks.solvers import Reached
from examples import max_cut, pose_graph

OPTIMA = {"mcp500-1": 598.1485, "maxG11": 629.1648, "maxG32": 1567.640}
TOLERANCE = 1e-6


class Counted:
    """A sparse matrix that counts its products."""

    def __init__(self, matrix: Any) -> None:
        self.matrix, self.products = matrix, 0

    def __rmul__(self, factor: float) -> "Counted":
        self.matrix = factor * self.matrix
        return self

    def __matmul__(self, rows: np.ndarray) -> np.ndarray:
        self.products += 1
        return self.matrix @ rows


def _ours(costs: Counted, start: Tensor, target: float) -> None:
    def callback(result: Any) -> None:
        if -result.loss >= target:
            raise Reached

    max_cut.solve(costs, start, callback=callback)


def _theirs(kind: Any) -> Any:
    def solve(costs: Counted, start: Tensor, target: float) -> None:
        manifold, slopes, last = pymanopt.manifolds.Oblique(*start.T.shape), -2 * costs, [None] * 2
        function = pymanopt.function.numpy(manifold)

        def gradient(point: np.ndarray) -> np.ndarray:
            # As on our side, one product serves the loss and the gradient.
            if point is not last[0]:
                last[:] = point, (slopes @ point.T).T
            return last[1]

        def loss(point: np.ndarray) -> float:
            if -(value := np.vdot(gradient(point).T, point.T) / 2) >= target:
                raise Reached
            return value

        derivatives = {
            "euclidean_gradient": function(gradient),
            "euclidean_hessian": function(lambda point, tangent: (slopes @ tangent.T).T),
        }
        solver = kind(verbosity=0, max_iterations=10**5, max_cost_evaluations=10**6)
        problem = pymanopt.Problem(manifold, function(loss), **derivatives)
        solver.run(problem, initial_point=start.numpy().T)

    return solve


SOLVERS = {
    "LBFGS": _ours,
    "Conjugate gradients": _theirs(pymanopt.optimizers.ConjugateGradient),
    "Trust regions": _theirs(pymanopt.optimizers.TrustRegions),
}


def _cost(solver: Any, costs: Any, start: Tensor, optimum: float) -> tuple[float, float]:
    counted, begin = Counted(costs), time.perf_counter()
    with suppress(Reached):
        solver(counted, start, optimum * (1 - TOLERANCE))
        return math.inf, math.inf
    return counted.products, time.perf_counter() - begin


def _cut(name: str, data_dir: Path) -> list[str]:
    costs, runs = max_cut.read_costs(data_dir / "sdplib" / f"{name}.dat-s"), []
    for seed in RACE_SEEDS:
        torch.manual_seed(seed)
        start = max_cut.random_start(costs.shape[0])
        runs.append([_cost(solver, costs, start, OPTIMA[name]) for solver in SOLVERS.values()])
    medians = [list(map(median, zip(*own, strict=True))) for own in zip(*runs, strict=True)]
    ours, *theirs = (seconds for _, seconds in medians)
    cells = (f"{figure(seconds)} ({products})" for products, seconds in medians)
    return [f"`{name}`", *cells, figure(ours / min(theirs)) + "×"]


def _poses(name: str, data_dir: Path) -> list[str]:
    graph, cells = pose_graph.read_graph(data_dir / "pose-graphs" / f"{name}.g2o"), []
    for preconditioned in (True, False):
        begin, found = time.perf_counter(), pose_graph.solve(graph, preconditioned)
        cells += f"{found['end']:.6g}", found["evaluations"], figure(time.perf_counter() - begin)
    return [f"`{name}`", *cells]


def _copies(history_size: int) -> str:
    """The most memory that a step holds at once, the gradient's included."""
    rows = torch.nn.Parameter(geobis.project_(torch.randn(2000, 64).double(), "sphere"))
    weights = torch.rand_like(rows)
    optimizer = geobis.LBFGS([rows], 30, history_size=history_size, manifold="sphere")

    def closure() -> Tensor:
        rows.grad = weights * rows.detach()
        return rows.grad.flatten() @ rows.detach().flatten() / 2

    with profile(profile_memory=True) as run:
        optimizer.step(closure)
    events = (each for each in run.profiler.kineto_results.events() if each.name() == "[memory]")
    changes = [each.nbytes() for each in sorted(events, key=lambda each: each.start_ns())]
    return f"{np.cumsum(changes).max() / rows.nbytes:.1f}"


@threadpool_limits.wrap(1)
def main(data_dir: Path | None) -> None:
    if data_dir is None:
        raise SystemExit("Give --data-dir a folder with sdplib and pose-graphs.")
    memory = table(["`history_size`", 5, 20], [["Peak memory, in copies", _copies(5), _copies(20)]])
    header = ["Seconds (products)", *SOLVERS, "Over their quicker"]
    cuts = table(header, (_cut(name, data_dir) for name in OPTIMA))
    header = ["Pose graph", "Preconditioned: cost", "Evaluations", "Seconds"]
    header += "Plain: cost", "Evaluations", "Seconds"
    poses = table(header, (_poses(name, data_dir) for name in ("sphere2500", "parking-garage")))
    publish("records", cuts, poses, memory)

"""The curved, positive-definite, fixed-rank and complex manifolds: a step's time, and drift."""

from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import geoopt
import torch
from torch import Tensor, nn

import geobis
from benchmarks.page import figure, publish, table
from benchmarks.timing import Step, milliseconds

DRIFT_STEPS, TOUCHED_ROWS = 100_000, 1024


class Case(NamedTuple):
    name: str
    shape: tuple[int, ...]
    options: dict[str, Any]
    peer: Callable[[], Any] | None
    dtype: torch.dtype = torch.float32
    sparse: bool = False

    def start(self) -> Tensor:
        noise = torch.randn(self.shape, dtype=self.dtype) / (2 * self.shape[-1] ** 0.5)
        if self.options["manifold"] == "spd":
            noise = noise @ noise.mT + torch.eye(self.shape[-1])
        return geobis.project_(noise, shape=self.shape, **self.options)


_TABLE, _SPD, _ROTATION = (50_000, 64), {"manifold": "spd"}, {"manifold": "rotation"}
_BALL, _SHEET = ({"manifold": name, "curvature": 0.5} for name in ("poincare", "lorentz"))
_TABLES = [
    Case("Poincaré, curvature −0.5", _TABLE, _BALL, lambda: geoopt.PoincareBall(0.5)),
    Case("Lorentz, curvature −0.5", _TABLE, _SHEET, lambda: geoopt.Lorentz(2.0)),
    Case("Complex sphere", _TABLE, {"manifold": "sphere"}, geoopt.Sphere, torch.complex64),
]
_OTHERS = [
    Case("SPD", (256, 256), _SPD, geoopt.SymmetricPositiveDefinite),
    Case("SPD", (1000, 8, 8), _SPD, geoopt.SymmetricPositiveDefinite),
    Case("Rotation", (256, 256), _ROTATION, geoopt.EuclideanStiefel),
    Case("Rotation", (1_000_000, 3, 3), _ROTATION, geoopt.EuclideanStiefel),
    Case("Rank 4", (1024, 1024), {"manifold": "fixed-rank", "rank": 4}, None),
]
CASES = [*_TABLES, *(case._replace(sparse=True) for case in _TABLES), *_OTHERS]
RULES = {"SGD": ("SGD", {}), "Momentum": ("SGD", {"momentum": 0.9}), "Adam": ("Adam", {})}


def _stepper(optimizer: Any, sparse: bool) -> Step:
    (weight,) = optimizer.param_groups[0]["params"]
    gradient = torch.randn(weight.shape, dtype=weight.dtype) / 100
    if sparse:
        rows = torch.randperm(len(weight))[:TOUCHED_ROWS]
        gradient = torch.zeros_like(gradient).index_copy_(0, rows, gradient[rows]).to_sparse(1)

    def step() -> None:
        # geoopt writes into a gradient, so both sides get it afresh.
        weight.grad = gradient.clone()
        optimizer.step()

    return step


def _row(case: Case) -> list[str]:
    start, cells = case.start(), []
    for kind, options in RULES.values():
        weights = [nn.Parameter(start.clone())]
        sides = [getattr(geobis, kind)(weights, 1e-4, shape=case.shape, **options, **case.options)]
        if case.peer:
            # geoopt has no complex sphere, and gets the real one of twice the length.
            real = torch.view_as_real(start).flatten(1) if start.is_complex() else start
            weights = [geoopt.ManifoldParameter(real.clone(), manifold=case.peer())]
            name = f"{'Sparse' * case.sparse}Riemannian{kind}"
            sides.append(getattr(geoopt.optim, name)(weights, 1e-4, **options))
        steps = {at: _stepper(side, case.sparse) for at, side in enumerate(sides)}
        ours, *theirs = milliseconds(steps, 0.15).values()
        cells.append(figure(ours) + "".join(f" ({figure(each / ours)}×)" for each in theirs))
    return [case.name + ", sparse" * case.sparse, "×".join(map(str, case.shape)), *cells]


def step_times(_: Path | None) -> None:
    publish("manifold-steps", table(["Manifold", "Shape", *RULES], map(_row, CASES)))


def drift(_: Path | None) -> None:
    """Adam, on noise and a pull back to the start. One optimizer holds all the manifolds."""
    cases = {case.name: case._replace(shape=(16, 16)) for case in CASES}.values()
    starts = [case.start() for case in cases]
    weights = [nn.Parameter(start.clone()) for start in starts]
    groups = [{"params": [w], **case.options} for w, case in zip(weights, cases, strict=True)]
    optimizer = geobis.Adam(groups, lr=1e-2)
    for _step in range(DRIFT_STEPS):
        for weight, start in zip(weights, starts, strict=True):
            weight.grad = torch.randn_like(start) + weight.detach() - start
        optimizer.step()
    errors = [geobis.constraint_error(w, **c.options) for w, c in zip(weights, cases, strict=True)]
    rows = [["Constraint error", *(f"{error:.0e}" if error else "0" for error in errors)]]
    publish("manifold-drift", table(["", *(case.name for case in cases)], rows))

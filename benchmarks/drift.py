"""The constraint error over 100,000 float32 steps, and what holding it costs."""

import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any
from unittest.mock import patch

import geoopt
import torch
from torch import nn

import geobis
from benchmarks.page import publish, table
from geobis.designs.catalogue import DESIGNS
from geobis.manifolds.orthogonal import Orthogonal

STEPS = 100_000
# Small matrices have the largest entries, and so the largest rounding errors.
SIZE = 16
# A batch of two matrices takes the tiny and the large steps side by side.
STEP_SIZES = (1e-6, 0.3)
# Each gives an optimizer with a rate of 1, and a function that reads the orthogonal matrices.
Build = Callable[[nn.Parameter], tuple[torch.optim.Optimizer, Callable[[], torch.Tensor]]]


def _options(design: str) -> dict[str, Any]:
    return {"design": design, **({"budget": 1} if design == "dpp" else {})}


def _ours(design: str, weight: nn.Parameter) -> Any:
    return geobis.SGD([weight], 1.0, shape=weight.shape, **_options(design)), lambda: weight


def _geoopt(canonical: bool, weight: nn.Parameter) -> Any:
    held = geoopt.ManifoldParameter(weight.data, manifold=geoopt.Stiefel(canonical=canonical))
    return geoopt.optim.RiemannianSGD([held], 1.0), lambda: held


def _parametrisation(weight: nn.Parameter) -> Any:
    layer = nn.Module()
    layer.weight = weight
    nn.utils.parametrizations.orthogonal(layer)
    return torch.optim.SGD(layer.parameters(), 1.0), lambda: layer.weight


def worst_errors(build: Build, size: int) -> list[float]:
    """The largest errors seen under random gradients, at intervals out of step with corrections."""
    torch.manual_seed(0)
    optimizer, matrices = build(
        nn.Parameter(torch.linalg.qr(torch.randn(2, size, size)).Q.contiguous())
    )
    (parameter,), errors = optimizer.param_groups[0]["params"], []
    gradients = torch.randn(101, 2, size, size) * torch.tensor(STEP_SIZES)[:, None, None]
    for step, chosen in enumerate(torch.randint(101, (STEPS,)).tolist(), 1):
        parameter.grad = gradients[chosen].clone()
        optimizer.step()
        if step % 97 == 0 or step == STEPS:
            errors.append(
                [geobis.constraint_error(one.double()) for one in torch.Tensor(matrices().data)]
            )
    return torch.tensor(errors).amax(0).tolist()


def main(data_dir: Path | None) -> None:
    builders: dict[str, tuple[Build, int]] = {
        f"`{name}`": (partial(_ours, name), SIZE) for name in DESIGNS
    }
    builders |= {
        "the default, at d = 160": (partial(_ours, "auto"), 160),
        "geoopt, canonical Stiefel (its default)": (partial(_geoopt, True), SIZE),
        "geoopt, Euclidean Stiefel (QR)": (partial(_geoopt, False), SIZE),
        "PyTorch's parametrisation": (_parametrisation, SIZE),
    }
    rows = []
    for name, (build, size) in builders.items():
        rows.append([name, *(f"{error:.1e}" for error in worst_errors(build, size))])
        print(rows[-1], flush=True)
    publish("drift", table(["Largest error", *(f"steps of {size:g}" for size in STEP_SIZES)], rows))


def _correction_share(design: str, size: int) -> float:
    weight = nn.Parameter(geobis.project_(torch.randn(size, size)))
    optimizer = geobis.Adam([weight], **_options(design))
    weight.grad = torch.randn(size, size)
    optimizer.step()
    correct, spent = Orthogonal.correct, []

    def timed(manifold: Orthogonal, *arguments: Any) -> None:
        begin = time.perf_counter()
        correct(manifold, *arguments)
        spent.append(time.perf_counter() - begin)

    with patch.object(Orthogonal, "correct", timed):
        begin = time.perf_counter()
        while time.perf_counter() - begin < 0.5:
            for _ in range(optimizer.param_groups[0]["plans"][0][0]["correction_interval"]):
                optimizer.step()
        return sum(spent) / (time.perf_counter() - begin)


def correction_cost(data_dir: Path | None) -> None:
    sizes = (SIZE, 256, 1024)
    rows = [
        [f"`{name}`", *(f"{_correction_share(name, size):.1%}" for size in sizes)]
        for name in DESIGNS
    ]
    publish(
        "correction",
        table(["The correction's share of the time", *(f"d = {size}" for size in sizes)], rows),
    )

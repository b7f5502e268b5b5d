"""The cost of one optimizer step: time, memory and start-up."""

import subprocess
import sys
from functools import partial
from pathlib import Path
from statistics import median
from typing import Any

import geoopt
import matplotlib.pyplot as plt
import torch
from torch import nn

import geobis
from benchmarks.models import model_table
from benchmarks.page import DOCS, figure, publish, table
from benchmarks.timing import correction_each, milliseconds, stepper

SIZES = (128, 512, 2048)


def _geoopt(kind: Any, canonical: bool, weights: list[nn.Parameter]) -> torch.optim.Optimizer:
    manifold = geoopt.Stiefel(canonical=canonical)
    return kind(
        [geoopt.ManifoldParameter(weight.data, manifold=manifold) for weight in weights], lr=1e-3
    )


def by_size(device: str) -> dict[str, list[float]]:
    builders = {
        "geobis.Adam": geobis.Adam,
        "fused Adam": partial(torch.optim.Adam, fused=True),
        "default Adam": torch.optim.Adam,
        "geoopt RiemannianAdam": partial(_geoopt, geoopt.optim.RiemannianAdam, False),
    }
    curves: dict[str, list[float]] = {name: [] for name in builders}
    for size in SIZES:
        steps = {
            name: stepper(build, (size, size), device=device) for name, build in builders.items()
        }
        times = milliseconds(steps, 0.4, device)
        if size > 1024:
            # The bursts are too short to meet a correction at these sizes.
            times["geobis.Adam"] += correction_each(steps["geobis.Adam"], device)
        for name, value in times.items():
            curves[name].append(value)
    return curves


def _size_table(curves: dict[str, list[float]]) -> str:
    ours, fused, default, peer = curves.values()
    rows = [
        [size, *(figure(curve[i]) for curve in curves.values())]
        + [
            figure(ratio) + "×"
            for ratio in (ours[i] / fused[i], ours[i] / default[i], peer[i] / ours[i])
        ]
        for i, size in enumerate(SIZES)
    ]
    ratios = ["geobis / fused", "geobis / default", "geoopt / geobis"]
    return table(["d (times in ms)", *curves, *ratios], rows)


def _sampled_table(device: str) -> str:
    left, right = torch.randn(2, 1024, 1024, device=device)
    variants: dict[str, dict[str, Any]] = {
        "`bernoulli`, 1%": {"design": "bernoulli", "budget": 0.01},
        "`bernoulli`, 1%, proxy scores": {"design": "bernoulli", "budget": 0.01, "scores": "proxy"},
        "`uniform`, 1%": {"design": "uniform", "budget": 0.01},
        "`pivotal`, 1%": {"design": "pivotal", "budget": 0.01},
        "`sampford`, 1024 blocks": {"design": "sampford", "budget": 1024},
        "`dpp`, 16 blocks": {"design": "dpp", "budget": 16},
        "`weighted-partition`": {"design": "weighted-partition"},
        "`partition`": {"design": "partition"},
        "`matching`": {"design": "matching"},
        "`dense`": {"design": "dense"},
    }
    rows = []
    for name, options in variants.items():
        step = stepper(partial(geobis.Adam, **options), (1024, 1024), device=device)
        cost, product = milliseconds({name: step, "": lambda: left @ right}, 0.2, device).values()
        cost += correction_each(step, device)
        rows.append([name, figure(cost), figure(cost / product)])
    return table(["Adam step at d = 1024", "ms", "Products"], rows)


def _dense_table() -> str:
    rows = []
    for shape in [(64, 64), (1024, 1024), (4096, 64), (4096, 16, 16)]:
        row = ["×".join(map(str, shape))]
        for ours, theirs in (
            (geobis.Adam, geoopt.optim.RiemannianAdam),
            (geobis.SGD, geoopt.optim.RiemannianSGD),
        ):
            builders = {
                "ours": partial(ours, design="dense", shape=shape),
                "qr": partial(_geoopt, theirs, False),
            }
            # geoopt's canonical Stiefel manifold solves a d×d system, hopeless for a thin matrix.
            if shape[-2] == shape[-1]:
                builders["cayley"] = partial(_geoopt, theirs, True)
            own, *peers = milliseconds(
                {name: stepper(build, shape) for name, build in builders.items()}
            ).values()
            row += [figure(own), figure(min(peers)), figure(min(peers) / own) + "×"]
        rows.append(row)
    return table(
        [
            "Dense step (ms)",
            "geobis Adam",
            "geoopt",
            "Faster by",
            "geobis SGD",
            "geoopt",
            "Faster by",
        ],
        rows,
    )


def _tables_table() -> str:
    rows = []
    for manifold in ("sphere", "lorentz", "poincare"):
        steps = {}
        for build in (
            partial(geobis.Adam, manifold=manifold),
            partial(torch.optim.Adam, fused=True),
        ):
            weight = nn.Parameter(geobis.project_(torch.randn(1_000_000, 32) / 20, manifold))
            weight.grad = torch.randn_like(weight)
            steps[str(build)] = build([weight], lr=1e-4).step
        ours, fused = milliseconds(steps, 1.0).values()
        rows.append([manifold, figure(ours), figure(fused), figure(ours / fused) + "×"])
    return table(["Dense step on 1,000,000×32 (ms)", "geobis.Adam", "fused Adam", "Ratio"], rows)


_FRESH_PROCESS = """
import statistics, time, timeit, torch
begin = time.perf_counter()
import geobis
imported = time.perf_counter() - begin

def kilobytes(field):
    return int(open("/proc/self/status").read().split(field + ":")[1].split()[0])

def build(size):
    weight = torch.nn.Parameter(torch.eye(size))
    weight.grad = torch.randn(size, size)
    return weight, geobis.Adam([weight])

weight, optimizer = build(1024)
begin = time.perf_counter()
optimizer.step()
first = time.perf_counter() - begin

def seconds(step):
    return timeit.timeit(step, number=200)

plain = torch.optim.Adam([build(1024)[0]])
ratio = statistics.median(seconds(optimizer.step) / seconds(plain.step) for _ in range(3))

weight, optimizer = build(4096)
optimizer.step()
state = sum(torch.as_tensor(value).nbytes for value in optimizer.state[weight].values())
# The next step also corrects the drift, which takes the most memory.
(plan,) = optimizer.param_groups[0]["plans"][0]
optimizer.state[weight]["step"] = plan["correction_interval"] - 1
open("/proc/self/clear_refs", "w").write("5")
before = kilobytes("VmRSS")
optimizer.step()
extra = 1024 * (kilobytes("VmHWM") - before)
print(imported, first, ratio, state / weight.nbytes, extra / weight.nbytes)
"""


def _start_up_table() -> str:
    outputs = [
        subprocess.check_output([sys.executable, "-c", _FRESH_PROCESS]).split() for _ in range(3)
    ]
    labels = [
        "`import geobis` after `torch` (s)",
        "First step at d = 1024, on a warm compile cache (s)",
        "Later steps at d = 1024, over default Adam's",
        "Optimizer state at d = 4096, in copies of the weight (Adam: 2)",
        "Peak extra memory of a step at d = 4096, in copies of the weight",
    ]
    values = [figure(median(map(float, column))) for column in zip(*outputs, strict=True)]
    return table(["In a fresh process", ""], zip(labels, values, strict=True))


def main(data_dir: Path | None) -> None:
    curves = by_size("cpu")
    publish(
        "steps",
        _size_table(curves),
        _sampled_table("cpu"),
        _dense_table(),
        _tables_table(),
        _start_up_table(),
    )
    _, axes = plt.subplots(figsize=(6, 4), layout="constrained")
    for name, curve in curves.items():
        axes.loglog(
            SIZES, curve, marker="o", label=name, linewidth=3 if name == "geobis.Adam" else 1.3
        )
    axes.set_xticks(SIZES, map(str, SIZES))
    axes.set(xlabel="d", ylabel="Step time (ms)", title="One step on a d×d weight")
    axes.minorticks_off()
    axes.legend(frameon=False)
    plt.savefig(DOCS / "images" / "steps.png", dpi=110)


def on_gpu(data_dir: Path | None) -> None:
    if not torch.cuda.is_available():
        raise SystemExit("The gpu benchmark needs a CUDA device.")
    tables = _size_table(by_size("cuda")), model_table("cuda"), _sampled_table("cuda")
    publish("gpu", *tables, device="cuda")

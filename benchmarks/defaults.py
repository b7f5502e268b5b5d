"""The default design against the others, on problems of several kinds."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

import geobis
from benchmarks.mnist import run_task
from benchmarks.page import figure, publish, table
from benchmarks.racing import Run, Side, race, run_until
from geobis.experiments.settings import MLP, Copy
from geobis.experiments.supervised.data import load_images

# These races last under a second, so one hiccup of the machine would decide them.
REPEATS = 3
DESIGNS: dict[str, dict[str, Any]] = {
    "default": {},
    "dense": {"design": "dense"},
    "cells of 16": {"cell_size": 16},
    "cells of 64": {"cell_size": 64},
    "bernoulli": {"design": "bernoulli"},
}


def _command_task(
    kind: Any, keys: Any, options: Any, data_dir: Path | None, lr: float, seed: int, most: int
) -> Run:
    return run_task(
        kind(lr=lr, seed=seed, steps=most, evaluate_every=10, **keys), data_dir, **options
    )


def _classifier(
    widths: list[int], options: Any, data_dir: Path | None, lr: float, seed: int, most: int
) -> Run:
    """Orthogonal layers of these widths, then a free readout, to 96% on MNIST."""
    images = load_images("mnist", data_dir)
    torch.manual_seed(seed)
    pairs = zip([784, *widths], widths, strict=False)
    layers = [part for pair in pairs for part in (nn.Linear(*pair), nn.ReLU())]
    model = nn.Sequential(nn.Flatten(), nn.Sequential(*layers), nn.Linear(widths[-1], 10))
    optimizer = geobis.Adam(geobis.param_groups(model, orthogonal="1.*.weight"), lr, **options)

    def loss() -> Tensor:
        chosen = torch.randint(len(images.training), (128,))
        logits = model(images.training.index_select(0, chosen))
        return nn.functional.cross_entropy(logits, images.training_labels[chosen])

    def done() -> bool:
        return (
            model(images.validation).argmax(1) == images.validation_labels
        ).float().mean() >= 0.96

    return run_until(optimizer, loss, done, most, 10)


def _pca(options: Any, data_dir: Path | None, lr: float, seed: int, most: int) -> Run:
    """16 directions of MNIST from minibatches, to 98% of the most variance that 16 can hold."""
    data = load_images("mnist", data_dir).training.flatten(1)[:10_000]
    covariance = data.T @ data
    best = torch.linalg.eigvalsh(covariance)[-16:].sum()
    torch.manual_seed(seed)
    basis = nn.Parameter(geobis.project_(torch.randn(784, 16)))
    return run_until(
        geobis.Adam([basis], lr, **options),
        lambda: -(data.index_select(0, torch.randint(len(data), (128,))) @ basis).square().mean(),
        lambda: bool((basis * (covariance @ basis)).sum() >= 0.98 * best),
        most,
        2,
    )


def _procrustes(
    size: int, options: Any, data_dir: Path | None, lr: float, seed: int, most: int
) -> Run:
    """A noise-free rotation, to a thousandth of the first loss."""
    torch.manual_seed(seed)
    noise = torch.randn(size, size) / size**0.5
    target, weight = ((noise - noise.T) / 2).matrix_exp(), nn.Parameter(torch.eye(size))

    def loss() -> Tensor:
        return (weight - target).square().sum()

    goal = 1e-3 * loss().item()
    return run_until(
        geobis.Adam([weight], lr, **options), loss, lambda: bool(loss() <= goal), most, 1
    )


# For each problem: how to run it, a first guess at the rate, and the most steps.
PROBLEMS: dict[str, tuple[Callable[..., Run], float, int]] = {
    "digits, two 64×64, to 96%": (partial(_command_task, MLP, {"target": 0.96}), 8e-3, 600),
    "MNIST, 256×784 and 256×256, to 96%": (partial(_classifier, [256, 256]), 2e-3, 1000),
    "MNIST, 128×784 and 128×128, to 96%": (partial(_classifier, [128, 128]), 4e-3, 1000),
    "PCA of MNIST, 784×16": (_pca, 8e-3, 1000),
    "Copy at delay 20, RNN of 192, to 99%": (
        partial(_command_task, Copy, {"delay": 20, "hidden": 192, "target": 0.99}),
        1e-3,
        600,
    ),
    "noise-free Procrustes, 64×64": (partial(_procrustes, 64), 0.032, 300),
    "noise-free Procrustes, 512×512": (partial(_procrustes, 512), 1e-3, 300),
}


def sides(problem: str, data_dir: Path | None) -> list[Side]:
    run, guess, _ = PROBLEMS[problem]
    return [
        Side(name, partial(run, options, data_dir), guess, 1) for name, options in DESIGNS.items()
    ]


def main(data_dir: Path | None) -> None:
    rows = []
    for problem, (_, guess, most) in PROBLEMS.items():
        for side in (contenders := sides(problem, data_dir)):
            side.run(guess, 0, 2)  # Loads the kernels.
        runs = [standing.middle for standing in race(problem, contenders, most, REPEATS).values()]
        cells = [
            f"{figure(run.seconds)} ({run.steps})" if run.steps <= most else "missed"
            for run in runs
        ]
        rows.append(
            [problem, *cells, figure(runs[0].seconds / min(run.seconds for run in runs)) + "×"]
        )
    publish("defaults", table(["Seconds (steps)", *DESIGNS, "Default against the best"], rows))

"""MNIST to 96.5% with two 784×784 orthogonal layers, under every optimizer."""

import math
from pathlib import Path
from statistics import fmean
from typing import Any

import matplotlib.pyplot as plt

from benchmarks.page import DOCS, figure, publish, table
from benchmarks.racing import Run, Side, Standing, race
from geobis.experiments.settings import MLP, Supervised
from geobis.experiments.supervised.training import train

TARGET = 0.965
MOST_STEPS = 700
MORE_SEEDS = range(20)
OURS, FREE = "geobis.Adam", "unconstrained fused Adam"


def run_task(settings: Supervised, data_dir: Path | None, **options: Any) -> Run:
    """Train one of the command's tasks to its target."""
    assert settings.target is not None
    result = train(settings, data_dir, **options)
    reached = result.reaching(settings.target)
    steps, seconds = (reached.step, reached.seconds) if reached else (math.inf, math.inf)
    curve = [(point.seconds, point.score) for point in result.curve]
    return Run(steps, seconds, result.constraint_error or 0.0, curve)


def sides(data_dir: Path | None) -> list[Side]:
    def side(name: str, guess: float, seeds: int, options: Any = None, **keys: Any) -> Side:
        def run(lr: float, seed: int, most: int) -> Run:
            settings = MLP(
                data="mnist", lr=lr, seed=seed, steps=most, target=TARGET, evaluate_every=10, **keys
            )
            return run_task(settings, data_dir, **options or {})

        return Side(name, run, guess, seeds)

    return [
        side(OURS, 1e-3, 3),
        side(FREE, 1e-3, 3, optimizer="unconstrained-fused"),
        side("unconstrained default Adam", 1e-3, 3, optimizer="unconstrained"),
        side("geobis.Adam, `memory=0`", 5e-4, 3, {"memory": 0.0}),
        side('geobis.Adam, `design="bernoulli"`', 1e-3, 1, design="bernoulli"),
        side('geobis.Adam, `design="dense"`', 1e-3, 1, design="dense"),
        side("geoopt RiemannianAdam", 0.125, 1, optimizer="geoopt", euclidean_lr=1e-3),
        side("geoopt, Euclidean Stiefel", 0.5, 1, optimizer="geoopt-qr", euclidean_lr=1e-3),
        side("POGO, normalised", 0.4, 3, {"normalize": True}, optimizer="pogo", momentum=0.9),
        side("POGO", 0.4, 1, optimizer="pogo", momentum=0.9),
        side("landing", 0.4, 1, optimizer="landing", momentum=0.9),
        side("RSDM", 1.6, 1, optimizer="rsdm", momentum=0.9),
        side(
            "PyTorch's parametrisation",
            1e-3,
            1,
            {"orthogonal_map": "cayley"},
            optimizer="parametrization",
        ),
    ]


def _table(standings: dict[str, Standing], base: str, label: str) -> str:
    rows = [
        (
            name,
            f"{standing.rate:g}",
            ", ".join(f"{run.steps:g}" for run in standing.runs),
            figure(standing.middle.seconds),
            figure(standing.middle.seconds / standings[base].middle.seconds) + "×",
            "–" if "unconstrained" in name else f"{max(run.error for run in standing.runs):.0e}",
        )
        for name, standing in standings.items()
    ]
    return table(["Optimizer", "lr", "Steps, by seed", "Seconds", label, "Constraint error"], rows)


def _means_table(standings: dict[str, Standing]) -> str:
    rows, base = [], fmean(run.seconds for run in standings[FREE].runs)
    for name, (_, runs) in standings.items():
        steps, seconds = (fmean(run[field] for run in runs) for field in (0, 1))
        figures = map(figure, (steps, 1e3 * seconds / steps, seconds))
        rows.append([name, *figures, figure(seconds / base) + "×"])
    header = [f"Means of {len(MORE_SEEDS)} seeds", "Steps", "ms a step", "Seconds"]
    return table([*header, "Against fused Adam"], rows)


def _plot(standings: dict[str, Standing]) -> None:
    _, axes = plt.subplots(figsize=(8, 4), layout="constrained")
    axes.set_prop_cycle(color=[*plt.color_sequences["tab10"], "black", "gold", "navy"])
    for name, standing in standings.items():
        seconds, scores = zip(*standing.middle.curve[1:], strict=True)
        style = {
            "linewidth": 3 if name == OURS else 1.3,
            "linestyle": "--" if "unconstrained" in name else "-",
        }
        axes.semilogx(
            seconds, [100 * score for score in scores], label=name.replace("`", ""), **style
        )
    axes.axhline(100 * TARGET, color="grey", linewidth=0.7)
    axes.set(
        xlabel="Training time (seconds, log scale)", ylabel="Validation accuracy (%)", ylim=(90, 97)
    )
    axes.set_title("MNIST, two 784×784 orthogonal layers")
    axes.xaxis.set_major_formatter("{x:g}")
    axes.legend(fontsize=8, loc="center left", bbox_to_anchor=(1, 0.5), frameon=False)
    plt.savefig(DOCS / "images" / "mnist.png", dpi=110)


def main(data_dir: Path | None) -> None:
    standings = race("mnist", sides(data_dir), MOST_STEPS)
    publish("mnist", _table(standings, OURS, "Against geobis"))
    _plot(standings)


def on_more_seeds(data_dir: Path | None) -> None:
    # When a run first crosses the target is largely luck, so the closest get more seeds.
    close = race("mnist", sides(data_dir)[:2], MOST_STEPS, seeds=MORE_SEEDS)
    publish("mnist-seeds", _means_table(close))

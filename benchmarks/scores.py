"""Where scores should save time: predicted for three problems, and raced on the likeliest two."""

import math
from collections.abc import Callable
from functools import cache, partial
from pathlib import Path
from statistics import fmean
from typing import Any, NamedTuple
from unittest.mock import patch

import torch
from threadpoolctl import threadpool_limits
from torch import Tensor, nn

import geobis
from benchmarks.page import figure, publish, table
from benchmarks.racing import Run, Side, race, run_until
from benchmarks.timing import milliseconds
from examples import pose_graph, spd_tree
from geobis.experiments.reporting.intervals import geometric_interval
from geobis.experiments.supervised.data import CLASSES, load_images
from geobis.kernels import matrices

SEEDS = range(5)
MOST_STEPS = 1200
CHECKED_EVERY = 10
TREE_TARGET = 0.5
EXPERTS = 64
EXPERT_SIZE = 128
EXPERT_BATCH = 8
EXPERT_TARGET = 0.85
# Orthogonal layers cannot grow their input, so confident logits need a gain.
GAIN = 10.0
BAD_LOOPS = 5


class Problem(NamedTuple):
    weight: nn.Parameter
    manifold: str
    loss: Callable[[], Tensor]
    done: Callable[[], bool] = lambda: False


def tree(data_dir: Path) -> Problem:
    pairs = spd_tree.read_pairs(data_dir / "wordnet" / "mammal_closure.tsv")
    checked = spd_tree.draw(pairs, 300, torch.Generator().manual_seed(2**31))
    points = spd_tree.start(int(pairs.max()) + 1)
    return Problem(
        points,
        "spd",
        lambda: spd_tree.loss_of(points, spd_tree.draw(pairs, spd_tree.BATCH)),
        lambda: bool(spd_tree.loss_of(points, checked) <= TREE_TARGET),
    )


@cache
def _routed_digits(data_dir: Path) -> list[tuple[Tensor, Tensor, Tensor]]:
    """For training, and for validation: each image's leading components, expert and label."""
    images = load_images("mnist", data_dir)
    training = images.training.flatten(1)
    components = torch.linalg.eigh(training.T @ training).eigenvectors[:, -EXPERT_SIZE:]
    features = [
        nn.functional.normalize(each.flatten(1) @ components)
        for each in (training, images.validation)
    ]
    # An image goes to the expert whose own image is the most like it.
    routes = [(each @ features[0][:EXPERTS].T).argmax(1) for each in features]
    labels = images.training_labels, images.validation_labels
    return list(zip(features, routes, labels, strict=True))


def experts(data_dir: Path) -> Problem:
    training, validation = _routed_digits(data_dir)
    weight = nn.Parameter(torch.eye(EXPERT_SIZE).repeat(EXPERTS, 1, 1))
    # A random readout spreads the gradient over all of an expert's rows, as a later layer would.
    readout = GAIN * geobis.project_(torch.randn(EXPERT_SIZE, CLASSES))

    def loss() -> Tensor:
        chosen = torch.randint(len(training[0]), (EXPERT_BATCH,))
        features, routes, labels = (each[chosen] for each in training)
        outputs = (weight[routes] @ features[..., None])[..., 0]
        return nn.functional.cross_entropy(outputs @ readout, labels)

    def done() -> bool:
        features, routes, labels = validation
        # Here the readout comes first, which spares a copy of an expert for each image.
        guesses = (features[:, None] @ (weight.mT @ readout)[routes])[:, 0].argmax(1)
        return bool((guesses == labels).float().mean() >= EXPERT_TARGET)

    return Problem(weight, "orthogonal", loss, done)


def poses(data_dir: Path) -> Problem:
    """The rotations of a pose graph, from their chordal start, once a few loops have gone bad."""
    graph = pose_graph.read_graph(data_dir / "pose-graphs" / "sphere2500.g2o")
    start = pose_graph.chordal_start(graph, pose_graph.quadratic_form(graph))
    rotations = nn.Parameter(start[:, 1:].contiguous())
    first, second = torch.from_numpy(graph.ends).T
    turns = torch.tensor(graph.turns).mT
    turns[-BAD_LOOPS:] = geobis.project_(torch.randn(BAD_LOOPS, 3, 3), "rotation", (-1, 3, 3))
    return Problem(
        rotations, "rotation", lambda: (rotations[second] - turns @ rotations[first]).square().sum()
    )


def _optimizer(problem: Problem, kind: Any, lr: float, **options: Any) -> torch.optim.Optimizer:
    weight = problem.weight
    return kind([weight], lr, manifold=problem.manifold, shape=weight.shape, **options)


def _skipping(enabled: bool) -> Any:
    """The dense step may be kept from skipping the matrices that have no gradient."""
    return patch.object(matrices, "LEAST_STACK", matrices.LEAST_STACK if enabled else math.inf)


def _spread(problem: Problem) -> float:
    """(Σv)² / (B·Σv²) for the B scores v. It is 1 if all are equal, and 1/B if one is all."""
    point, gradient = problem.weight.detach(), problem.weight.grad
    if problem.manifold == "spd":
        scores = (point @ gradient * (point @ gradient).mT).sum((1, 2)).sqrt()
    else:
        product = gradient @ point.mT
        scores = (product - product.mT)[:, *torch.triu_indices(*point.shape[1:], 1)].abs()
    return float(scores.mean().square() / scores.square().mean())


def _prediction(problem: Problem) -> list[str]:
    """At best, a budget of the spread's share of the blocks costs no steps."""

    def differentiate() -> None:
        problem.weight.grad = None
        problem.loss().backward()

    differentiate()
    spread = _spread(problem)
    dense = _optimizer(problem, geobis.SGD, 1e-6, design="dense")
    scored = partial(_optimizer, problem, geobis.SGD, 1e-6, budget=spread, share_budget=True)

    def move_all() -> None:
        with _skipping(False):
            dense.step()

    steps = {"pass": differentiate, "dense": move_all, "exact": scored().step}
    if problem.manifold != "spd":
        steps["proxy"] = scored(scores="proxy").step
    passing, moving, *scoring = milliseconds(steps).values()
    ratio = (passing + min(scoring)) / (passing + moving)
    scorings = " / ".join(map(figure, scoring))
    return [f"{spread:.1%}", figure(passing), figure(moving), scorings, f"{ratio:.2f}×"]


class Entry(NamedTuple):
    """One side of a race."""

    options: dict[str, Any]
    guess: float
    skips: bool = True


SHARED = {"share_budget": True, "budget": 0.02}
# The first entry of each race is what the others are measured against.
RACES: dict[str, tuple[Callable[[Path], Problem], Any, dict[str, Entry]]] = {
    "SPD table, SGD": (
        tree,
        geobis.SGD,
        {
            "every matrix": Entry({}, 64, skips=False),
            "the default": Entry({}, 64),
            "uniform, 25%": Entry({"design": "uniform"}, 16),
            "water-filled, 25%": Entry({"design": "bernoulli"}, 64),
        },
    ),
    "SPD table, Adam": (
        tree,
        geobis.Adam,
        {
            "every matrix": Entry({}, 0.08, skips=False),
            "the default": Entry({}, 0.08),
            "uniform, 25%": Entry({"design": "uniform"}, 0.08),
            "water-filled, 25%": Entry({"design": "bernoulli"}, 0.08),
        },
    ),
    "Experts, SGD": (
        experts,
        geobis.SGD,
        {
            "every matrix": Entry({}, 0.5, skips=False),
            "the default": Entry({}, 0.5),
            "cells of 32, in every matrix": Entry({"cell_size": 32}, 0.5, skips=False),
            "uniform, 2%": Entry({"design": "uniform", "budget": 0.02}, 0.25),
            "water-filled, 2%": Entry(SHARED, 0.5),
            "by proxy, 2%": Entry(SHARED | {"scores": "proxy"}, 0.5),
        },
    ),
}


def _run(
    build: Callable[[], Problem], kind: Any, entry: Entry, lr: float, seed: int, most: int
) -> Run:
    torch.manual_seed(seed)
    problem = build()
    optimizer = _optimizer(problem, kind, lr, seed=seed, **entry.options)
    with _skipping(entry.skips):
        return run_until(optimizer, problem.loss, problem.done, most, CHECKED_EVERY)


def sides(name: str, data_dir: Path) -> list[Side]:
    build, kind, entries = RACES[name]
    return [
        Side(title, partial(_run, partial(build, data_dir), kind, entry), entry.guess, 1)
        for title, entry in entries.items()
    ]


def _race_rows(name: str, data_dir: Path) -> list[list[str]]:
    for side in (contenders := sides(name, data_dir)):
        side.run(side.guess, 0, 2)  # Loads the kernels.
    standings = race(name, contenders, MOST_STEPS, seeds=SEEDS)
    first = next(iter(standings.values())).runs
    rows = []
    for title, (rate, runs) in standings.items():
        ratios = [own.seconds / other.seconds for own, other in zip(runs, first, strict=True)]
        ratio = (
            "1" if runs is first else "{:.2f} ({:.2f}–{:.2f})".format(*geometric_interval(ratios))
        )
        means = [figure(fmean(run[field] for run in runs)) for field in (0, 1)]
        if missed := sum(math.isinf(run.steps) for run in runs):
            means, ratio = ["", ""], f"{missed} of {len(runs)} missed"
        rows.append([name if runs is first else "", title, f"{rate:g}", *means, ratio])
    return rows


@threadpool_limits.wrap(1)
def main(data_dir: Path | None) -> None:
    if data_dir is None:
        raise SystemExit("Give --data-dir a folder with wordnet, pose-graphs and mnist.")
    torch.manual_seed(0)
    problems = {"SPD table": tree, "Experts": experts, "Pose graph": poses}
    rows = [[name, *_prediction(build(data_dir))] for name, build in problems.items()]
    header = [
        "Problem",
        "Spread",
        "Pass, ms",
        "Dense step",
        "Scored step / by proxy",
        "Predicted, at best",
    ]
    publish("scores-predicted", table(header, rows))
    rows = [row for name in RACES for row in _race_rows(name, data_dir)]
    publish("scores", table(["Race", "Step", "lr", "Steps", "Seconds", "Over the first"], rows))

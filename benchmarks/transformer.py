"""`geobis.Muon(model)`, with nothing tuned, against PyTorch's tuned Muon and AdamW."""

from functools import partial
from pathlib import Path
from statistics import fmean

import matplotlib.pyplot as plt
import torch
from torch import nn

import geobis
from benchmarks.architectures import MODELS, RESNET
from benchmarks.page import DOCS, figure, publish, table
from benchmarks.racing import RACE_SEEDS
from benchmarks.rivals import (
    LONG,
    WIDE,
    Training,
    ViewingMuon,
    in_turns,
    ours,
    rival,
    tuned,
    tuned_when_long,
)
from benchmarks.timing import milliseconds

PLOTTED = "Llama"
SIDES = "geobis.Muon(model)", "torch.optim.Muon, tuned", "AdamW, tuned"


def _row(model: str, sides: list[tuple[Training, ...]]) -> list[str]:
    digits = 1 if model == RESNET else 3
    own, muon, adamw = (fmean(run.score for run in side) for side in sides)
    gaps = (f"{a.score - b.score:+.{digits}f}" for a, b in zip(*sides[:2], strict=True))
    seconds, *rivals = (fmean(run.seconds for run in side) for side in sides)
    return [
        f"{model}, error in %" if model == RESNET else model,
        *(f"{score:.{digits}f}" for score in (own, muon, adamw)),
        ", ".join(gaps),
        figure(seconds),
        *(f"{seconds / theirs:.2f}×" for theirs in rivals),
    ]


def _plot(runs: tuple[Training, ...]) -> None:
    _, panels = plt.subplots(1, 2, figsize=(10, 4), sharey=True, layout="constrained")
    for name, run, style in zip(SIDES, runs, ("-", "--", ":"), strict=True):
        steps, seconds, losses = zip(*run.curve, strict=True)
        for axes, along in zip(panels, (steps, seconds), strict=True):
            axes.plot(along, losses, style, label=name)
    panels[0].set(xlabel="Steps", ylabel="Nats a byte, held out", ylim=(1.6, 2.6))
    panels[1].set(xlabel="Training time (seconds)")
    panels[1].legend(frameon=False)
    plt.savefig(DOCS / "images" / "transformer.png", dpi=110)


def main(data_dir: Path | None) -> None:
    rows = []
    for model in MODELS:
        builds = ours, rival(tuned(model, data_dir)), rival(tuned(model, data_dir, False), False)
        # Kernels are compiled and loaded off the clock.
        for _ in zip(range(2), Training(model, ours, 0, data_dir).turns(), strict=False):
            pass
        races = []
        for seed in RACE_SEEDS:
            plotted = (model, seed) == (PLOTTED, RACE_SEEDS[0])
            start = partial(Training, model, seed=seed, data_dir=data_dir, plotted=plotted)
            races.append(in_turns(*map(start, builds)))
            print(model, seed, [run.curve[-1] for run in races[-1]], flush=True)
            if plotted:
                _plot(races[-1])
        rows.append(_row(model, list(zip(*races, strict=True))))
    header = ["Model", "geobis", "Muon", "AdamW", "geobis − Muon, by seed", "geobis, seconds"]
    publish("transformer", table([*header, "Over Muon's", "Over AdamW's"], rows))


def large(data_dir: Path | None) -> None:
    builds = ours, rival(tuned_when_long(PLOTTED, data_dir))
    own, muon = in_turns(
        *(Training(PLOTTED, build, RACE_SEEDS[0], data_dir, WIDE, LONG) for build in builds)
    )
    row = f"{PLOTTED} of width {WIDE}, {LONG} steps", f"{own.score:.3f}", f"{muon.score:.3f}"
    publish("large-transformer", table(["Model", "geobis", "Muon"], [row]))


def step_times(data_dir: Path | None) -> None:
    builds = {
        "geobis.Muon": partial(geobis.Muon, manifold="fixed-norm"),
        "torch.optim.Muon": ViewingMuon,
        "fused AdamW": partial(torch.optim.AdamW, fused=True),
    }
    rows = []
    for width in (192, 768, 2048):
        shapes = [(width, width)] * 4 + [(4 * width, width), (width, 4 * width)]
        optimizers = {}
        for name, build in builds.items():
            weights = [nn.Parameter(torch.randn(shape) / width**0.5) for shape in shapes]
            for weight in weights:
                weight.grad = torch.randn_like(weight)
            optimizers[name] = build([(str(place), each) for place, each in enumerate(weights)])
        own, *others = milliseconds({name: each.step for name, each in optimizers.items()}).values()
        held = (
            part for state in optimizers["geobis.Muon"].state.values() for part in state.values()
        )
        copies = sum(torch.as_tensor(part).numel() for part in held) / (12 * width**2)
        ratios = (figure(own / other) + "×" for other in others)
        rows.append([width, *map(figure, (own, *others)), *ratios, f"{copies:.2f}"])
    header = ["Width (times in ms)", *builds, "Over Muon's", "Over AdamW's", "State, in weights"]
    publish("muon-steps", table(header, rows))

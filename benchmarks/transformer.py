"""A byte-level transformer: `geobis.Muon` against AdamW and PyTorch's Muon."""

import math
from functools import cache, partial
from pathlib import Path
from statistics import fmean
from typing import NamedTuple

import matplotlib.pyplot as plt
import torch

import geobis
from benchmarks.language import FIXED_NORM, Build, Settings, Training, adamw, in_turns, muon, ours
from benchmarks.page import DOCS, figure, publish, table
from benchmarks.racing import RACE_SEEDS, TUNING_SEEDS, climb, ladder
from benchmarks.timing import milliseconds
from examples.language_model import Transformer

WIDTH, STEPS = 192, 400
LARGE_WIDTH, LARGE_STEPS = 384, 1000
ADAMW, MUON, CELLS, DENSE = "AdamW", "Muon", "Fixed norm, cells", "Fixed norm, dense"
SMALL_CELLS, ORTHOGONAL = "Fixed norm, cells of 32", "Orthogonal with a gain"
# The step between two tries of each setting, in the order in which they are tuned.
RATIOS = Settings(scale=2**0.5, intake=2, free_lr=2, lr=2)
DEFAULTS = Settings(scale=1, intake=0.05, free_lr=3e-3, lr=0.04)


class Side(NamedTuple):
    build: Build
    guess: Settings


SIDES = {
    ADAMW: Side(adamw, Settings(2, 0.1, 0.064, 0.004)),
    MUON: Side(muon, Settings(1.41, 0.05, 0.064, 0.04)),
    CELLS: Side(ours("sphere", **FIXED_NORM), Settings(1.7, 0.3, 0.032, 0.06)),
    SMALL_CELLS: Side(ours("sphere", **FIXED_NORM, cell_size=32), Settings(2, 0.3, 0.064, 0.06)),
    DENSE: Side(ours("sphere", **FIXED_NORM, design="dense"), Settings(2, 0.3, 0.064, 0.06)),
    ORTHOGONAL: Side(
        ours("orthogonal", radius="start", gain=True), Settings(2.83, 0.15, 0.064, 0.05)
    ),
}


@cache
def _trial(name: str, settings: Settings, width: int, data_dir: Path | None) -> float:
    (run,) = in_turns(
        Training(SIDES[name].build, settings, TUNING_SEEDS[0], width, STEPS, data_dir)
    )
    return round(run.loss, 4) if math.isfinite(run.loss) else math.inf


def _climb(
    name: str, settings: Settings, setting: str, width: int, data_dir: Path | None
) -> Settings:
    def cost(value: float, best: float) -> float:
        return _trial(name, settings._replace(**{setting: value}), width, data_dir)

    key = f"transformer of {width}: {name}: {setting}"
    best = climb(key, cost, getattr(settings, setting), getattr(RATIOS, setting))
    return settings._replace(**{setting: best})


def tuned(name: str, data_dir: Path | None) -> Settings:
    """Each setting in turn, with the others at their best so far."""
    settings = SIDES[name].guess
    for setting in Settings._fields:
        settings = _climb(name, settings, setting, WIDTH, data_dir)
    return settings


def _race_table(runs: dict[str, list[Training]]) -> str:
    losses = {name: fmean(run.loss for run in own) for name, own in runs.items()}
    seconds = {name: fmean(run.seconds for run in own) for name, own in runs.items()}
    rows = [
        [
            name,
            ", ".join(f"{value:g}" for value in _as_shown(own[0].settings)),
            ", ".join(f"{run.loss:.3f}" for run in own),
            *(f"{losses[name] - losses[base]:+.3f}" for base in (ADAMW, MUON)),
            figure(seconds[name]),
            figure(seconds[name] / seconds[MUON]) + "×",
        ]
        for name, own in runs.items()
    ]
    header = ["Hidden matrices", "Rate, momentum, free rate, scale", "Loss, by seed"]
    return table([*header, "Against AdamW", "Against Muon", "Seconds", "Against Muon"], rows)


def _as_shown(settings: Settings) -> tuple[float, ...]:
    return settings.lr, 1 - settings.intake, settings.free_lr, settings.scale


def _plot(runs: dict[str, list[Training]]) -> None:
    _, panels = plt.subplots(1, 2, figsize=(10, 4), sharey=True, layout="constrained")
    for name, own in runs.items():
        steps, seconds, losses = torch.tensor([run.curve for run in own]).mean(0).T
        for axes, along in zip(panels, (steps, seconds), strict=True):
            axes.plot(along, losses, "--" if name in (ADAMW, MUON) else "-", label=name)
    panels[0].set(xlabel="Steps", ylabel="Nats a byte, held out", ylim=(1.55, 2.5))
    panels[1].set(xlabel="Training time (seconds)")
    panels[1].legend(fontsize=8, frameon=False)
    plt.savefig(DOCS / "images" / "transformer.png", dpi=110)


def _steps_in_muons_time(data_dir: Path | None) -> int:
    """About as many steps on cells as this machine takes while Muon takes all of its own."""
    trials = (
        Training(SIDES[name].build, tuned(name, data_dir), TUNING_SEEDS[0], WIDTH, 200, data_dir)
        for name in (MUON, CELLS)
    )
    theirs, own = in_turns(*trials)
    return int(round(STEPS * theirs.seconds / own.seconds, -1))


def main(data_dir: Path | None) -> None:
    entries = {name: (side.build, tuned(name, data_dir), STEPS) for name, side in SIDES.items()}
    dense = ours("orthogonal", radius="start", gain=True, design="dense")
    entries[f"{ORTHOGONAL}, dense"] = dense, *entries[ORTHOGONAL][1:]
    entries[f"{CELLS}, nothing tuned"] = SIDES[CELLS].build, DEFAULTS, STEPS
    for build, settings, _ in entries.values():
        _load_kernels(build, settings, WIDTH)
    longer = _steps_in_muons_time(data_dir)
    entries[f"{CELLS}, {longer} steps"] = *entries[CELLS][:2], longer
    runs: dict[str, list[Training]] = {name: [] for name in entries}
    for seed in RACE_SEEDS:
        for name, (build, settings, steps) in entries.items():
            runs[name].append(Training(build, settings, seed, WIDTH, steps, data_dir))
        in_turns(*(own[-1] for own in runs.values()))
        print(seed, {name: own[-1].curve[-1] for name, own in runs.items()}, flush=True)
    publish("transformer", _race_table(runs))
    _plot(runs)


def large(data_dir: Path | None) -> None:
    runs = {}
    for name in (ADAMW, MUON, CELLS):
        build, settings = SIDES[name].build, tuned(name, data_dir)
        if name == ADAMW:
            # Its best rate falls as 1/width. The other two rates are meant to carry over.
            settings = settings._replace(lr=settings.lr * WIDTH / LARGE_WIDTH)
        _load_kernels(build, settings, WIDTH)
        runs[name] = [Training(build, settings, RACE_SEEDS[0], LARGE_WIDTH, LARGE_STEPS, data_dir)]
    in_turns(*(own[0] for own in runs.values()))
    publish("large-transformer", _race_table(runs))


def rates_at(width: int, data_dir: Path | None) -> dict[str, float | None]:
    """The loss at each rate that was tried, on a ladder from the default."""
    settings = tuned(SMALL_CELLS, data_dir)._replace(lr=2 * DEFAULTS.lr)
    name = f"transformer of {width}: {CELLS}: from the default"
    climb(name, lambda lr, _: _trial(CELLS, settings._replace(lr=lr), width, data_dir), settings.lr)
    return ladder(name)


def widths(data_dir: Path | None) -> None:
    tried = {width: rates_at(width, data_dir) for width in (128, 512)}
    rates = sorted({rate for own in tried.values() for rate in own}, key=float)
    rows = [
        [width, *(f"{own[rate] or math.inf:.3f}" if rate in own else "" for rate in rates)]
        for width, own in tried.items()
    ]
    publish("widths", table(["Width", *(f"lr {rate}" for rate in rates)], rows))


def _hidden_optimizer(build: Build, settings: Settings, width: int) -> torch.optim.Optimizer:
    """With gradients for one block's six matrices, and for nothing else."""
    model = Transformer(width)
    del model.blocks[1]
    optimizer = build(model, settings)[0]
    for matrix in model.blocks[0].matrices.parameters():
        matrix.grad = torch.randn_like(matrix)
    return optimizer


def _load_kernels(build: Build, settings: Settings, width: int) -> None:
    _hidden_optimizer(build, settings, width).step()


def step_times(data_dir: Path | None) -> None:
    builds = {name: side.build for name, side in SIDES.items()}
    builds["Orthogonal, geobis.Adam"] = ours("orthogonal", geobis.Adam)
    rows: dict[str, list[str]] = {}
    for width in (WIDTH, 1024):
        # Where bfloat16 is emulated, one step at the larger width takes many minutes.
        slower = {"Muon in its slower type": partial(muon, place=1)} if width == WIDTH else {}
        optimizers = {
            name: _hidden_optimizer(build, DEFAULTS._replace(lr=1e-3), width)
            for name, build in (builds | slower).items()
        }
        times = milliseconds({name: optimizer.step for name, optimizer in optimizers.items()}, 1.0)
        for name, optimizer in optimizers.items():
            held = [part for state in optimizer.state.values() for part in state.values()]
            copies = sum(torch.as_tensor(part).numel() for part in held) / (12 * width**2)
            row = rows.setdefault(name, [name, f"{copies:.1f}"])
            row += figure(times[name]), figure(times[name] / times[MUON]) + "×"
    header = ["One block's step", "State, in weights", f"ms at {WIDTH}", "Against Muon"]
    header += ["ms at 1024", "Against Muon"]
    publish("muon-steps", table(header, [[*row, "–", "–"][:6] for row in rows.values()]))

"""The race. We are told the steps and nothing else. AdamW has a schedule and a tuned rate."""

import json
import math
import multiprocessing
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from statistics import fmean, stdev

import pooch
import torch
from torch import nn

import geobis
from benchmarks.muon.jobs import schedule
from benchmarks.muon.rivals import remembered
from benchmarks.page import figure, publish, table
from benchmarks.suite import fresh, pretrained
from benchmarks.suite.job import Build, Job, Run

#: Our defaults were fitted on the first jobs, and never on the others.
FITTED = [
    *(pretrained.Topics, pretrained.ResNet, pretrained.Gpt2, pretrained.PythiaLora),
    *(pretrained.Pythia, pretrained.Gpt2Lora),
    *(fresh.Scaling, fresh.Poisson, fresh.Policy),
]
UNSEEN = [
    *(pretrained.Fields, pretrained.Dino),
    *(fresh.Sine, fresh.Recurrent, fresh.UNet),
]
#: Every run that tuned AdamW.
TRIALS = Path(__file__).with_name("trials.json")
# Each finished heat is kept here until the table is written, so that a race can be resumed.
HEATS = pooch.os_cache("geobis") / "suite-heats"


def ours(model: nn.Module, steps: int) -> Callable[[], object]:
    return geobis.Muon(model, steps=steps).step


def adamw(rate: float) -> Build:
    def build(model: nn.Module, steps: int) -> Callable[[], object]:
        optimizer = torch.optim.AdamW(model.parameters(), rate, fused=True)
        scheduler = schedule(optimizer, steps)
        return lambda: (optimizer.step(), scheduler.step())

    return build


def tuned_rate(job: Job) -> float:
    """The best of four rates that are √10 apart, and of more for as long as it is at an end."""

    def rate(rung: int) -> float:
        return float(f"{10 ** (rung / 2):.1g}")

    def score(rung: int) -> float:
        runs = (Run(job, adamw(rate(rung)), seed) for seed in job.tuning_seeds)
        return fmean(remembered(TRIALS, job.title, f"{rate(rung):g} {r.seed}", r) for r in runs)

    lowest = round(2 * math.log10(job.lowest_rate))
    rungs = set(range(lowest, lowest + 4))
    while (best := min(rungs, key=score)) in (min(rungs), max(rungs)):
        rungs |= {best - 1, best + 1}
    return rate(best)


def heat(kind: type[Job], seed: int, data_dir: Path) -> list[list[float]]:
    """Our score and seconds on one seed, and then AdamW's."""
    torch.set_num_threads(1)
    job, stored = kind(data_dir), HEATS / f"{kind.title}, seed {seed}.json"
    if not stored.exists():
        # Kernels and data are loaded off the clock.
        next(Run(fresh.Sine(data_dir), ours, seed).steps())
        next(Run(job, adamw(0), seed).steps())
        runs = [Run(job, build, seed) for build in (ours, adamw(tuned_rate(job)))]
        results = [[run.final_score(), run.seconds] for run in runs]
        print(stored.stem, results, flush=True)
        HEATS.mkdir(parents=True, exist_ok=True)
        stored.write_text(json.dumps(results))
    return json.loads(stored.read_text())


def row(job: Job, heats: list[list[list[float]]]) -> list[str]:
    """A job is won or lost if the means are further apart than the two deviations together."""
    (own, own_seconds), (theirs, their_seconds) = torch.tensor(heats).permute(1, 2, 0).tolist()
    lead = (fmean(theirs) - fmean(own)) / (stdev(own) + stdev(theirs))
    verdict = "won" if lead > 1 else "level" if lead >= -1 else "**lost**"
    scores = (
        f"{fmean(side):.4g} ± {figure(float(f'{stdev(side):.1g}'))}" for side in (own, theirs)
    )
    time = f"{sum(own_seconds) / sum(their_seconds):.1f}×"
    return [job.title, str(job.steps), job.unit, *scores, f"{tuned_rate(job):g}", verdict, time]


def main(data_dir: Path | None) -> None:
    """Two heats run side by side. Tuning is read from `trials.json`, or else run."""
    if data_dir is None:
        raise SystemExit("Give --data-dir a folder with the data sets that the manual lists.")
    with ProcessPoolExecutor(2, multiprocessing.get_context("spawn")) as pool:
        started = {
            kind: [pool.submit(heat, kind, seed, data_dir) for seed in kind.race_seeds]
            for kind in FITTED + UNSEEN
        }
        heats = {kind: [each.result() for each in own] for kind, own in started.items()}
    header = ["Job", "Steps", "Score", "geobis", "AdamW", "Its rate", "Verdict", "Time"]
    for section, kinds in (("suite-unseen", UNSEEN), ("suite-fitted", FITTED)):
        publish(section, table(header, [row(kind(data_dir), heats[kind]) for kind in kinds]))
    for stored in HEATS.iterdir():
        stored.unlink()

"""`geobis.Muon(model)`, with nothing tuned, against tuned rivals."""

import json
import multiprocessing
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from statistics import fmean
from typing import NamedTuple

import pooch
import torch
from torch import nn

import geobis
from benchmarks.muon.data import CONTEXT
from benchmarks.muon.jobs import Job, Run
from benchmarks.muon.rivals import Settings, build_rival, tune
from benchmarks.page import publish, table
from benchmarks.racing import RACE_SEEDS

# Our second run has this share of the steps, and its own schedule. The two give the loss's slope.
SHORTER = 0.8
# Each finished heat is kept here until the tables are written, so that a race can be resumed.
HEATS = pooch.os_cache("geobis") / "muon-heats"


class Race(NamedTuple):
    """A job, and for each rival where its tuning starts and what is tuned, in order."""

    job: Job
    rivals: dict[str, tuple[Settings, str]]
    seeds: tuple[int, ...] = RACE_SEEDS[:2]


# Each later job starts from what was best on the first, so it has less left to tune.
LLAMA = Race(
    Job("Llama"),
    {
        "Muon": (Settings(), " ".join([*Settings._fields, "hidden"])),
        "SOAP": (
            Settings(0.006, 0.1, 0.16, 0.032, 0.02, 0.8, 0.00313, 0.1),
            "hidden intake second_intake",
        ),
    },
)
TEXT = [
    LLAMA,
    Race(
        Job("GPT-2"),
        {
            "Muon": (
                Settings(0.04, 0.2, 0.016, 0.016, 0.02, 0.4, 0.00313, 0.1),
                "embeddings hidden rest first_intake intake second_intake",
            )
        },
    ),
    Race(
        Job("Mixtral"),
        {
            "Muon": (
                Settings(0.06, 0.2, 0.16, 0.032, 0.02, 0.8, 0.00313, 0.1),
                "hidden intake rest embeddings head first_intake",
            )
        },
        RACE_SEEDS[:1],
    ),
    Race(
        Job("Llama", 512, layers=1),
        {"Muon": (Settings(0.04, 0.2, 0.16, 0.008, 0.02, 0.8, 0.00313, 0.1), "hidden head")},
        RACE_SEEDS[:1],
    ),
    Race(
        Job("Llama", 1024, steps=100, layers=1),
        {"Muon": (Settings(0.04, 0.2, 0.16, 0.006, 0.02, 0.8, 0.00313, 0.1), "hidden")},
        RACE_SEEDS[:1],
    ),
    Race(
        Job("Llama", steps=150, batch=256),
        {
            "Muon": (
                Settings(0.09, 0.2, 0.16, 0.032, 0.04, 0.4, 0.0125, 0.1),
                "hidden first_intake intake",
            )
        },
        RACE_SEEDS[:1],
    ),
    Race(
        Job("Llama", steps=1500),
        {"Muon": (Settings(0.02, 0.1, 0.08, 0.016, 0.01, 0.8, 0.00313, 0.1), "hidden")},
        RACE_SEEDS[:1],
    ),
    Race(
        Job("Llama", steps=150, vocabulary=50_000),
        {
            "Muon": (
                Settings(0.06, 0.2, 0.16, 0.032, 0.02, 0.8, 0.00313, 0.1),
                "head embeddings hidden first_intake",
            )
        },
        RACE_SEEDS[:1],
    ),
]
_FOR_PICTURES = Settings(0.02, 0.1, 0.02, 0.004, 0.005, 0.2, 0.0125, 0.1), "hidden rest head intake"
PICTURES = [
    Race(Job(model, batch=64), {"Muon": _FOR_PICTURES}, RACE_SEEDS) for model in ("ViT", "ResNet")
]


def ours(model: nn.Module, job: Job) -> list[torch.optim.Optimizer]:
    labels = 1 if job.model in ("ViT", "ResNet") else CONTEXT
    return [geobis.Muon(model, steps=job.steps, batch_tokens=job.batch * labels)]


def tuned(race: Race, rival: str, data_dir: Path | None) -> Settings:
    start, names = race.rivals[rival]
    return tune(race.job, rival, start, tuple(names.split()), data_dir)


def heat(race: Race, seed: int, data_dir: Path | None) -> dict[str, list[float]]:
    """Each side's score and seconds on one seed. They take turns, step by step, on one thread."""
    torch.set_num_threads(1)
    job, stored = race.job, HEATS / f"{race.job}, seed {seed}.json"
    if stored.exists():
        return json.loads(stored.read_text())
    builds = {rival: build_rival(rival, tuned(race, rival, data_dir)) for rival in race.rivals}
    if race == LLAMA:
        builds["Muon, with our head"] = build_rival("Muon", tuned(race, "Muon", data_dir), ours)
    runs = {name: Run(job, build, seed, data_dir) for name, build in builds.items()}
    runs["geobis"] = Run(job, ours, seed, data_dir)
    if race in TEXT:
        runs["shorter"] = Run(job._replace(steps=round(SHORTER * job.steps)), ours, seed, data_dir)
    # Kernels are compiled and loaded off the clock.
    next(Run(job, ours, seed, data_dir).steps())
    steps = [run.steps() for run in runs.values()]
    for _ in range(job.steps):
        for each in steps:
            next(each, None)
    results = {name: [run.score(), run.seconds] for name, run in runs.items()}
    print(stored.stem, results, flush=True)
    HEATS.mkdir(parents=True, exist_ok=True)
    stored.write_text(json.dumps(results))
    return results


class Outcome:
    """The heats of one race."""

    def __init__(self, heats: list[dict[str, list[float]]]) -> None:
        self.heats = heats

    def score(self, side: str) -> float:
        return fmean(each[side][0] for each in self.heats)

    def seconds(self, side: str) -> float:
        return fmean(each[side][1] for each in self.heats)

    def against(self, rival: str) -> list[str]:
        gaps = (f"{each['geobis'][0] - each[rival][0]:+.3f}" for each in self.heats)
        return [f"{self.score('geobis'):.3f}", f"{self.score(rival):.3f}", ", ".join(gaps)]

    def to_reach(self, rival: str) -> list[str]:
        """Our steps and our time to the rival's final loss, over the rival's."""
        own, shorter = self.score("geobis"), self.score("shorter")
        way = (self.score(rival) - own) / (shorter - own)
        seconds = self.seconds("geobis") * (self.seconds("shorter") / self.seconds("geobis")) ** way
        return [f"{SHORTER**way:.2f}×", f"{seconds / self.seconds(rival):.2f}×"]


def main(data_dir: Path | None) -> None:
    """Two heats run side by side. Tuning is read from `trials.json`, or else run."""
    with ProcessPoolExecutor(2, multiprocessing.get_context("spawn")) as pool:
        started = [
            [pool.submit(heat, race, seed, data_dir) for seed in race.seeds]
            for race in TEXT + PICTURES
        ]
        outcomes = [Outcome([each.result() for each in heats]) for heats in started]
    header = ["geobis", "Rival", "geobis − rival, by seed"]
    text = [
        [race.job, rival, *outcome.against(rival), *outcome.to_reach(rival)]
        for race, outcome in zip(TEXT, outcomes, strict=False)
        for rival in outcome.heats[0]
        if rival not in ("geobis", "shorter")
    ]
    publish("muon-race", table(["Job", "Against", *header, "Steps", "Time"], text))
    pictures = [
        [
            race.job.model,
            *each.against("Muon"),
            f"{each.seconds('geobis') / each.seconds('Muon'):.2f}×",
        ]
        for race, each in zip(PICTURES, outcomes[len(TEXT) :], strict=True)
    ]
    publish("muon-pictures", table(["Model", *header, "Time of a step"], pictures))
    for stored in HEATS.iterdir():
        stored.unlink()

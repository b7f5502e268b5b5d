"""Races to a target, in which each side has its own tuned learning rate.

Tuning counts steps, not seconds, so its results hold on any machine. They are kept in
`tuning.json`, and a side that is missing there is tuned before it races.
"""

import json
import math
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import median
from typing import NamedTuple

import torch

TUNING = Path(__file__).with_name("tuning.json")
RACE_SEEDS = (0, 1, 2)
TUNING_SEEDS = (100, 101, 102)


class Run(NamedTuple):
    """Steps and seconds to the target, infinite if it was missed, and (seconds, score) points."""

    steps: float
    seconds: float
    error: float = 0.0
    curve: Sequence[tuple[float, float]] = ()


def run_until(
    optimizer: torch.optim.Optimizer,
    loss: Callable[[], torch.Tensor],
    done: Callable[[], bool],
    most: int,
    every: int,
) -> Run:
    """Train for at most so many steps. `done` is asked now and then, off the clock."""
    seconds = 0.0
    for step in range(1, most + 1):
        begin = time.perf_counter()
        optimizer.zero_grad()
        loss().backward()
        optimizer.step()
        seconds += time.perf_counter() - begin
        with torch.no_grad():
            if step % every == 0 and done():
                return Run(step, seconds)
    return Run(math.inf, math.inf)


@dataclass(frozen=True)
class Side:
    """`run(lr, seed, most_steps)` trains once. `guess` is where the search for a rate starts."""

    name: str
    run: Callable[[float, int, int], Run]
    guess: float
    tuning_seeds: int = 3


def climb(key: str, cost: Callable[[float, float], float], guess: float, ratio: float = 2) -> float:
    """The rate with the least `cost(rate, best so far)`, on a geometric ladder from a guess."""
    if key not in (stored := json.loads(TUNING.read_text())):
        tried: dict[int, float] = {}
        waiting = [0]

        def rate(rung: int) -> float:
            return float(f"{guess * ratio**rung:.3g}")

        while waiting:
            rung, best = waiting.pop(), min(tried.values(), default=math.inf)
            tried[rung] = cost(rate(rung), best)
            print(f"tuning {key}, lr {rate(rung):g}: {tried[rung]}", flush=True)
            if tried[rung] < best:
                waiting = [near for near in (rung - 1, rung + 1) if near not in tried]
            elif math.isinf(best) and len(tried) < 8:
                # Until some rate reaches the target, look further down, and now and then up.
                waiting = [max(tried) + 1 if len(tried) % 3 == 2 else min(tried) - 1]
        # Another process may have tuned another side meanwhile.
        stored = json.loads(TUNING.read_text())
        stored[key] = {
            f"{rate(rung):g}": None if math.isinf(found) else found
            for rung, found in sorted(tried.items())
        }
        lines = (f"  {json.dumps(name)}: {json.dumps(stored[name])}" for name in sorted(stored))
        TUNING.write_text("{\n" + ",\n".join(lines) + "\n}\n")
    return float(min(stored[key], key=lambda text: stored[key][text] or math.inf))


def ladder(key: str) -> dict[str, float | None]:
    """The cost that `climb` found at each rate."""
    return json.loads(TUNING.read_text())[key]


def tuned_rate(race: str, side: Side, most_steps: int) -> float:
    """The rate at which a side needs the fewest steps."""

    def steps(rate: float, best: float) -> float:
        # A run that is behind the best need not finish.
        limit = int(min(most_steps, best))
        return median(
            side.run(rate, seed, limit).steps for seed in TUNING_SEEDS[: side.tuning_seeds]
        )

    return climb(f"{race}: {side.name}", steps, side.guess)


class Standing(NamedTuple):
    """A side's runs, one for each seed."""

    rate: float
    runs: list[Run]

    @property
    def middle(self) -> Run:
        """The run with the median time."""
        return sorted(self.runs, key=lambda run: run.seconds)[len(self.runs) // 2]


def race(
    name: str,
    sides: Sequence[Side],
    most_steps: int,
    repeats: int = 1,
    seeds: Sequence[int] = RACE_SEEDS,
) -> dict[str, Standing]:
    """Run every side on every seed, and keep the quickest of `repeats` equal runs.

    Sides take turns, so a slow spell hits them alike.
    """
    standings = {side.name: Standing(tuned_rate(name, side, most_steps), []) for side in sides}
    for seed in seeds:
        rounds = [
            [side.run(standings[side.name].rate, seed, most_steps) for side in sides]
            for _ in range(repeats)
        ]
        for side, runs in zip(sides, zip(*rounds, strict=True), strict=True):
            standings[side.name].runs.append(quickest := min(runs, key=lambda run: run.seconds))
            print(f"{name}: {side.name}, seed {seed}: {quickest[:3]}", flush=True)
    return standings

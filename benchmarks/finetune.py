"""Isospectral fine-tuning against PEFT's OFT and LoRA and plain Adam, in equal time."""

import json
import os
import sys
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from statistics import fmean
from subprocess import PIPE, Popen

from benchmarks.page import figure, publish, table
from benchmarks.racing import TUNING_SEEDS, climb

METHODS = ("isospectral", "oft", "lora", "adam")
SECONDS = 90
SEEDS = range(5)
# About as many as the race takes: a shorter run favours a higher rate.
TUNING_STEPS = 55
READY = "ready for a step\n"
Result = dict[str, float]


def _steps(folder: Path, method: str, lr: float, *flags: str) -> Iterator[Result | None]:
    """Run the example. Yields None whenever it waits, and at last its result and peak memory."""
    texts = [folder / "wiki.valid.tokens", folder / "wiki.test.tokens"]
    flags = f"--method={method}", f"--lr={lr}", *flags
    command = [sys.executable, "-m", "benchmarks.contender", *texts, *flags]
    with Popen(command, stdin=PIPE, stdout=PIPE, text=True) as process:
        for line in process.stdout:
            if line == READY:
                yield None
                print(file=process.stdin, flush=True)
        _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise SystemExit(f"The run with {' '.join(flags)} failed.")
    yield {**json.loads(line), "memory": usage.ru_maxrss / 2**20}


def _in_turns(folder: Path, rates: dict[str, float], *flags: str) -> dict[str, Result]:
    """Run the methods a step at a time in turn, so that a slow spell hits them alike."""
    running = {method: _steps(folder, method, lr, *flags) for method, lr in rates.items()}
    results: dict[str, Result] = {}
    while waiting := [method for method in running if method not in results]:
        for method in waiting:
            if result := next(running[method]):
                results[method] = result
    return results


def _trial(folder: Path, method: str, lr: float, best: float) -> float:
    # A stride of its own puts all but the first of these windows outside the final test's.
    flags = f"--steps={TUNING_STEPS}", "--test-windows=13"
    runs = [_in_turns(folder, {method: lr}, *flags, f"--seed={seed}") for seed in TUNING_SEEDS[:2]]
    return round(fmean(run[method]["perplexity"] for run in runs), 2)


def tuned_rate(folder: Path, method: str) -> float:
    # Here, so that the other benchmarks need no extra `finetune`.
    from examples.finetune_language_model import RATES

    # Between two doublings the perplexity changes by more than it does between the methods.
    return climb(f"finetune: {method}", partial(_trial, folder, method), RATES[method], 2**0.5)


def _row(method: str, lr: float, runs: list[Result]) -> list[str]:
    return [
        method,
        f"{lr:g}",
        ", ".join(str(run["steps"]) for run in runs),
        figure(fmean(run["seconds"] / (run["steps"] - 1) for run in runs)),
        ", ".join(f"{run['perplexity']:.2f}" for run in runs),
        f"{fmean(run['perplexity'] for run in runs):.2f}",
        figure(max(run["memory"] for run in runs)),
    ]


def main(data_dir: Path | None) -> None:
    if data_dir is None:
        raise SystemExit("Give --data-dir a folder with wikitext-2/wiki.{valid,test}.tokens.")
    folder = data_dir / "wikitext-2"
    rates = {method: tuned_rate(folder, method) for method in METHODS}
    races = []
    for seed in SEEDS:
        flags = f"--seconds={SECONDS}", "--steps=10000", f"--seed={seed}"
        races.append(_in_turns(folder, rates, *flags))
        print(f"finetune, seed {seed}: {races[-1]}", flush=True)
    untrained = _in_turns(folder, {"adam": 0.0}, "--steps=1")["adam"]["perplexity"]
    header = ["Method", "lr", "Steps, by seed", "Seconds a step", "Perplexity, by seed", "Mean"]
    rows = [_row(method, lr, [race[method] for race in races]) for method, lr in rates.items()]
    first = ["as pretrained", "–", "0", "–", "–", f"{untrained:.2f}", "–"]
    publish("finetune", table([*header, "Peak memory (GiB)"], [first, *rows]))

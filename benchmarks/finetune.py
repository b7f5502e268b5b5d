"""Isospectral fine-tuning against PEFT's OFT and LoRA and plain Adam, in equal time."""

import json
import os
import subprocess
import sys
from functools import partial
from pathlib import Path
from statistics import fmean

from benchmarks.page import figure, publish, table
from benchmarks.racing import RACE_SEEDS, TUNING_SEEDS, climb

EXAMPLE = Path(__file__).parents[1] / "examples" / "finetune_language_model.py"
SECONDS = 90
TUNING_STEPS = 40
# The close race has every seed, and the others one.
SEEDS = {
    "isospectral": RACE_SEEDS,
    "oft": RACE_SEEDS,
    "lora": RACE_SEEDS[:1],
    "adam": RACE_SEEDS[:1],
}


def _run(folder: Path, method: str, lr: float, *flags: str) -> dict[str, float]:
    """The example's result and peak memory, from a process of its own."""
    texts = [folder / "wiki.valid.tokens", folder / "wiki.test.tokens"]
    command = [sys.executable, EXAMPLE, *texts, f"--method={method}", f"--lr={lr}", *flags]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        result = json.loads(process.stdout.readlines()[-1])  # type: ignore[union-attr]
        return {**result, "memory": os.wait4(process.pid, 0)[2].ru_maxrss / 2**20}


def _short_run(folder: Path, method: str, lr: float, best: float) -> float:
    # A stride of its own puts all but the first of these windows outside the final test's.
    flags = f"--steps={TUNING_STEPS}", "--test-windows=13", f"--seed={TUNING_SEEDS[0]}"
    return round(_run(folder, method, lr, *flags)["perplexity"], 2)


def tuned_rate(folder: Path, method: str) -> float:
    # Here, so that the other benchmarks need no extra `finetune`.
    from examples.finetune_language_model import RATES

    return climb(f"finetune: {method}", partial(_short_run, folder, method), RATES[method])


def _row(method: str, lr: float, runs: list[dict[str, float]]) -> list[str]:
    return [
        method,
        f"{lr:g}",
        ", ".join(str(run["steps"]) for run in runs),
        figure(fmean(run["seconds"] / (run["steps"] - 1) for run in runs)),
        ", ".join(f"{run['perplexity']:.2f}" for run in runs),
        figure(max(run["memory"] for run in runs)),
    ]


def main(data_dir: Path | None) -> None:
    if data_dir is None:
        raise SystemExit("Give --data-dir a folder with wikitext-2/wiki.{valid,test}.tokens.")
    folder = data_dir / "wikitext-2"
    rates = {method: tuned_rate(folder, method) for method in SEEDS}
    runs: dict[str, list[dict[str, float]]] = {method: [] for method in SEEDS}
    for seed in RACE_SEEDS:
        for method in (method for method in SEEDS if seed in SEEDS[method]):
            flags = f"--seconds={SECONDS}", "--steps=10000", f"--seed={seed}"
            runs[method].append(_run(folder, method, rates[method], *flags))
            print(f"finetune: {method}, seed {seed}: {runs[method][-1]}", flush=True)
    untrained = _run(folder, "adam", 0.0, "--steps=1")["perplexity"]
    header = ["Method", "lr", "Steps, by seed", "Seconds a step", "Perplexity, by seed"]
    rows = [_row(method, rates[method], runs[method]) for method in SEEDS]
    first = ["as pretrained", "–", "0", "–", f"{untrained:.2f}", "–"]
    publish("finetune", table([*header, "Peak memory (GiB)"], [first, *rows]))

"""Isospectral fine-tuning against PEFT's OFT and LoRA and plain Adam, in equal time."""

import json
import os
import subprocess
import sys
from functools import partial
from pathlib import Path

from benchmarks.page import figure, publish, table
from benchmarks.racing import climb

EXAMPLE = Path(__file__).parents[1] / "examples" / "finetune_language_model.py"
SECONDS = 30
TUNING_STEPS = 12
GUESSES = {"isospectral": 2e-4, "oft": 2e-3, "lora": 2e-3, "adam": 4e-4}


def _run(folder: Path, method: str, lr: float, *flags: str) -> dict[str, float]:
    """The example's result and peak memory, from a process of its own."""
    texts = [folder / "wiki.valid.tokens", folder / "wiki.test.tokens"]
    command = [sys.executable, EXAMPLE, *texts, f"--method={method}", f"--lr={lr}", *flags]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        result = json.loads(process.stdout.readlines()[-1])  # type: ignore[union-attr]
        return {**result, "memory": os.wait4(process.pid, 0)[2].ru_maxrss / 2**20}


def _short_run(folder: Path, method: str, lr: float, best: float) -> float:
    # A stride of its own puts all but the first of these windows outside the final test's.
    flags = f"--steps={TUNING_STEPS}", "--test-windows=7"
    return round(_run(folder, method, lr, *flags)["perplexity"], 2)


def rates(folder: Path) -> dict[str, float]:
    return {
        method: climb(f"finetune: {method}", partial(_short_run, folder, method), guess)
        for method, guess in GUESSES.items()
    }


def main(data_dir: Path | None) -> None:
    if data_dir is None:
        raise SystemExit("Give --data-dir a folder with wikitext-2/wiki.{valid,test}.tokens.")
    folder = data_dir / "wikitext-2"
    rows = [
        [
            "as pretrained",
            "–",
            0,
            "–",
            figure(_run(folder, "adam", 0.0, "--steps=1")["perplexity"]),
            "–",
        ]
    ]
    for method, lr in rates(folder).items():
        result = _run(folder, method, lr, f"--seconds={SECONDS}", "--steps=10000")
        pace = figure(result["seconds"] / (result["steps"] - 1))
        rows.append(
            [
                method,
                f"{lr:g}",
                result["steps"],
                pace,
                f"{result['perplexity']:.2f}",
                figure(result["memory"]),
            ]
        )
    publish(
        "finetune",
        table(["Method", "lr", "Steps", "Seconds a step", "Perplexity", "Peak memory (GiB)"], rows),
    )

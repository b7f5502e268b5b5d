"""The time and peak memory of a fine-tuning step, against PEFT's LoRA and OFT and plain AdamW."""

import json
import os
import sys
from collections.abc import Iterator
from pathlib import Path
from subprocess import PIPE, Popen

from benchmarks.page import figure, publish, table

METHODS = ("lora", "orthonormal-lora", "rotation", "oft", "adam")
STEPS = {"float32": 11, "bfloat16": 4}
READY = "ready for a step\n"
Result = dict[str, float]


def _steps(folder: Path, method: str, *flags: str) -> Iterator[Result | None]:
    """Run the example. Yields None whenever it waits, and at last its result and peak memory."""
    texts = [folder / "wiki.valid.tokens", folder / "wiki.test.tokens"]
    flags = f"--method={method}", "--test-windows=1", *flags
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


def _in_turns(folder: Path, *flags: str) -> dict[str, Result]:
    """Run the methods a step at a time in turn, so that a slow spell hits them alike."""
    running = {method: _steps(folder, method, *flags) for method in METHODS}
    results: dict[str, Result] = {}
    while waiting := [method for method in running if method not in results]:
        for method in waiting:
            if result := next(running[method]):
                results[method] = result
    return results


def main(data_dir: Path | None) -> None:
    if data_dir is None:
        raise SystemExit("Give --data-dir a folder with wikitext-2/wiki.{valid,test}.tokens.")
    header, rows = ["Method"], {method: [method] for method in METHODS}
    for dtype, steps in STEPS.items():
        results = _in_turns(data_dir / "wikitext-2", f"--dtype={dtype}", f"--steps={steps}")
        header += [f"{dtype}: seconds", "Over LoRA's", "Peak GiB"]
        for method, run in results.items():
            ratio = run["seconds"] / results["lora"]["seconds"]
            rows[method] += [figure(run["seconds"] / (steps - 1)), f"{ratio:.2f}×"]
            rows[method].append(figure(run["memory"]))
    publish("finetune-steps", table(header, rows.values()))

"""Fine-tuning at equal steps: whether one rate carries over, and the race against LoRA.

Nothing is timed, so the runs share the cores. Each result is kept in `runs/finetune`, and a
second call goes on from there. Delete that folder after a change to the code.
"""

import math
import os
from collections.abc import Iterable
from concurrent.futures import ProcessPoolExecutor
from functools import cache, partial
from multiprocessing import get_context
from pathlib import Path
from statistics import fmean
from typing import Any, NamedTuple

import joblib
import matplotlib.pyplot as plt
import torch

from benchmarks.page import DOCS, publish, table
from benchmarks.racing import RACE_SEEDS, TUNING_SEEDS
from geobis.recipes.lora.optimizer import FADE, MOMENTUM, default_rate

OURS, STEPS, LONG = "orthonormal-lora", 40, 160
MODELS = ("SmolLM2", "distilgpt2", "DistilBERT", "DINOv2")
MULTIPLES = (0.71, 1, 1.41, 2, 3)
ROTATION_RATE = 0.003
# Within 0.4% of its best on SmolLM2, to see how far it carries.
CONTROL_RATE = 0.014
LADDERS = {
    "lora": (0.005, 0.007, 0.01),
    "decayed-lora": (0.01, CONTROL_RATE, 0.02),
    "adam": (0.0003, 0.00042, 0.0006),
    "rotation": (ROTATION_RATE, 0.0042),
}
TITLES = {
    OURS: "Orthonormal LoRA",
    "rotation": "Rotation",
    "lora": "LoRA",
    "decayed-lora": "LoRA, with our decay",
    "adam": "AdamW",
}
_kept = joblib.Memory(DOCS.parent / "runs" / "finetune", verbose=0)


class Trial(NamedTuple):
    model: str
    method: str
    lr: float
    seed: int = TUNING_SEEDS[0]
    steps: int = STEPS


@cache
def _task(model: str, data_dir: Path) -> Any:
    # Here, so that the other benchmarks need no extra `finetune`.
    from benchmarks.pretrained import load

    return load(model, data_dir)


def _train(task: Any, trial: Trial) -> Any:
    from examples.finetune_language_model import prepare

    model = task.model()
    torch.manual_seed(trial.seed)
    if not trial.steps:
        return model
    model, optimizer = prepare(model, trial.method, trial.lr, trial.steps, task.layers)
    if trial.method == "decayed-lora":
        # Two factors decay here, so each takes half of what our one does.
        decay = FADE / 2 / (trial.lr * trial.steps)
        optimizer.param_groups[0].update(weight_decay=decay, betas=(MOMENTUM, 0.999))
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0, trial.steps)
    model.eval()
    for batch in task.batches(trial.seed, trial.steps):
        model(**batch).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()
    return model


@_kept.cache(ignore=["data_dir"])
def _run(data_dir: Path, trial: Trial) -> tuple[float, float]:
    """The score, and for SmolLM2 the loss on other text."""
    torch.set_num_threads(1)
    task = _task(trial.model, data_dir)
    model = _train(task, trial)
    score = task.score(model, tuning=trial.seed in TUNING_SEEDS)
    other = task.other_loss(model) if trial.model == "SmolLM2" else math.nan
    print(f"finetune: {trial}: {score:.3f}, {other:.3f}", flush=True)
    return score, other


def _run_kept(data_dir: Path, trial: Trial) -> tuple[float, float]:
    return _run(data_dir, trial)


Results = dict[Trial, tuple[float, float]]


def run_all(data_dir: Path, trials: Iterable[Trial]) -> Results:
    trials = list(dict.fromkeys(trials))
    with ProcessPoolExecutor(os.cpu_count(), get_context("spawn")) as pool:
        return dict(zip(trials, pool.map(partial(_run_kept, data_dir), trials), strict=True))


def _start(model: str, seed: int = TUNING_SEEDS[0]) -> Trial:
    return Trial(model, "none", 0.0, seed, 0)


def _ours(model: str, multiple: float, steps: int = STEPS) -> Trial:
    return Trial(model, OURS, multiple * default_rate(steps), steps=steps)


def carry_trials() -> dict[str, dict[float, Trial]]:
    rows = {model: {each: _ours(model, each) for each in MULTIPLES} for model in MODELS}
    long = {each: _ours("distilgpt2", each, LONG) for each in (0.71, 1, 1.41)}
    rotations = {
        f"Rotation: {model}": {
            each: Trial(model, "rotation", each * ROTATION_RATE) for each in (1, 3)
        }
        for model in MODELS
    }
    controls = {
        f"LoRA, with our decay: {model}": {1: Trial(model, "decayed-lora", CONTROL_RATE)}
        for model in MODELS
    }
    return {**rows, f"distilgpt2, {LONG} steps": long, **rotations, **controls}


def ladder_trials() -> dict[str, list[Trial]]:
    others = {
        method: [Trial("SmolLM2", method, lr) for lr in rates] for method, rates in LADDERS.items()
    }
    return {OURS: [_ours("SmolLM2", each) for each in (0.5, *MULTIPLES[:3])], **others}


def race_trials(results: Results) -> dict[str, list[Trial]]:
    chosen = {
        f"{TITLES[method]}, tuned": min(ladder_trials()[method], key=results.get)
        for method in ("lora", "decayed-lora")
    }
    chosen[f"{TITLES[OURS]}, by default"] = _ours("SmolLM2", 1)
    return {title: [trial._replace(seed=s) for s in RACE_SEEDS] for title, trial in chosen.items()}


def _carry_table(results: Results) -> str:
    rows = []
    for title, trials in carry_trials().items():
        model = trials[1].model
        scores = {each: results[trial][0] for each, trial in trials.items()}
        start, best = results[_start(model)][0], min(scores.values())
        if model == "DINOv2":
            start, best = 100 - start, 100 - best
            scores = {each: 100 - error for each, error in scores.items()}
        cells = [f"{scores[each]:.2f}" if each in scores else "" for each in MULTIPLES]
        gap = f"{abs(scores[1] / best - 1):.1%}" if len(scores) > 2 else ""
        rows.append([title, f"{start:.2f}", *cells, gap])
    return table(["Model", "Start", *(f"{each}×" for each in MULTIPLES), "1× from the best"], rows)


def _race_table(results: Results, race: dict[str, list[Trial]]) -> str:
    start, before = results[_start("SmolLM2", RACE_SEEDS[0])]
    rows = [["As pretrained", "", "", f"{start:.2f}", "", ""]]
    for title, trials in race.items():
        scores, others = zip(*(results[trial] for trial in trials), strict=True)
        change = fmean(scores) / fmean(results[trial][0] for trial in race["LoRA, tuned"]) - 1
        listed = ", ".join(f"{score:.2f}" for score in scores)
        risen = ", ".join(f"{other - before:.3f}" for other in others)
        rate, mean = f"{trials[0].lr:g}", f"{fmean(scores):.2f}"
        rows.append([title, rate, listed, mean, f"{change:+.1%}", risen])
    header = ["Method", "lr", "Perplexity, by seed", "Mean", "Against LoRA", "Forgetting, by seed"]
    return table(header, rows)


def _plot(results: Results) -> None:
    picture, axes = plt.subplots(figsize=(6, 4), layout="constrained")
    before = results[_start("SmolLM2")][1]
    for method, trials in ladder_trials().items():
        scores, others = zip(*(results[trial] for trial in trials), strict=True)
        axes.plot([other - before for other in others], scores, "o-", label=TITLES[method])
    axes.set(xlabel="Forgetting: the rise of the loss on other text", ylabel="Perplexity")
    axes.legend(loc="upper center")
    picture.savefig(DOCS / "images" / "forgetting.png", dpi=110)


def _folder(data_dir: Path | None) -> Path:
    if data_dir is None:
        raise SystemExit("Give --data-dir a folder with wikitext-2 and cifar-10-batches-bin.")
    return data_dir


def rates(data_dir: Path | None) -> None:
    carried = [trial for row in carry_trials().values() for trial in row.values()]
    results = run_all(_folder(data_dir), [*map(_start, MODELS), *carried])
    publish("finetune-rates", _carry_table(results))


def main(data_dir: Path | None) -> None:
    starts = [_start("SmolLM2"), _start("SmolLM2", RACE_SEEDS[0])]
    tuned = [trial for ladder in ladder_trials().values() for trial in ladder]
    results = run_all(_folder(data_dir), [*starts, *tuned])
    race = race_trials(results)
    results |= run_all(_folder(data_dir), [trial for trials in race.values() for trial in trials])
    publish("finetune", _race_table(results, race))
    _plot(results)

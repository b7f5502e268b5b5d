"""What `rotate_model` saves of SmolLM2's perplexity under 4-bit inputs, and under 4-bit weights."""

import copy
import time
from pathlib import Path
from statistics import fmean
from typing import Any

import torch
import transformers
from torch import Tensor

import geobis
from benchmarks.page import figure, publish, table
from benchmarks.racing import RACE_SEEDS
from examples.rotate_language_model import perplexity, windows_of

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
BITS, GROUP_SIZE, TEST_WINDOWS = 4, 64, 16


def model_and_text(data_dir: Path | None) -> tuple[Any, Tensor, Tensor]:
    """The model, and windows of WikiText-2 to calibrate on and to test on."""
    if data_dir is None:
        raise SystemExit("Give --data-dir a folder with wikitext-2.")
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
    calibration, test = (
        windows_of(data_dir / "wikitext-2" / f"wiki.{split}.tokens", tokenizer)
        for split in ("valid", "test")
    )
    model = transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    return model, calibration, test[:: len(test) // TEST_WINDOWS][:TEST_WINDOWS]


def _quantised(model: Any, test: Tensor, weight_only: bool) -> float:
    if not weight_only:
        return perplexity(model, test, "inputs", BITS, None)
    from torchao.quantization import IntxWeightOnlyConfig, PerGroup, quantize_

    quantize_(model.model.layers, IntxWeightOnlyConfig(torch.int4, PerGroup(GROUP_SIZE)))
    return perplexity(model, test)


@torch.no_grad()
def main(section: str, weight_only: bool, data_dir: Path | None) -> None:
    original, calibration, test = model_and_text(data_dir)
    exact, logits = perplexity(original, test), original(test[:1]).logits
    unrotated = _quantised(copy.deepcopy(original), test, weight_only)
    rows = [
        ["Not quantised", f"{exact:.2f}", "", "", ""],
        ["No rotation", f"{unrotated:.2f}", figure(unrotated - exact), "", ""],
    ]
    form = {"weight_only": weight_only, "group_size": GROUP_SIZE if weight_only else None}
    for name, options in {"Random Hadamard": {"steps": 0}, "`rotate_model`": {}}.items():
        scores, differences, seconds = [], [], []
        for seed in RACE_SEEDS:
            model, begin = copy.deepcopy(original), time.perf_counter()
            geobis.rotate_model(model, calibration, seed=seed, progress=False, **form, **options)
            seconds.append(time.perf_counter() - begin)
            differences.append((model(test[:1]).logits - logits).abs().max().item())
            scores.append(_quantised(model, test, weight_only))
            print(name, seed, scores[-1], seconds[-1], flush=True)
        by_seed, lost = ", ".join(f"{score:.2f}" for score in scores), fmean(scores) - exact
        rows.append(
            [name, by_seed, figure(lost), f"{max(differences):.0e}", figure(fmean(seconds))]
        )
    header = ["", "Perplexity, by seed", "Lost", "Largest change of a float logit", "Seconds"]
    publish(section, table(header, rows))

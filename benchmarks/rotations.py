"""What `rotate_model` saves of a language model's perplexity, under real quantisers."""

import copy
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor

import geobis
from benchmarks.page import publish, table
from examples.rotate_language_model import perplexity, windows_of
from geobis.recipes.rotating.decoders import decoder_of
from geobis.recipes.rotating.objectives import Formats
from geobis.recipes.rotating.rounding import Format
from geobis.recipes.rotating.trials import simulated

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
PYTHIA = "EleutherAI/pythia-70m"
BITS, GROUP_SIZE, DOWN_BLOCK = 4, 64, 128
TEST_WINDOWS, GPTQ_WINDOWS = 24, 32
# The defaults were chosen with seed 0, on the validation split.
SEED = 1


def model_and_text(name: str, data_dir: Path | None) -> tuple[Any, Tensor, Tensor]:
    """The model, and windows of WikiText-2 to calibrate on and to test on."""
    if data_dir is None:
        raise SystemExit("Give --data-dir a folder with wikitext-2.")
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    calibration, test = (
        windows_of(data_dir / "wikitext-2" / f"wiki.{split}.tokens", tokenizer)
        for split in ("valid", "test")
    )
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    return model, calibration, _some(test, TEST_WINDOWS)


def _some(windows: Tensor, count: int) -> Tensor:
    return windows[:: len(windows) // count][:count]


def torchao_w4(model: Any) -> None:
    from torchao.quantization import IntxWeightOnlyConfig, PerGroup, quantize_

    quantize_(model.get_decoder().layers, IntxWeightOnlyConfig(torch.int4, PerGroup(GROUP_SIZE)))


def torchao_w4a8(model: Any) -> None:
    from torchao.quantization import Int8DynamicActivationIntxWeightConfig, PerGroup, quantize_

    config = Int8DynamicActivationIntxWeightConfig(torch.int4, PerGroup(GROUP_SIZE))
    quantize_(model.get_decoder().layers, config)


def gptq(calibration: Tensor) -> Callable[[Any], object]:
    from llmcompressor import oneshot
    from llmcompressor.modifiers.gptq import GPTQModifier

    weights = {"num_bits": BITS, "group_size": GROUP_SIZE, "strategy": "group", "symmetric": True}
    groups = {"blocks": {"targets": ["Linear"], "weights": weights}}
    windows = _some(calibration, GPTQ_WINDOWS)
    rows = [{"input_ids": ids, "attention_mask": torch.ones_like(ids)} for ids in windows]
    return lambda model: oneshot(
        model=model,
        dataset=torch.utils.data.DataLoader(rows, batch_size=8),
        recipe=GPTQModifier(config_groups=groups, ignore=["lm_head"]),
    )


def main(section: str, name: str, data_dir: Path | None) -> None:
    original, calibration, test = model_and_text(name, data_dir)
    exact = perplexity(original, test)
    w4a4 = simulated(decoder_of(original), Formats(Format(BITS, GROUP_SIZE), Format(BITS)))
    calls = []

    def rotated(label: str, **options: Any) -> Any:
        model = copy.deepcopy(original)
        begin = time.perf_counter()
        geobis.rotate_model(model, calibration, seed=SEED, progress=False, **options)
        if report := getattr(model, "rotation_report", None):
            seconds = round(time.perf_counter() - begin)
            change = (model(test[:1]).logits - original(test[:1]).logits).abs().max()
            calls.append([label, report["chosen"], seconds, f"{change:.0e}"])
            print(calls[-1], report, flush=True)
        return model

    def row(label: str, quantiser: Any, *models: Any) -> list[str]:
        scores = []
        for model in map(copy.deepcopy, models):
            quantiser(model)
            scores.append(perplexity(model, test))
        rival = min(scores[:2]) - exact
        ours = [f"{score:.2f} ({(score - exact) / rival:.2f}×)" for score in scores[2:]]
        print(label, scores, ours, flush=True)
        return [label, *(f"{score:.2f}" for score in scores[:2]), *ours]

    torch.set_grad_enabled(False)
    untold = original, rotated("", steps=0), rotated("The default call")
    groups = {"group_size": GROUP_SIZE}
    for_weights = rotated("W4, torchao", weight_only=True, **groups)
    for_bytes = rotated("W4A8, torchao", quantiser=torchao_w4a8, activation_bits=8, **groups)
    down = {"down_hadamard": DOWN_BLOCK}
    hadamard_with_down = rotated("", steps=0, **down)
    for_nibbles = rotated("W4A4, simulated", **down, **groups)
    for_gptq = rotated("W4, GPTQ", quantiser=gptq(calibration), weight_only=True, **groups)
    rows = [
        row("W4, torchao", torchao_w4, *untold, for_weights),
        row("W4A8, torchao", torchao_w4a8, *untold, for_bytes),
        row("W4A4, simulated", w4a4, original, hadamard_with_down, untold[2], for_nibbles),
        row("W4, GPTQ", gptq(calibration), *untold, for_gptq),
    ]
    publish(
        section,
        f"Not quantised, the perplexity is {exact:.2f}.",
        table(["Quantiser", "No rotation", "Hadamard", "The default call", "A told call"], rows),
        table(["Call", "It chose", "Seconds", "Largest change of a float logit"], calls),
    )

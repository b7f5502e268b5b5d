"""Rotate a language model so that it quantises well, save it, and print its perplexities.

    python examples/rotate_language_model.py HuggingFaceTB/SmolLM2-135M-Instruct text.txt rotated

The first half of the text calibrates, and the second tests. It needs the extra `finetune`.
"""

import argparse
import json
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor

import geobis

LENGTH = 256


def windows_of(path: Path, tokenizer: Any) -> Tensor:
    ids = torch.tensor(tokenizer(path.read_text("utf-8-sig"), verbose=False)["input_ids"])
    return ids[: len(ids) // LENGTH * LENGTH].view(-1, LENGTH)


def rounded(rows: Tensor, bits: int, group_size: int | None) -> Tensor:
    """To the nearest symmetric integers, with a scale for each group of a row."""
    parts = []
    for group in rows.float().split(group_size or rows.shape[-1], -1):
        step = group.abs().amax(-1, keepdim=True).clamp(min=1e-30) / (2 ** (bits - 1) - 1)
        parts.append((group / step).round() * step)
    return torch.cat(parts, -1).to(rows.dtype)


@torch.no_grad()
def perplexity(model: Any, windows: Tensor, part: str = "", *form: Any) -> float:
    """With the blocks' `"weights"` rounded, or the `"inputs"` of q, k, v, gate and up."""
    with ExitStack() as stack:
        for name, module in model.model.layers.named_modules():
            if part == "inputs" and name.endswith("layernorm"):
                stack.enter_context(module.register_forward_hook(lambda _, x, y: rounded(y, *form)))
            if part == "weights" and name.endswith("_proj"):
                stack.callback(setattr, module.weight, "data", module.weight.data)
                module.weight.data = rounded(module.weight, *form)
        losses = [model(row, labels=row).loss for row in windows.to(model.device).split(1)]
    return torch.stack(losses).mean().exp().item()


def main(words: Sequence[str] | None = None) -> dict[str, float]:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="a name on the Hugging Face Hub, or a folder")
    parser.add_argument("text", type=Path, help="a file of plain text in UTF-8")
    parser.add_argument("output", nargs="?", default="rotated", help="the folder to write")
    parser.add_argument("--weight-only", action="store_true")
    parser.add_argument("--bits", type=int, default=4)
    parser.add_argument("--group-size", type=int)
    parser.add_argument("--steps", type=int, default=3000)
    parser.add_argument("--test-windows", type=int, default=16)
    given = parser.parse_args(words)
    tokenizer = transformers.AutoTokenizer.from_pretrained(given.model)
    try:
        calibration, test = windows_of(given.text, tokenizer).tensor_split(2)
    except (OSError, UnicodeError) as error:
        parser.error(f"{given.text} cannot be read as UTF-8 text: {error}")
    if not len(test):
        parser.error(f"{given.text} has fewer than {2 * LENGTH} tokens")
    model = transformers.AutoModelForCausalLM.from_pretrained(given.model, dtype=torch.float32)
    test, form = test[: given.test_windows], {"bits": given.bits, "group_size": given.group_size}
    part = "weights" if given.weight_only else "inputs"

    def scores(name: str) -> dict[str, float]:
        quantised = perplexity(model, test, part, *form.values())
        return {name: perplexity(model, test), f"{name}, with {given.bits}-bit {part}": quantised}

    before = scores("original")
    geobis.rotate_model(model, calibration, given.steps, weight_only=given.weight_only, **form)
    model.save_pretrained(given.output)
    tokenizer.save_pretrained(given.output)
    return before | scores("rotated")


if __name__ == "__main__":
    print(json.dumps(main(), indent=1))

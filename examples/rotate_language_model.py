"""Rotate a language model so that it quantises well, save it, and print its perplexities.

    python examples/rotate_language_model.py HuggingFaceTB/SmolLM2-135M-Instruct text.txt small \
        --quantise W4A16

The first half of the text calibrates, and the second tests. It needs the extra `quantise`.
"""

import argparse
import copy
import json
import math
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor, nn

import geobis

LENGTH = 256


def windows_of(path: Path, tokenizer: Any) -> Tensor:
    ids = torch.tensor(tokenizer(path.read_text("utf-8-sig"), verbose=False)["input_ids"])
    return ids[: len(ids) // LENGTH * LENGTH].view(-1, LENGTH)


@torch.no_grad()
def perplexity(model: Any, windows: Tensor) -> float:
    losses = [model(row, labels=row).loss for row in windows.to(model.device).split(1)]
    return torch.stack(losses).mean().exp().item()


def quantise_(model: Any, preset: str, group_size: int) -> Any:
    """Round the blocks' layers to the nearest level, with `compressed-tensors`."""
    from compressed_tensors import quantization

    scheme = quantization.preset_name_to_scheme(preset, ["Linear"])
    if scheme.weights.group_size:
        scheme.weights.group_size = group_size
    config = quantization.QuantizationConfig(config_groups={preset: scheme}, ignore=["lm_head"])
    quantization.apply_quantization_config(model, config, show_progress=False)
    for layer in filter(quantization.utils.is_module_quantized, model.modules()):
        groups = layer.weight.data.view(*layer.weight_scale.shape, -1)
        scales, _ = quantization.utils.calculate_qparams(*groups.aminmax(dim=-1), scheme.weights)
        layer.weight_scale.data.copy_(scales)
    return model


def save_quantised(model: Any, folder: Path) -> None:
    from compressed_tensors import ModelCompressor

    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    model.save_pretrained(folder)
    compressor.update_config(folder)


def arguments() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="a name on the Hugging Face Hub, or a folder")
    parser.add_argument("text", type=Path, help="a file of plain text in UTF-8")
    parser.add_argument("output", nargs="?", type=Path, default="rotated", help="a folder to write")
    parser.add_argument(
        "--quantise",
        choices=["W4A16", "W4A8", "W8A8"],
        help="the bits of weights and activations; without it the model is saved unrounded",
    )
    parser.add_argument("--weight-only", action="store_true", help="without --quantise")
    parser.add_argument("--bits", type=int, default=4, help="of the weights, without --quantise")
    parser.add_argument("--group-size", type=int, help="how many weights share a scale")
    parser.add_argument("--steps", type=int, default=1000)
    parser.add_argument("--test-windows", type=int, default=16)
    return parser


def main(words: Sequence[str] | None = None) -> dict[str, float]:
    parser = arguments()
    given = parser.parse_args(words)
    tokenizer = transformers.AutoTokenizer.from_pretrained(given.model)
    try:
        calibration, test = windows_of(given.text, tokenizer).tensor_split(2)
    except (OSError, UnicodeError) as error:
        parser.error(f"{given.text} cannot be read as UTF-8 text: {error}")
    if not len(test):
        parser.error(f"{given.text} has fewer than {2 * LENGTH} tokens")
    test = test[: given.test_windows]
    load = partial(transformers.AutoModelForCausalLM.from_pretrained, dtype=torch.float32)
    model = load(given.model)
    rotate = partial(geobis.rotate_model, model, calibration, given.steps)
    scores = {"original": perplexity(model, test)}
    if given.quantise:
        if any(each.ndim > 2 for each in model.parameters()):
            parser.error("--quantise cannot round experts. Leave it out, and use llmcompressor.")
        widths = [each.in_features for each in model.modules() if isinstance(each, nn.Linear)]
        group_size = given.group_size or math.gcd(128, *widths)
        if math.gcd(*widths) % group_size:
            parser.error(f"--group-size must divide {math.gcd(*widths)}, as the layers' widths do")
        quantiser = partial(quantise_, preset=given.quantise, group_size=group_size)
        scores["quantised"] = perplexity(quantiser(copy.deepcopy(model)), test)
        bits, activation_bits = map(int, given.quantise[1:].split("A"))
        rotate(
            quantiser=quantiser,
            bits=bits,
            group_size=group_size if bits == 4 else None,
            weight_only=activation_bits == 16,
            activation_bits=activation_bits,
        )
        dtype = transformers.AutoConfig.from_pretrained(given.model).dtype
        save_quantised(quantiser(model.to(dtype or torch.float32)), given.output)
    else:
        rotate(bits=given.bits, group_size=given.group_size, weight_only=given.weight_only)
        model.save_pretrained(given.output)
    tokenizer.save_pretrained(given.output)
    return scores | {"as saved": perplexity(load(given.output), test)}


if __name__ == "__main__":
    print(json.dumps(main(), indent=1))

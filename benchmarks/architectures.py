"""The small models of the race against Muon, each from its own start, and their data."""

from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor, nn

from examples.language_model import BATCH, CONTEXT, HEAD_SIZE, Transformer, windows_of
from geobis.experiments.supervised.data import load_images

IMAGES = 64


def _decoder(width: int) -> dict[str, Any]:
    heads = dict.fromkeys(("num_attention_heads", "num_key_value_heads"), width // HEAD_SIZE)
    sizes = {"vocab_size": 256, "hidden_size": width, "num_hidden_layers": 2}
    return {**sizes, **heads, "max_position_embeddings": CONTEXT, "use_cache": False}


def _llama(width: int) -> nn.Module:
    config = transformers.LlamaConfig(**_decoder(width), intermediate_size=width // 24 * 64)
    return transformers.LlamaForCausalLM(config)


def _gpt2(width: int) -> nn.Module:
    dropouts = dict.fromkeys(("resid_pdrop", "embd_pdrop", "attn_pdrop"), 0.0)
    tokens = {"vocab_size": 256, "bos_token_id": 0, "eos_token_id": 0, "use_cache": False}
    sizes = {"n_positions": CONTEXT, "n_embd": width, "n_layer": 2, "n_head": width // HEAD_SIZE}
    return transformers.GPT2LMHeadModel(transformers.GPT2Config(**dropouts, **tokens, **sizes))


def _mixtral(width: int) -> nn.Module:
    experts = {
        "num_local_experts": 4,
        "num_experts_per_tok": 2,
        "intermediate_size": 4 * width // 3,
    }
    return transformers.MixtralForCausalLM(transformers.MixtralConfig(**_decoder(width), **experts))


def _resnet(width: int) -> nn.Module:
    stages = {"hidden_sizes": [width // 3, 2 * width // 3, 4 * width // 3], "depths": [1, 1, 1]}
    config = transformers.ResNetConfig(
        **stages, embedding_size=width // 3, layer_type="basic", num_labels=10
    )
    return transformers.ResNetForImageClassification(config)


RESNET = "ResNet"
MODELS: dict[str, Callable[[int], nn.Module]] = {
    "Our example": Transformer,
    "Llama": _llama,
    "GPT-2": _gpt2,
    "Mixtral": _mixtral,
    RESNET: _resnet,
}


class Text:
    """Bytes of WikiText-2. The score is the loss, in nats a byte."""

    def __init__(self, data_dir: Path) -> None:
        self.training, test = (
            windows_of((data_dir / "wikitext-2" / f"wiki.{split}.tokens").read_bytes())
            for split in ("valid", "test")
        )
        self.held_out = test[:: len(test) // 2048][:2048]

    def loss(
        self, model: nn.Module, generator: torch.Generator, share: slice = slice(None)
    ) -> Tensor:
        chosen = torch.randint(len(self.training), (BATCH,), generator=generator)[share]
        return self._loss(model, self.training[chosen])

    def _loss(self, model: nn.Module, windows: Tensor) -> Tensor:
        if isinstance(model, Transformer):
            return model(windows)
        logits = model(windows[:, :-1]).logits.float()
        return nn.functional.cross_entropy(logits.flatten(0, 1), windows[:, 1:].flatten())

    def score(self, model: nn.Module, tuning: bool) -> float:
        parts = self.held_out[int(tuning) :: 2].split(64)
        return torch.stack([self._loss(model, part) for part in parts]).mean().item()


class Pictures:
    """CIFAR-10's first batch, mirrored and shifted. The score is the error, in percent."""

    def __init__(self, data_dir: Path) -> None:
        self.data = load_images("cifar10-first-batch", data_dir)

    def loss(self, model: nn.Module, generator: torch.Generator) -> Tensor:
        chosen = torch.randint(len(self.data.training), (IMAGES,), generator=generator)
        across, down, mirror = (torch.randint(5, (3,), generator=generator) - 2).tolist()
        images = self.data.training[chosen].roll((across, down), (2, 3))
        logits = model(images.flip(3) if mirror % 2 else images).logits
        return nn.functional.cross_entropy(logits, self.data.training_labels[chosen])

    def score(self, model: nn.Module, tuning: bool) -> float:
        images, labels = (
            part[int(tuning) :: 2] for part in (self.data.validation, self.data.validation_labels)
        )
        guesses = [model(part).logits.argmax(1) for part in images.split(500)]
        return 100 * (torch.cat(guesses) != labels).float().mean().item()


@cache
def data_of(model: str, data_dir: Path | None) -> Text | Pictures:
    if data_dir is None:
        raise SystemExit("Give --data-dir a folder with wikitext-2 and cifar-10-batches-bin.")
    return Pictures(data_dir) if model == RESNET else Text(data_dir)

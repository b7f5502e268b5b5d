"""Four pretrained models, each with a task to learn, and held-out data to score it on."""

import copy
import math
from collections.abc import Iterator
from functools import cached_property
from pathlib import Path
from pydoc_data.topics import topics
from statistics import fmean
from typing import Any

import torch
import transformers
from sklearn.linear_model import LogisticRegression
from torch import Tensor

from geobis.experiments.supervised.data import load_images

Batch = dict[str, Tensor]
LENGTH = 128
# Python's own manual is English that is always at hand, and is unlike an encyclopaedia.
OTHER_TEXT = " ".join(" ".join(sorted(set(topics.values()))).split())


def _spread(rows: Tensor, count: int) -> Tensor:
    return rows[:: len(rows) // count][:count]


class Task:
    """`layers` names the attention's projections. A score is a cost: the lower the better."""

    kind: Any
    batch_size = 2

    def __init__(self, name: str, layers: list[str], data_dir: Path) -> None:
        self.name, self.layers, self.data_dir = name, layers, data_dir

    @cached_property
    def pretrained(self) -> Any:
        return self.kind.from_pretrained(self.name, dtype=torch.float32).eval()

    def model(self) -> Any:
        """A fresh copy, with no dropout."""
        return copy.deepcopy(self.pretrained)

    def batches(self, seed: int, steps: int) -> Iterator[Batch]:
        generator = torch.Generator().manual_seed(seed)
        order = torch.randperm(len(self.training), generator=generator)
        for indices in order.split(self.batch_size)[:steps]:
            yield self.batch(indices, generator)


class NextToken(Task):
    """WikiText-2, from its validation split to its test split. The score is the perplexity."""

    kind = transformers.AutoModelForCausalLM
    test_windows = 32

    @cached_property
    def tokenizer(self) -> Any:
        return transformers.AutoTokenizer.from_pretrained(self.name)

    def _windows(self, text: str) -> Tensor:
        tokens = self.tokenizer(text, add_special_tokens=False, verbose=False).input_ids
        return torch.tensor(tokens).unfold(0, LENGTH, LENGTH)

    def _split(self, name: str) -> Tensor:
        path = self.data_dir / "wikitext-2" / f"wiki.{name}.tokens"
        return self._windows(path.read_text(encoding="utf-8"))

    @cached_property
    def training(self) -> Tensor:
        return self._split("valid")

    @cached_property
    def _test(self) -> Tensor:
        return self._split("test")

    @cached_property
    def _other(self) -> Tensor:
        return _spread(self._windows(OTHER_TEXT), 8)

    def _inputs(self, windows: Tensor, generator: torch.Generator) -> Batch:
        return {"input_ids": windows, "labels": windows}

    def batch(self, indices: Tensor, generator: torch.Generator) -> Batch:
        return self._inputs(self.training[indices], generator)

    @torch.no_grad()
    def _loss(self, model: Any, windows: Tensor) -> float:
        generator = torch.Generator().manual_seed(0)
        return fmean(model(**self._inputs(part, generator)).loss for part in windows.split(4))

    def score(self, model: Any, tuning: bool) -> float:
        """Rates are tuned on half as many windows, none of which is among the final ones."""
        windows = _spread(self._test[tuning::2], self.test_windows // (1 + tuning))
        return math.exp(self._loss(model, windows))

    def other_loss(self, model: Any) -> float:
        return self._loss(model, self._other)


class MaskedToken(NextToken):
    """The same text, with 15% of the tokens hidden. The score is their perplexity."""

    kind = transformers.AutoModelForMaskedLM
    test_windows = 128
    batch_size = 4

    def _inputs(self, windows: Tensor, generator: torch.Generator) -> Batch:
        marks = self.tokenizer.cls_token_id, self.tokenizer.sep_token_id
        hidden = torch.rand(windows.shape, generator=generator) < 0.15
        hidden[:, [0, -1]] = False
        inputs = windows.masked_fill(hidden, self.tokenizer.mask_token_id)
        inputs[:, [0, -1]] = torch.tensor(marks)
        return {"input_ids": inputs, "labels": windows.masked_fill(~hidden, -100)}


class Pictures(Task):
    """CIFAR-10 at 56×56, under a head that is fitted first. The score is the error in percent."""

    kind = transformers.AutoModelForImageClassification
    batch_size = 32

    @cached_property
    def _images(self) -> Any:
        return load_images("cifar10-first-batch", self.data_dir)

    @property
    def training(self) -> Tensor:
        return self._images.training

    @staticmethod
    def _pixels(images: Tensor) -> Tensor:
        # The model expects a deviation of about 1.
        return torch.nn.functional.interpolate(images / 0.225, size=56, mode="bicubic")

    @cached_property
    @torch.no_grad()
    def pretrained(self) -> Any:
        model = self.kind.from_pretrained(self.name, num_labels=10).eval()
        features: list[Tensor] = []
        with model.classifier.register_forward_pre_hook(lambda _, seen: features.append(seen[0])):
            for images in self.training[:2000].split(100):
                model(self._pixels(images))
        head = LogisticRegression(C=0.01, max_iter=1000)
        head.fit(torch.cat(features), self._images.training_labels[:2000])
        model.classifier.weight.copy_(torch.from_numpy(head.coef_))
        model.classifier.bias.copy_(torch.from_numpy(head.intercept_))
        return model

    def batch(self, indices: Tensor, generator: torch.Generator) -> Batch:
        labels = self._images.training_labels[indices]
        return {"pixel_values": self._pixels(self.training[indices]), "labels": labels}

    @torch.no_grad()
    def score(self, model: Any, tuning: bool) -> float:
        chosen = torch.arange(int(tuning), 3000, 2)
        parts = self._images.validation[chosen].split(100)
        guesses = torch.cat([model(self._pixels(part)).logits.argmax(1) for part in parts])
        return 100 * (guesses != self._images.validation_labels[chosen]).float().mean().item()


TASKS = {
    "SmolLM2": (
        NextToken,
        "HuggingFaceTB/SmolLM2-135M-Instruct",
        ["q_proj", "k_proj", "v_proj", "o_proj"],
    ),
    "distilgpt2": (NextToken, "distilbert/distilgpt2", ["attn.c_attn", "attn.c_proj"]),
    "DistilBERT": (
        MaskedToken,
        "distilbert/distilbert-base-uncased",
        ["q_lin", "k_lin", "v_lin", "out_lin"],
    ),
    "DINOv2": (Pictures, "facebook/dinov2-small", ["q_proj", "k_proj", "v_proj", "o_proj"]),
}


def load(title: str, data_dir: Path) -> Task:
    kind, name, layers = TASKS[title]
    return kind(name, layers, data_dir)

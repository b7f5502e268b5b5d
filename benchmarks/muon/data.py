"""What the models of the race learn: a dictionary's text, and CIFAR-10's pictures."""

import gzip
import random
import re
from pathlib import Path

import pooch
import tokenizers
import torch
from torch import Tensor, nn

from geobis.experiments.supervised.data import load_images

CONTEXT = 64
# Half of the held-out examples score the tuning, and the other half the race.
HELD_OUT_WINDOWS = 1024


def _tokens(dictionary: Path, vocabulary: int) -> Tensor:
    """The dictionary's entries, shuffled, in a byte-pair vocabulary that is learnt from them."""
    stored = pooch.os_cache("geobis") / f"gcide-{vocabulary}.pt"
    if not stored.exists():
        text = gzip.decompress(dictionary.read_bytes()).decode("latin-1")
        text = text.replace("[1913 Webster]", "")
        entries = [" ".join(entry.split()) + "\n" for entry in re.split(r"\n\n(?=\S)", text)]
        random.Random(0).shuffle(entries)
        tokenizer = tokenizers.ByteLevelBPETokenizer()
        tokenizer.train_from_iterator(entries, vocabulary, show_progress=False)
        numbers = [number for entry in tokenizer.encode_batch(entries) for number in entry.ids]
        stored.parent.mkdir(parents=True, exist_ok=True)
        torch.save(torch.tensor(numbers, dtype=torch.int32), stored)
    return torch.load(stored).long()


class Text:
    """The GNU Collaborative International Dictionary of English. No run sees a window twice."""

    def __init__(self, data_dir: Path, vocabulary: int) -> None:
        windows = _tokens(data_dir / "gcide.dict.dz", vocabulary).unfold(0, CONTEXT + 1, CONTEXT)
        self.held_out = windows[:HELD_OUT_WINDOWS]
        self.training = windows[HELD_OUT_WINDOWS:]

    def batches(self, steps: int, size: int, seed: int) -> Tensor:
        order = torch.randperm(len(self.training), generator=torch.Generator().manual_seed(seed))
        return order[: steps * size].view(steps, size)

    def loss(self, model: nn.Module, batch: Tensor) -> Tensor:
        return self._loss(model, self.training[batch])

    def _loss(self, model: nn.Module, windows: Tensor) -> Tensor:
        logits = model(windows[:, :-1]).logits
        return nn.functional.cross_entropy(logits.flatten(0, 1), windows[:, 1:].flatten())

    def score(self, model: nn.Module, tuning: bool) -> float:
        """The held-out loss, in nats a token."""
        parts = self.held_out[int(tuning) :: 2].split(32)
        return torch.stack([self._loss(model, part) for part in parts]).mean().item()


class Pictures:
    """CIFAR-10's first batch, mirrored and shifted."""

    def __init__(self, data_dir: Path, counts_errors: bool) -> None:
        self.data = load_images("cifar10-first-batch", data_dir)
        self.counts_errors = counts_errors

    def batches(self, steps: int, size: int, seed: int) -> Tensor:
        generator = torch.Generator().manual_seed(seed)
        return torch.randint(len(self.data.training), (steps, size), generator=generator)

    def loss(self, model: nn.Module, batch: Tensor) -> Tensor:
        across, down, mirror = (batch[:3] % 5 - 2).tolist()
        images = self.data.training[batch].roll((across, down), (2, 3))
        logits = model(images.flip(3) if mirror % 2 else images).logits
        return nn.functional.cross_entropy(logits, self.data.training_labels[batch])

    def score(self, model: nn.Module, tuning: bool) -> float:
        """The held-out loss, or the share of wrong answers."""
        images = self.data.validation[int(tuning) :: 2]
        labels = self.data.validation_labels[int(tuning) :: 2]
        logits = torch.cat([model(part).logits for part in images.split(500)])
        if self.counts_errors:
            return (logits.argmax(1) != labels).float().mean().item()
        return nn.functional.cross_entropy(logits, labels).item()

"""Each supervised task's model, batches, loss and score."""

import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import torch
from torch import Tensor
from torch.nn import functional

from geobis.experiments.errors import InputError
from geobis.experiments.settings import (
    Adapter,
    Adding,
    Copy,
    Deep,
    OnImages,
    PermutedPixels,
    Supervised,
    Thin,
)
from geobis.experiments.supervised import models
from geobis.experiments.supervised.data import CLASSES, Images, load_images

Batch = tuple[Tensor, Tensor]

SYMBOLS = 8
RECALLED = 10
SEQUENCES_HELD_OUT = 1000
# Above every seed that a run may have, so that none trains on the held-out sequences.
HELD_OUT_SEED = 2**32 - 1
EVALUATION_BATCH = 250
PRINCIPAL_SAMPLE = 2000


def _cross_entropy(logits: Tensor, labels: Tensor) -> Tensor:
    return functional.cross_entropy(logits.flatten(0, -2), labels.flatten())


def _accuracy(logits: Tensor, labels: Tensor) -> Tensor:
    return (logits.argmax(-1) == labels).double().mean()


@dataclass(frozen=True)
class Task:
    model: models.Network
    batches: Iterator[Batch]
    validation: Batch
    metric: str = "accuracy"
    loss: Callable[[Tensor, Tensor], Tensor] = _cross_entropy
    score: Callable[[Tensor, Tensor], Tensor] = _accuracy

    @torch.no_grad()
    def evaluate(self) -> float:
        inputs, targets = self.validation
        with torch.nn.utils.parametrize.cached():
            outputs = torch.cat([self.model(chunk) for chunk in inputs.split(EVALUATION_BATCH)])
        return float(self.score(outputs, targets))


def build_task(settings: Supervised, data_dir: Path | None = None) -> Task:
    """A fresh model and stream of batches, which depend only on the task's keys and the seed."""
    torch.manual_seed(settings.seed)
    generator = torch.Generator().manual_seed(settings.seed)
    if isinstance(settings, OnImages):
        return _image_task(settings, load_images(settings.data, data_dir), generator)

    held_out = torch.Generator().manual_seed(HELD_OUT_SEED)
    if isinstance(settings, Copy):
        draw = partial(copy_batch, settings.delay)
        model = models.OrthogonalRNN(settings, SYMBOLS + 1, SYMBOLS, RECALLED, signed=True)
        task = partial(Task, metric="recall")
    else:
        assert isinstance(settings, Adding)
        draw = partial(adding_batch, settings.length)
        model = models.OrthogonalRNN(settings, 2, 1, 1, signed=False)
        task = partial(Task, metric="mse", loss=functional.mse_loss, score=functional.mse_loss)
    batches = (draw(settings.batch_size, generator) for _ in itertools.count())
    return task(model, batches, draw(SEQUENCES_HELD_OUT, held_out))


def copy_batch(delay: int, count: int, generator: torch.Generator) -> Batch:
    """Ten symbols, then `delay` steps that end with a cue, then ten steps to recall them in."""
    symbols = torch.randint(SYMBOLS, (count, RECALLED), generator=generator)
    sequences = torch.zeros(count, 2 * RECALLED + delay, SYMBOLS + 1)
    sequences[:, :RECALLED] = functional.one_hot(symbols, SYMBOLS + 1)
    sequences[:, -RECALLED - 1, SYMBOLS] = 1
    return sequences, symbols


def adding_batch(length: int, count: int, generator: torch.Generator) -> Batch:
    """Uniform numbers, of which one in each half is marked. The target is the sum of those two."""
    numbers = torch.rand(count, length, generator=generator)
    marks = torch.zeros(count, length)
    for start, stop in ((0, length // 2), (length // 2, length)):
        marks.scatter_(1, torch.randint(start, stop, (count, 1), generator=generator), 1.0)
    return torch.stack([numbers, marks], dim=2), (numbers * marks).sum(1, keepdim=True)


def _image_task(settings: OnImages, images: Images, generator: torch.Generator) -> Task:
    count = len(images.training)
    pixels = images.training[0].numel()
    if settings.batch_size > count:
        raise InputError(f"'batch_size' must be at most {count}, the size of {settings.data}.")
    order = torch.randperm(pixels, generator=torch.Generator().manual_seed(0))

    def present(batch: Tensor) -> Tensor:
        return batch.flatten(1)[:, order, None] if isinstance(settings, PermutedPixels) else batch

    def batches() -> Iterator[Batch]:
        whole = count - count % settings.batch_size
        while True:
            epoch = torch.randperm(count, generator=generator)[:whole]
            for chosen in epoch.view(-1, settings.batch_size):
                batch = images.training.index_select(0, chosen)
                yield present(batch), images.training_labels[chosen]

    model: models.Network
    if isinstance(settings, PermutedPixels):
        model = models.OrthogonalRNN(settings, 1, CLASSES, 1, signed=True)
    elif isinstance(settings, Adapter):
        model = models.AdaptedConvolutions(images.training.shape[1], settings.rank)
    elif isinstance(settings, Deep):
        model = models.DeepNetwork(pixels, settings.hidden, settings.depth)
        if settings.fixed_ends:
            model.fix_ends(images.training[:PRINCIPAL_SAMPLE])
    elif isinstance(settings, Thin):
        model = models.ThinNetwork(pixels, settings.hidden)
    else:
        model = models.OrthogonalMLP(pixels)
    return Task(model, batches(), (present(images.validation), images.validation_labels))

"""Orthogonal convolutions against plain ones and orthogonium's: by the step, and certified."""

import math
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from orthogonium.layers import AdaptiveOrthoConv2d, OrthoLinear
from torch import Tensor, nn

import geobis
from benchmarks.page import figure, publish, table
from benchmarks.racing import TUNING_SEEDS, climb
from benchmarks.timing import Step, milliseconds
from examples.lipschitz_classifier import attack, margin_loss, margins
from geobis.experiments.supervised.data import load_images
from geobis.nn import MaxMin, OrthogonalConv2d

LAYERS = {"plain": nn.Conv2d, "geobis": OrthogonalConv2d, "orthogonium": AdaptiveOrthoConv2d}
# Channels, the image's side, and the batch.
STEP_SIZES = [(64, 32, 128), (64, 32, 8), (256, 8, 128), (256, 8, 8)]
# Inputs, outputs, kernel size and stride.
NETWORK = [
    (3, 32, 4, 2),
    (32, 32, 3, 1),
    (32, 96, 3, 2),
    (96, 96, 3, 1),
    (96, 192, 2, 2),
    (192, 256, 2, 2),
]
RADIUS, MARGIN, BATCH, SHIFT = 36 / 255, 0.5, 128, 2
SECONDS, TURN = 300, 10
TUNING_STEPS, TUNING_HELD_OUT, ATTACKED = 400, 1000, 200


def _optimizer(side: str, model: nn.Module, lr: float, **patterns: Any) -> torch.optim.Optimizer:
    if side == "geobis":
        return geobis.Adam(geobis.param_groups(model, **patterns), lr)
    return torch.optim.Adam(model.parameters(), lr, fused=True)


def _layer_step(side: str, channels: int, size: int, batch: int) -> Step:
    layer = LAYERS[side](channels, channels, 3, padding=1, padding_mode="circular")
    optimizer = _optimizer(side, layer, 1e-3)
    inputs, slopes = torch.randn(2, batch, channels, size, size)
    inputs.requires_grad_()

    def step() -> None:
        optimizer.zero_grad()
        inputs.grad = None
        layer(inputs).backward(slopes)
        optimizer.step()

    return step


def step_times(_: Path | None) -> None:
    rows = []
    for sizes in STEP_SIZES:
        plain, *others = milliseconds({s: _layer_step(s, *sizes) for s in LAYERS}, 2).values()
        ratios = (figure(each / plain) + "×" for each in others)
        rows.append(["{0} channels, {1}×{1}, batch {2}".format(*sizes), figure(plain), *ratios])
    publish("convolution-steps", table(["Layer", "Plain, ms", "geobis", "orthogonium"], rows))


def _batches(images: Tensor, labels: Tensor, seed: int) -> Iterator[tuple[Tensor, Tensor]]:
    """Half of each batch is mirrored, and all of it is shifted."""
    generator = torch.Generator().manual_seed(seed)
    while True:
        chosen = torch.randperm(len(images), generator=generator)[:BATCH]
        batch = images[chosen]
        batch[::2] = batch[::2].flip(3)
        shifts = torch.randint(-SHIFT, SHIFT + 1, (2,), generator=generator).tolist()
        yield batch.roll(shifts, (2, 3)), labels[chosen]


class Runner:
    """One side's network, trained a step at a time."""

    def __init__(self, side: str, lr: float, seed: int, images: Tensor, labels: Tensor) -> None:
        torch.manual_seed(seed)
        self.model = nn.Sequential()
        for inputs, outputs, size, stride in NETWORK:
            padding = (size - stride + 1) // 2
            self.model.extend([LAYERS[side](inputs, outputs, size, stride, padding), MaxMin()])
        self.model.append(nn.Flatten())
        self.model.add_module("head", (nn.Linear if side == "geobis" else OrthoLinear)(1024, 10))
        self.optimizer = _optimizer(side, self.model, lr, orthogonal="head.weight")
        self.batches, self.lr = _batches(images, labels, seed), lr
        self.steps, self.seconds = 0, 0.0

    def step(self, progress: float) -> None:
        """The rate rises over the first twentieth of the run, and then falls to zero."""
        begin = time.perf_counter()
        for group in self.optimizer.param_groups:
            group["lr"] = self.lr * min(20 * progress, 1 - progress)
        images, labels = next(self.batches)
        self.optimizer.zero_grad()
        margin_loss(self.model(images), labels, MARGIN).backward()
        self.optimizer.step()
        self.steps, self.seconds = self.steps + 1, self.seconds + time.perf_counter() - begin

    def radii(self, images: Tensor, labels: Tensor) -> Tensor:
        """The radius that each image is certified for. It is negative for a mistake."""
        self.model.eval().requires_grad_(False)
        logits = torch.cat([self.model(chunk) for chunk in images.split(500)])
        return margins(logits, labels) / math.sqrt(2)


def _tuned_rate(side: str, images: Tensor, labels: Tensor) -> float:
    def uncertified(lr: float, _: float) -> float:
        cut = -TUNING_HELD_OUT
        runner = Runner(side, lr, TUNING_SEEDS[0], images[:cut], labels[:cut])
        for step in range(TUNING_STEPS):
            runner.step(step / TUNING_STEPS)
        return (runner.radii(images[cut:], labels[cut:]) <= RADIUS).sum().item() / TUNING_HELD_OUT

    return climb(f"certified: {side}", uncertified, 4e-3)


def _row(side: str, runner: Runner, images: Tensor, labels: Tensor) -> list[object]:
    radii = runner.radii(images, labels)
    # Those nearest to the edge, on each side of it. The second lot shows that the attack bites.
    inside = radii.where(radii > RADIUS, math.inf).topk(ATTACKED, largest=False).indices
    outside = radii.where(radii > 0, math.inf).topk(ATTACKED, largest=False).indices
    with nn.utils.parametrize.cached():
        lots = [
            attack(runner.model, images[at], labels[at], RADIUS, 20) for at in (inside, outside)
        ]
    shares = (f"{(radii > least).float().mean():.1%}" for least in (0, RADIUS))
    return [side, f"{runner.lr:g}", runner.steps, *shares, *(int(lot.sum()) for lot in lots)]


def certified(data_dir: Path | None) -> None:
    data = load_images("cifar10-first-batch", data_dir)
    training = data.training, data.training_labels
    runners = {
        side: Runner(side, _tuned_rate(side, *training), 0, *training)
        for side in ("geobis", "orthogonium")
    }
    # The sides take turns, so that a slow spell of the machine hits them alike.
    for until in range(TURN, SECONDS + 1, TURN):
        for runner in runners.values():
            while runner.seconds < until:
                runner.step(runner.seconds / SECONDS)
    header = ["Layers", "lr", "Steps", "Accuracy", "Certified"]
    header += [f"Flipped, of {ATTACKED} {lot}" for lot in ("certified", "others")]
    rows = [_row(*each, data.validation, data.validation_labels) for each in runners.items()]
    publish("certified", table(header, rows))

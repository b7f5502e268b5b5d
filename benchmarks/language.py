"""One training run of the example's transformer on WikiText-2, under any of the contenders."""

import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple
from unittest.mock import patch

import torch
from torch import Tensor, nn

import geobis
from benchmarks.racing import TUNING_SEEDS
from benchmarks.timing import milliseconds, stepper
from examples.language_model import BATCH, HIDDEN, Transformer, schedule, windows_of

# AdamW's default, which every side has on its free weights.
DECAY = 0.01
FIXED_NORM = {"shape": (1, -1), "radius": "start"}
# The sides take turns this often in a run, so that a slow spell of the machine hits them alike.
TURNS = 20


class Settings(NamedTuple):
    """What each side has tuned."""

    #: The hidden matrices' first entries, as a multiple of PyTorch's default ones.
    scale: float
    #: One minus their momentum's decay.
    intake: float
    #: AdamW's rate for everything else.
    free_lr: float
    lr: float


Build = Callable[[Transformer, Settings], list[torch.optim.Optimizer]]


class Float32Muon(torch.optim.Muon):
    """PyTorch's Muon with no cast to bfloat16, whose products many processors only emulate."""

    def step(self, closure: Any = None) -> Any:
        with patch.object(Tensor, "bfloat16", Tensor.clone):
            return super().step(closure)


def _sorted(model: Transformer) -> tuple[list[nn.Parameter], list[nn.Parameter]]:
    hidden = [each for name, each in model.named_parameters() if fnmatchcase(name, HIDDEN)]
    return hidden, [each for each in model.parameters() if each not in set(hidden)]


def adamw(model: Transformer, settings: Settings) -> list[torch.optim.Optimizer]:
    hidden, rest = _sorted(model)
    own = {"params": hidden, "lr": settings.lr, "betas": (1 - settings.intake, 0.999)}
    return [torch.optim.AdamW([own, {"params": rest}], settings.free_lr, fused=True)]


@cache
def _muons() -> list[Any]:
    """PyTorch's Muon as it is, and in float32: whichever is faster here comes first."""
    steps = {kind: stepper(kind, (192, 768)) for kind in (torch.optim.Muon, Float32Muon)}
    times = milliseconds(steps, 0.2)
    print("Muon's step in ms:", {kind.__name__: spent for kind, spent in times.items()})
    return sorted(times, key=times.__getitem__)


def muon(model: Transformer, settings: Settings, place: int = 0) -> list[torch.optim.Optimizer]:
    hidden, rest = _sorted(model)
    own = _muons()[place](hidden, settings.lr, momentum=1 - settings.intake)
    return [own, torch.optim.AdamW(rest, settings.free_lr, fused=True)]


def ours(manifold: str, kind: Any = geobis.Muon, **options: Any) -> Build:
    def build(model: Transformer, settings: Settings) -> list[torch.optim.Optimizer]:
        held, free = geobis.param_groups(model, **{manifold: {HIDDEN: options}})
        decay = 1 - settings.intake
        held |= {"momentum": decay} if kind is geobis.Muon else {"betas": (decay, 0.999)}
        return [kind([held, {**free, "lr": settings.free_lr}], settings.lr, weight_decay=DECAY)]

    return build


@cache
def _texts(data_dir: Path | None) -> tuple[Tensor, Tensor, Tensor]:
    """Windows to train on, to score the race on, and to score the tuning on."""
    if data_dir is None:
        raise SystemExit("Give --data-dir a folder with wikitext-2/wiki.{valid,test}.tokens.")
    training, test = (
        windows_of((data_dir / "wikitext-2" / f"wiki.{split}.tokens").read_bytes())
        for split in ("valid", "test")
    )
    spread = test[:: len(test) // 2048]
    return training, spread[:2048:2], spread[1:2048:2]


@dataclass
class Training:
    """A run that goes on a turn at a time. Its curve has (step, seconds, loss) after each."""

    build: Build
    settings: Settings
    seed: int
    width: int
    steps: int
    data_dir: Path | None
    curve: list[tuple[int, float, float]] = field(default_factory=list)

    def turns(self) -> Iterator[None]:
        training, racing, tuning = _texts(self.data_dir)
        held_out = tuning if self.seed in TUNING_SEEDS else racing
        torch.manual_seed(self.seed)
        model, seconds = Transformer(self.width), 0.0
        batches = torch.randint(len(training), (self.steps, BATCH))
        for matrix in _sorted(model)[0]:
            matrix.data *= self.settings.scale
        optimizers = self.build(model, self.settings)
        schedulers = [schedule(optimizer, self.steps) for optimizer in optimizers]
        for turn, some in enumerate(torch.arange(self.steps).tensor_split(TURNS), 1):
            begin = time.perf_counter()
            for batch in batches[some]:
                model.zero_grad()
                model(training[batch]).backward()
                for optimizer, scheduler in zip(optimizers, schedulers, strict=True):
                    optimizer.step()
                    scheduler.step()
            seconds += time.perf_counter() - begin
            if turn == TURNS or held_out is racing:
                scored = held_out if turn == TURNS else held_out[::8]
                with torch.no_grad():
                    loss = torch.stack([model(part) for part in scored.split(64)]).mean().item()
                self.curve.append((int(some[-1]) + 1, seconds, loss))
            yield

    @property
    def seconds(self) -> float:
        return self.curve[-1][1]

    @property
    def loss(self) -> float:
        return self.curve[-1][2]


def in_turns(*runs: Training) -> tuple[Training, ...]:
    """Take the runs to their ends."""
    for _ in zip(*(run.turns() for run in runs), strict=True):
        pass
    return runs

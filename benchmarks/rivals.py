"""PyTorch's Muon and AdamW, set up for a model as a careful user would, and one training run."""

import math
import re
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple
from unittest.mock import patch

import torch
from torch import Tensor, nn

import geobis
from benchmarks.architectures import MODELS, data_of
from benchmarks.racing import TUNING_SEEDS, climb
from examples.language_model import schedule

WIDTH, STEPS = 192, 200
WIDE, LONG = 512, 2000
# The sides take turns this often in a run, so that a slow spell of the machine hits them alike.
TURNS = 20
Build = Callable[[nn.Module, int], list[torch.optim.Optimizer]]


class Rates(NamedTuple):
    """What a rival has tuned, in this order."""

    hidden: float
    embeddings: float
    head: float
    rest: float
    #: One minus the hidden matrices' momentum.
    intake: float


def _matrices(name: str, tensor: Tensor) -> list[Tensor]:
    """Views with the outputs as rows: one for each expert, and each part of a fused weight."""
    if re.search(r"\.c_(attn|proj|fc)\.", name):
        tensor = tensor.T
    parts = 3 if "c_attn" in name else 2 if "gate_up" in name else 1
    stack = tensor if tensor.ndim == 3 else [tensor.flatten(1)]
    return [part for matrix in stack for part in matrix.chunk(parts)]


def _role(name: str, parameter: Tensor) -> str:
    if parameter.ndim < 2 or re.search(r"embedder|mlp\.gate\.", name):
        return "rest"
    if re.search("head|classifier", name):
        return "head"
    return "embeddings" if re.search("embed|wte|wpe|bytes|positions", name) else "hidden"


class ViewingMuon(torch.optim.Muon):
    """PyTorch's Muon, which takes only matrices, on views of any hidden weight.

    It keeps its cast to bfloat16 where the processor has such products.
    """

    def __init__(self, named: list[tuple[str, Tensor]], **options: Any) -> None:
        self.named = named
        super().__init__([view for name, p in named for view in _matrices(name, p.data)], **options)

    def step(self, closure: Any = None) -> Any:
        gradients = (view for name, p in self.named for view in _matrices(name, p.grad))
        for view, gradient in zip(self.param_groups[0]["params"], gradients, strict=True):
            view.grad = gradient
        if torch.cpu._is_avx512_bf16_supported():
            return super().step()
        with patch.object(Tensor, "bfloat16", Tensor.clone):
            return super().step()


def rival(rates: Rates, muon: bool = True) -> Build:
    def build(model: nn.Module, _: int) -> list[torch.optim.Optimizer]:
        named: dict[str, list[tuple[str, Tensor]]] = {role: [] for role in Rates._fields[:4]}
        for name, parameter in model.named_parameters():
            named[_role(name, parameter)].append((name, parameter))
        groups = [{"params": own, "lr": getattr(rates, role)} for role, own in named.items()]
        groups[0] |= {"betas": (1 - rates.intake, 0.95), "weight_decay": 0.1}
        free = [group for group in groups[muon:] if group["params"]]
        adam = torch.optim.AdamW(free, betas=(0.9, 0.95), weight_decay=0, fused=True)
        hidden = ViewingMuon(named["hidden"], lr=rates.hidden, momentum=1 - rates.intake)
        return [hidden, adam] if muon else [adam]

    return build


def ours(model: nn.Module, steps: int) -> list[torch.optim.Optimizer]:
    return [geobis.Muon(model, steps=steps)]


@dataclass
class Training:
    """A run that goes on a turn at a time. Its curve has (step, seconds, score) after each."""

    model: str
    build: Build
    seed: int
    data_dir: Path | None
    width: int = WIDTH
    steps: int = STEPS
    plotted: bool = False
    curve: list[tuple[int, float, float]] = field(default_factory=list)

    def turns(self) -> Iterator[None]:
        torch.manual_seed(self.seed)
        model, data = MODELS[self.model](self.width), data_of(self.model, self.data_dir)
        optimizers, seconds = self.build(model, self.steps), 0.0
        schedulers = [schedule(optimizer, self.steps) for optimizer in optimizers]
        generator = torch.Generator().manual_seed(self.seed)
        # The wide run would take hours in float32.
        halved = self.width > WIDTH and torch.cpu._is_avx512_bf16_supported()
        for turn, some in enumerate(torch.arange(self.steps).tensor_split(TURNS), 1):
            begin = time.perf_counter()
            for _ in some:
                model.train().zero_grad()
                with torch.autocast("cpu", enabled=halved):
                    loss = data.loss(model, generator)
                loss.backward()
                for optimizer, scheduler in zip(optimizers, schedulers, strict=True):
                    optimizer.step()
                    scheduler.step()
            seconds += time.perf_counter() - begin
            if turn == TURNS or self.plotted:
                with torch.no_grad():
                    score = data.score(model.eval(), self.seed in TUNING_SEEDS)
                self.curve.append((int(some[-1]) + 1, seconds, score))
            yield

    @property
    def seconds(self) -> float:
        return self.curve[-1][1]

    @property
    def score(self) -> float:
        return self.curve[-1][2]


def in_turns(*runs: Training) -> tuple[Training, ...]:
    """Take the runs to their ends."""
    for _ in zip(*(run.turns() for run in runs), strict=True):
        pass
    return runs


@cache
def _trial(model: str, rates: Rates, muon: bool, data_dir: Path | None, *sizes: int) -> float:
    (run,) = in_turns(Training(model, rival(rates, muon), TUNING_SEEDS[0], data_dir, *sizes))
    return round(run.score, 4) if math.isfinite(run.score) else math.inf


def tuned(model: str, data_dir: Path | None, muon: bool = True) -> Rates:
    """Each rate in turn, with the others at their best so far. AdamW borrows Muon's free rates."""
    rates = Rates(0.08 if model == "Our example" else 0.02, 0.04, 0.008, 0.02, 0.1)
    if not muon:
        rates = tuned(model, data_dir)._replace(hidden=0.002, intake=0.2)
    roles = {_role(*each) for each in MODELS[model](WIDTH).named_parameters()}
    for name in Rates._fields if muon else ["hidden"]:

        def cost(value: float, _: float, name: str = name, rates: Rates = rates) -> float:
            return _trial(model, rates._replace(**{name: value}), muon, data_dir)

        if name in (*roles, "intake"):
            key = f"{model}: {'Muon' if muon else 'AdamW'}: {name}"
            rates = rates._replace(**{name: climb(key, cost, getattr(rates, name))})
    return rates


def tuned_when_long(model: str, data_dir: Path | None) -> Rates:
    """Muon's rates for the long run: the short one's, times a factor tuned at the usual width."""
    short = tuned(model, data_dir)

    def times(factor: float) -> Rates:
        return Rates(*(rate * factor for rate in short[:4]), short.intake)

    def cost(factor: float, _: float) -> float:
        return _trial(model, times(factor), True, data_dir, WIDTH, LONG)

    return times(climb(f"{model}, {LONG} steps: Muon: factor", cost, 0.36))

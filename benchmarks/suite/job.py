"""What a job of the suite is, and one training run of it."""

import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from pathlib import Path

import torch
from torch import Tensor, nn

from benchmarks.racing import RACE_SEEDS, TUNING_SEEDS

#: Gives the function that takes one step, for a model and a number of steps.
Build = Callable[[nn.Module, int], Callable[[], object]]


class Job(ABC):
    title: str
    #: What `score` measures. The lower the better.
    unit: str
    steps: int
    #: The lowest of the four rates that AdamW tries.
    lowest_rate: float
    #: The seeds that tune it, and those of the race. A job that is quick, and so noisy, has more.
    tuning_seeds: tuple[int, ...] = TUNING_SEEDS[:1]
    race_seeds: tuple[int, ...] = RACE_SEEDS[:2]

    def __init__(self, data_dir: Path) -> None:
        self.data_dir = data_dir

    @abstractmethod
    def model(self) -> nn.Module: ...

    @abstractmethod
    def loss(self, model: nn.Module) -> Tensor:
        """That of a new batch, which is drawn with PyTorch's global generator."""

    @abstractmethod
    def score(self, model: nn.Module, tuning: bool) -> float:
        """Rates are tuned on one half of any held-out data, and the race is scored on the other."""


class SmallJob(Job):
    tuning_seeds, race_seeds = TUNING_SEEDS, RACE_SEEDS


class Run:
    """A seed gives each optimizer the same start and the same batches."""

    def __init__(self, job: Job, build: Build, seed: int) -> None:
        self.job = job
        self.build = build
        self.seed = seed
        self.seconds = 0.0

    def steps(self) -> Iterator[None]:
        torch.manual_seed(self.seed)
        self.model = self.job.model().train()
        step = self.build(self.model, self.job.steps)
        for _ in range(self.job.steps):
            begin = time.process_time()
            self.model.zero_grad()
            self.job.loss(self.model).backward()
            step()
            self.seconds += time.process_time() - begin
            yield

    def final_score(self) -> float:
        for _ in self.steps():
            pass
        torch.manual_seed(0)
        with torch.no_grad():
            return self.job.score(self.model.eval(), tuning=self.seed in TUNING_SEEDS)


def some(count: int, *tensors: Tensor) -> list[Tensor]:
    """The same random rows of each tensor."""
    rows = torch.randint(len(tensors[0]), (count,))
    return [tensor[rows] for tensor in tensors]

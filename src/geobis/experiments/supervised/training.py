"""Trains a supervised task."""

import time
from pathlib import Path
from statistics import fmean
from typing import Any

from torch import nn
from torch.optim import Optimizer

from geobis.experiments import replicas
from geobis.experiments.checkpoints import Checkpoint
from geobis.experiments.errors import InputError
from geobis.experiments.results import Observer, Result, trace
from geobis.experiments.settings import Supervised
from geobis.experiments.supervised.optimizers import build_optimizers, constraint_error
from geobis.experiments.supervised.schedules import measured_costs, scheduled_shares
from geobis.experiments.supervised.tasks import Task, build_task
from geobis.optim.sampled.schedule import REFRESH_INTERVAL

WARM_UP_STEPS = 2


def train(
    settings: Supervised,
    data_dir: Path | None = None,
    observer: Observer | None = None,
    kept_at: Path | None = None,
    **options: Any,
) -> Result:
    """Train to `settings.target` or for `settings.steps`. `options` go to the optimizer."""
    checkpoint = Checkpoint(kept_at)
    options = warm_up(settings, data_dir, WARM_UP_STEPS, **options)
    training = _Training(settings, build_task(settings, data_dir), options)
    curve = trace(settings, training, checkpoint, observer)
    moments = training.means("second_moment")
    ratios = training.means("ratio_to_uniform")
    return Result(
        metric=training.metric,
        curve=curve,
        constraint_error=constraint_error(training.task.model, settings),
        second_moment=sum(moments) if moments else None,
        ratio_to_uniform=fmean(ratios) if ratios else None,
        optimizer_seconds=sum(training.spent),
        scheduled_share=fmean(training.shares) if training.shares else None,
    )


class _Training:
    def __init__(self, settings: Supervised, task: Task, options: dict[str, Any]) -> None:
        self.settings = settings
        self.task = task
        self.metric = task.metric
        self.optimizers: list[Any] = build_optimizers(task.model, settings, **options)
        self.model: nn.Module = task.model
        if replicas.count() > 1:
            self.model = nn.parallel.DistributedDataParallel(task.model)
        self.statistics: dict[str, list[float]] = {}
        #: The optimizers' seconds in each step.
        self.spent: list[float] = []
        self.shares: list[float] = []

    def advance(self, step: int) -> None:
        self.spent.append(take_step(self.task, self.model, self.optimizers))
        if self.settings.budget == "scheduled" and (step - 1) % REFRESH_INTERVAL == 0:
            self.shares.extend(scheduled_shares(self.optimizers[0]))
        if self.settings.statistics:
            for key, value in self.optimizers[0].statistics().items():
                self.statistics.setdefault(key, []).append(value)

    def evaluate(self) -> float:
        return replicas.leader(self.task.evaluate())

    def cpu_clock(self) -> float:
        return time.process_time()

    def means(self, name: str) -> list[float]:
        """A statistic's mean over the steps, for each weight."""
        series = self.statistics.items()
        return [fmean(values) for key, values in series if key.endswith(f"/{name}")]

    def state_dict(self) -> dict[str, Any]:
        return {
            "model": self.task.model.state_dict(),
            "optimizers": [optimizer.state_dict() for optimizer in self.optimizers],
            "statistics": self.statistics,
            "spent": self.spent,
            "shares": self.shares,
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.task.model.load_state_dict(state["model"])
        for optimizer, stored in zip(self.optimizers, state["optimizers"], strict=True):
            optimizer.load_state_dict(stored)
        self.statistics = state["statistics"]
        self.spent = state["spent"]
        self.shares = state["shares"]
        # The batches follow from the seed, and take little time to draw again.
        for _ in self.spent:
            next(self.task.batches)


def take_step(task: Task, model: nn.Module, optimizers: list[Optimizer]) -> float:
    """One step on each replica's share of the next batch. Returns the optimizers' seconds."""
    inputs, targets = next(task.batches)
    share = slice(replicas.rank(), None, replicas.count())
    task.loss(model(inputs[share]), targets[share]).backward()
    started = time.perf_counter()
    for optimizer in optimizers:
        optimizer.step()
        optimizer.zero_grad()
    return time.perf_counter() - started


def warm_up(
    settings: Supervised, data_dir: Path | None, steps: int, **options: Any
) -> dict[str, Any]:
    """Check the settings on a throwaway model. Its steps compile the kernels off the clock.

    Returns the options, with measured costs if a schedule has none.
    """
    if settings.batch_size % replicas.count():
        raise InputError(f"'batch_size' must be a multiple of the {replicas.count()} processes.")
    task = build_task(settings, data_dir)
    if settings.budget == "scheduled" and "costs" not in options | (settings.options or {}):
        fixed = {"budget": "auto", "design": settings.design or "bernoulli"}
        timed: list[Any] = build_optimizers(task.model, settings, **options | fixed)
        options["costs"] = measured_costs(timed[0], lambda: take_step(task, task.model, timed))
    optimizers = build_optimizers(task.model, settings, **options)
    for _ in range(steps):
        take_step(task, task.model, optimizers)
    return options

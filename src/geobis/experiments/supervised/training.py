"""Trains a supervised task."""

import time
from collections import defaultdict
from pathlib import Path
from statistics import fmean
from typing import Any

from torch import nn
from torch.optim import Optimizer

from geobis.experiments import replicas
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
    **options: Any,
) -> Result:
    """Train to `settings.target` or for `settings.steps`. `options` go to the optimizer."""
    options = warm_up(settings, data_dir, WARM_UP_STEPS, **options)

    task = build_task(settings, data_dir)
    optimizers: list[Any] = build_optimizers(task.model, settings, **options)
    model: nn.Module = task.model
    if replicas.count() > 1:
        model = nn.parallel.DistributedDataParallel(model)
    statistics = defaultdict(list)
    spent, shares = [], []

    def advance(step: int) -> None:
        spent.append(take_step(task, model, optimizers))
        if settings.budget == "scheduled" and (step - 1) % REFRESH_INTERVAL == 0:
            shares.extend(scheduled_shares(optimizers[0]))
        if settings.statistics:
            for key, value in optimizers[0].statistics().items():
                statistics[key].append(value)

    def means(name: str) -> list[float]:
        return [fmean(values) for key, values in statistics.items() if key.endswith(f"/{name}")]

    curve = trace(
        settings, task.metric, advance, lambda: replicas.leader(task.evaluate()), observer
    )
    moments, ratios = means("second_moment"), means("ratio_to_uniform")
    return Result(
        metric=task.metric,
        curve=curve,
        constraint_error=constraint_error(task.model, settings),
        second_moment=sum(moments) if moments else None,
        ratio_to_uniform=fmean(ratios) if ratios else None,
        optimizer_seconds=sum(spent),
        scheduled_share=fmean(shares) if shares else None,
    )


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

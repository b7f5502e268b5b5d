"""Trains a supervised task."""

from collections import defaultdict
from pathlib import Path
from statistics import fmean
from typing import Any

from torch import nn
from torch.optim import Optimizer

import geobis
from geobis.experiments import replicas
from geobis.experiments.errors import InputError
from geobis.experiments.results import Observer, Result, trace
from geobis.experiments.settings import Supervised
from geobis.experiments.supervised.optimizers import build_optimizers, orthogonal_layers
from geobis.experiments.supervised.tasks import Task, build_task

WARM_UP_STEPS = 2


def train(
    settings: Supervised,
    data_dir: Path | None = None,
    observer: Observer | None = None,
    **options: Any,
) -> Result:
    """Train to `settings.target` or for `settings.steps`. `options` go to the optimizer."""
    warm_up(settings, data_dir, WARM_UP_STEPS, **options)

    task = build_task(settings, data_dir)
    optimizers: list[Any] = build_optimizers(task.model, settings, **options)
    model: nn.Module = task.model
    if replicas.count() > 1:
        model = nn.parallel.DistributedDataParallel(model)
    statistics = defaultdict(list)

    def advance(_: int) -> None:
        take_step(task, model, optimizers)
        if settings.statistics:
            for key, value in optimizers[0].statistics().items():
                statistics[key].append(value)

    def means(name: str) -> list[float]:
        return [fmean(values) for key, values in statistics.items() if key.endswith(f"/{name}")]

    curve = trace(
        settings, task.metric, advance, lambda: replicas.leader(task.evaluate()), observer
    )
    weights = [layer.weight.detach() for layer in orthogonal_layers(task.model)]
    moments, ratios = means("second_moment"), means("ratio_to_uniform")
    return Result(
        metric=task.metric,
        curve=curve,
        constraint_error=max(geobis.constraint_error(weight) for weight in weights),
        second_moment=sum(moments) if moments else None,
        ratio_to_uniform=fmean(ratios) if ratios else None,
    )


def take_step(task: Task, model: nn.Module, optimizers: list[Optimizer]) -> None:
    """One step on the task's next batch, of which each replica takes its share."""
    inputs, targets = next(task.batches)
    share = slice(replicas.rank(), None, replicas.count())
    task.loss(model(inputs[share]), targets[share]).backward()
    for optimizer in optimizers:
        optimizer.step()
        optimizer.zero_grad()


def warm_up(settings: Supervised, data_dir: Path | None, steps: int, **options: Any) -> None:
    """Check the settings on a throwaway model. Its steps compile the kernels off the clock."""
    if settings.batch_size % replicas.count():
        raise InputError(f"'batch_size' must be a multiple of the {replicas.count()} processes.")
    task = build_task(settings, data_dir)
    optimizers = build_optimizers(task.model, settings, **options)
    for _ in range(steps):
        take_step(task, task.model, optimizers)

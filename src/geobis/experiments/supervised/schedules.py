"""What a run needs for `budget = "scheduled"`: its costs, and a record of what it chose."""

from collections.abc import Callable
from typing import Any

import geobis
from geobis.analysis import optimal_budget
from geobis.experiments import replicas
from geobis.experiments.errors import InputError
from geobis.optim.weights import weights_of


def measured_costs(optimizer: Any, training_step: Callable[[], object]) -> tuple[float, ...]:
    """The same on every replica."""
    try:
        return replicas.leader(geobis.measure_costs(optimizer, training_step))
    except ValueError as error:
        raise InputError(f"'budget' is 'scheduled', but the {error}") from error


def scheduled_shares(optimizer: Any) -> list[float]:
    """K* over the number of blocks, for each weight that has a schedule of its own."""
    group = optimizer.param_groups[0]
    shares = []
    for weight in () if group["share_budget"] else weights_of([group]).values():
        if averages := optimizer.state[weight.parameter].get("schedule"):
            count = weight.plans[0].block_count
            fixed, each, *_ = group["costs"]
            shares.append(optimal_budget(averages[0], averages[1], fixed, each, count) / count)
    return shares

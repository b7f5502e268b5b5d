"""Measuring the costs that the scheduled budget needs, on the user's own training step."""

import copy
import statistics
import time
from collections.abc import Callable

import torch

from geobis.designs.catalogue import DESIGNS
from geobis.optim.optimizer import ManifoldOptimizer
from geobis.optim.options import DEFAULTS
from geobis.optim.weights import plans_of

# The larger of the two budgets that are timed, as a share of the blocks.
TIMED_SHARE = 0.2


def measure_costs(
    optimizer: ManifoldOptimizer, training_step: Callable[[], object], repeats: int = 7
) -> tuple[float, float, float]:
    """Time a training step, and return `costs` for `budget="scheduled"`.

    The step is timed at two budgets and with the dense design. The optimizer's weights, state and
    options are then restored; anything else that `training_step` changes, such as batch-norm
    statistics or the position in the data, is not.

    Args:
        optimizer: An optimizer whose sampled groups use a water-filled design, such as
            `"bernoulli"`.
        training_step: Runs one whole step: forward, backward and `optimizer.step()`.
        repeats: Steps timed at each setting.

    Returns:
        In seconds: C0, the step that draws nothing; C1, one more block in every matrix; and the
        dense step.
    """
    groups = [group for group in optimizer.param_groups if _water_fills(group)]
    if not groups:
        raise ValueError("optimizer has no water-filled group. Build it with design='bernoulli'.")
    if not isinstance(repeats, int) or repeats < 1:
        raise ValueError(f"repeats={repeats!r} is not valid. Give an int of at least 1.")
    most = min(_largest_budget(group) for group in groups)
    if most < 2:
        raise ValueError(
            "optimizer has a matrix with too few blocks to time. Put it in a dense group."
        )
    dense = {
        key: DEFAULTS[key] for key in ("budget", "scores", "share_budget", "blocks", "block_size")
    }
    settings = [{"budget": 1}, {"budget": most}, {**dense, "design": "dense"}]

    parameters = [parameter for group in optimizer.param_groups for parameter in group["params"]]
    weights = [parameter.detach().clone() for parameter in parameters]
    saved = copy.deepcopy(optimizer.state_dict())
    originals = [dict(group) for group in groups]
    held = list(optimizer.param_groups)
    seconds: list[list[float]] = [[] for _ in settings]
    try:
        # The settings take turns, so that a slow spell of the machine hits them alike.
        for _ in range(repeats + 1):
            for setting, times in zip(settings, seconds, strict=True):
                for group, original in zip(groups, originals, strict=True):
                    group.update({key: original[key] for key in DEFAULTS})
                    design = original["plans"][0][0]["design"]
                    # A tiny rate keeps the noisy steps of a one-block budget harmless.
                    group.update({"design": design, "costs": None, "floor": None, "lr": 1e-12})
                    group.update(setting)
                times.append(seconds_of(training_step, parameters[0].device))
    finally:
        with torch.no_grad():
            for parameter, weight in zip(parameters, weights, strict=True):
                parameter.copy_(weight)
        optimizer.load_state_dict(saved)
        # Loading replaces the groups, which the caller may be holding.
        for group, loaded in zip(held, optimizer.param_groups, strict=True):
            group.update(loaded)
        optimizer.param_groups[:] = held
    # The first round compiles the kernels.
    smallest, largest, whole = (statistics.median(times[1:]) for times in seconds)
    slope = max(largest - smallest, 1e-3 * smallest) / (most - 1)
    return max(smallest - slope, slope), slope, whole


def _water_fills(group: dict) -> bool:
    return any(DESIGNS[plan["design"]].water_filled for sides in group["plans"] for plan in sides)


def _largest_budget(group: dict) -> int:
    budgets = []
    for plan in plans_of(group):
        budgets.append(round(TIMED_SHARE * plan.block_count))
        if limit := DESIGNS[plan.design].limit:
            budgets.append(limit // plan.budget_count // len(group["params"]))
    return min(budgets)


def seconds_of(work: Callable[[], object], device: torch.device) -> float:
    """How long it takes, with all that it queues on the device."""

    def now() -> float:
        if device.type != "cpu":
            torch.accelerator.synchronize(device)
        return time.perf_counter()

    begin = now()
    work()
    return now() - begin

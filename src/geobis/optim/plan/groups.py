"""Checking a parameter group, and recording in it how its parameters will be stepped."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from torch import Tensor

from geobis.designs.budgets import count_blocks
from geobis.designs.catalogue import check_limit
from geobis.geometry.constraints import constraint_error, is_on_manifold
from geobis.optim.plan.choices import make_plans
from geobis.optim.plan.options import DEFAULTS, check_options, plain
from geobis.optim.plan.passes import members_of, names_in, passes_of

Group = dict[str, Any]

# The options that a plan depends on, and those of them that also fix the form of the state.
PLANNED = [key for key in DEFAULTS if key not in ("seed", "statistics")]
PERMANENT = ("manifold", "shape", "side")


@contextmanager
def about(name: str) -> Iterator[None]:
    """Put the parameter's name in front of any complaint."""
    try:
        yield
    except ValueError as error:
        raise ValueError(f"{name}: {error}") from None


def plan_new_group(group: Group, position: int, defaults: Group) -> None:
    """Check a new group and its starting weights, and plan it."""
    if len(set(group["params"])) != len(group["params"]):
        raise ValueError("params holds a parameter twice. List each parameter once.")
    if group["manifold"] == "euclidean":
        for key in PLANNED:
            if key != "manifold" and group[key] not in (defaults[key], DEFAULTS[key]):
                raise ValueError(f"{key} does not fit manifold='euclidean'. Leave it out.")
    _plan(group, position)
    for parameter, name in zip(group["params"], names_in(group, position), strict=True):
        if not parameter.is_meta:
            check_on_manifold(parameter, name, group)


def warn_of_saturation(group: Group) -> None:
    """Warn if Adam, whose generator has entries of about 1, would turn drawn planes too far."""
    for each in passes_of(group):
        plan, count = each.plan, each.block_count
        if plan.blocks != "givens" or plan.budget == "scheduled" or not count:
            continue
        drawn = count_blocks(plan.budget, count)
        if drawn < count and float(group["lr"]) * count / drawn > 1:
            warnings.warn(
                f"Drawing {drawn} of {count} blocks at lr={group['lr']} turns each drawn plane by "
                "more than a radian, so the mean step falls short. Raise budget or lower lr.",
                stacklevel=1,
            )


def replan(group: Group, position: int) -> bool:
    """Plan the group again if the user has changed an option, and say whether they had."""
    if len(group["params"]) != len(group["plans"]):
        raise ValueError("params cannot change in a run. Add parameters with add_param_group.")
    planned = group["planned_options"]
    if all(group[key] == value for key, value in planned.items()):
        return False
    group.update({key: plain(group[key]) for key in PLANNED})
    for key in PERMANENT:
        if group[key] != plain(planned[key]):
            raise ValueError(f"{key} cannot change in a run. Build a new optimizer.")
    _plan(group, position)
    return True


def _plan(group: Group, position: int) -> None:
    check_options(group)
    plans = []
    for parameter, name in zip(group["params"], names_in(group, position), strict=True):
        with about(name):
            sides = [] if group["manifold"] == "euclidean" else make_plans(parameter, group)
        plans.append([plan._asdict() for plan in sides])
    if group["share_budget"]:
        _check_pool({**group, "plans": plans})
    group["plans"] = plans
    group["planned_options"] = {key: group[key] for key in PLANNED}


def _check_pool(group: Group) -> None:
    draws = 0
    for first, parameter in ((m.passes[0], p) for p, m in members_of([group]).items() if m.passes):
        plan = first.plan
        if plan.design == "dense" or parameter.device != group["params"][0].device:
            raise ValueError(
                "share_budget needs matrices with blocks to draw, all on one device. "
                "Move the others to a group of their own."
            )
        if plan.budget != "scheduled":
            draws += first.layout.count * count_blocks(plan.budget, first.block_count)
        check_limit(plan.design, draws)


def check_on_manifold(parameter: Tensor, name: str, group: Group) -> None:
    """Refuse a weight that is off its manifold."""
    manifold, shape = group["manifold"], group["shape"]
    if not is_on_manifold(parameter, manifold, shape):
        extra = "" if shape is None else f", shape={shape}"
        raise ValueError(
            f"{name} is not on manifold={manifold!r}: its constraint error is "
            f"{constraint_error(parameter, manifold, shape):.2g}. Call "
            f"geobis.project_(parameter, {manifold!r}{extra}) first, or build the groups with "
            "geobis.param_groups, which does."
        )

"""Checking a parameter group, and recording in it how its parameters will be stepped."""

import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from geobis.blocks.givens import PAIR_BLOCKS
from geobis.constraints.views import STACKED
from geobis.designs.budgets import count_blocks
from geobis.designs.catalogue import check_limit
from geobis.layout import FLATTENED
from geobis.manifolds import MANIFOLDS
from geobis.optim.options import (
    DEFAULTS,
    OPTIONAL,
    Group,
    check_options,
    constraint_of,
    optional_options,
    plain,
)
from geobis.optim.planning.limits import check_arrays
from geobis.optim.planning.plans import make_plans
from geobis.optim.weights import Weight, names_in, plans_of, shape_of, weights_of

# The options that a plan depends on.
PLANNED = [key for key in DEFAULTS if key not in ("seed", "statistics")]


def permanent_options(group: Mapping[str, Any]) -> dict[str, Any]:
    """The options that fix the form of the state, with None for those that are not set."""
    if group["manifold"] == "euclidean":
        # It only inherits the others.
        return {"manifold": "euclidean"}
    fixed = {key: plain(group[key]) for key in ("manifold", "shape", "side")}
    return fixed | dict.fromkeys(OPTIONAL) | optional_options(group)


@contextmanager
def about(name: str) -> Iterator[None]:
    """Put the parameter's name in front of any complaint."""
    try:
        yield
    except ValueError as error:
        raise ValueError(f"{name}: {error}") from None


def plan_new_group(group: Group, position: int, defaults: Group, signed: bool) -> None:
    """Check a new group and its starting weights, and plan it for a rule that may be `signed`."""
    if len(set(group["params"])) != len(group["params"]):
        raise ValueError("params holds a parameter twice. List each parameter once.")
    if group["manifold"] == "euclidean":
        for key in PLANNED:
            if key != "manifold" and group[key] not in (defaults[key], DEFAULTS[key]):
                raise ValueError(f"{key} does not fit manifold='euclidean'. Leave it out.")
        for key, value in optional_options(group).items():
            if value != defaults.get(key):
                raise ValueError(f"{key} does not fit manifold='euclidean'. Leave it out.")
    if group.get("whiten") and not signed:
        raise ValueError("whiten is for Muon. Leave it out.")
    _plan(group, position, signed)
    for parameter, name in zip(group["params"], names_in(group, position), strict=True):
        warn_of_foreign_manifold(parameter, name, group)
        if signed and group["manifold"] == "sphere":
            _warn_of_flattened_stack(parameter, name, group["shape"])
        if group["manifold"] != "euclidean" and not parameter.is_meta:
            check_on_manifold(parameter, name, group)
    if group["statistics"]:
        for weight in weights_of([group]).values():
            check_statistics(weight)


def check_statistics(weight: Weight) -> None:
    """Refuse statistics where scoring every pair of rows would take too much memory."""
    for plan in weight.plans:
        if plan.blocks in PAIR_BLOCKS:
            check_arrays(plan.layout, plan.layout.oriented[1], f"{weight.name}: statistics=True")


def warn_of_foreign_manifold(parameter: Tensor, name: str, group: Group) -> None:
    """Other libraries hang a manifold on the parameter, where geobis does not look."""
    if (theirs := getattr(parameter, "manifold", None)) is None:
        return
    kinds = [kind.__name__ for kind in type(theirs).__mro__]
    manifold = group["manifold"]
    # geoopt's k is the ball's curvature, but the square of the hyperboloid's radius.
    k = abs(float(torch.as_tensor(getattr(theirs, "k", 1.0)).detach().flatten()[0]))
    ours = optional_options(group).get("curvature", 1.0) ** (-1 if manifold == "lorentz" else 1)
    peer = "Euclidean" if manifold == "euclidean" else MANIFOLDS[manifold].geoopt_name
    if peer not in kinds or abs(k / ours - 1) > 1e-6:
        warnings.warn(
            f"{name} carries another library's manifold, {kinds[0]}, which geobis ignores: it will "
            f"be trained with manifold={manifold!r}. Name its manifold and its curvature in "
            "geobis.param_groups, or leave it to that library's optimizer.",
            stacklevel=1,
        )


def _warn_of_flattened_stack(parameter: Tensor, name: str, shape: Sequence[int] | None) -> None:
    # A convolution's last axis is short.
    if parameter.ndim == 3 and min(parameter.shape[1:]) >= 16 and len(shape or ()) == 2:
        warnings.warn(
            f"{name} looks like a stack of matrices, and under shape={shape} they do not each get "
            f"a sign. {STACKED}",
            stacklevel=1,
        )


def warn_of_saturation(group: Group) -> None:
    """Warn if Adam, whose generator has entries of about 1, would turn drawn planes too far."""
    for plan in plans_of(group):
        count = plan.block_count
        if plan.blocks != "givens" or plan.budget == "scheduled" or not count:
            continue
        drawn = count_blocks(plan.budget, count)
        if drawn < count and float(group["lr"]) * count / drawn > 1:
            warnings.warn(
                f"Drawing {drawn} of {count} blocks at lr={group['lr']} turns each drawn plane by "
                "more than a radian, so the mean step falls short. Raise budget or lower lr.",
                stacklevel=1,
            )


def replan(group: Group, position: int, signed: bool) -> None:
    """Plan the group again if an option has changed, or if its plans are for other shapes.

    That happens when a weight is resized or a lazy one is made, and under ZeRO, which copies one
    process's groups to the others.
    """
    planned = group["planned_options"]
    unchanged = planned == _planned_options(group)
    if unchanged and list(map(shape_of, group["params"])) == group["parameter_shapes"]:
        return
    group.update({key: plain(group[key]) for key in PLANNED})
    before = permanent_options(planned)
    for key, value in permanent_options(group).items():
        if value != before[key]:
            raise ValueError(f"{key} cannot change in a run. Build a new optimizer.")
    try:
        _plan(group, position, signed)
    except ValueError as error:
        # DeepSpeed puts one unmarked buffer in place of a group's parameters.
        had_matrix = any(len(shape or ()) > 1 for shape in group["parameter_shapes"] or ())
        if had_matrix and [each.ndim for each in group["params"]] == [1]:
            raise ValueError(FLATTENED) from error
        raise


def _planned_options(group: Group) -> dict[str, Any]:
    return {key: group[key] for key in PLANNED} | optional_options(group)


def _plan(group: Group, position: int, signed: bool) -> None:
    check_options(group)
    plans = []
    for parameter, name in zip(group["params"], names_in(group, position), strict=True):
        with about(name):
            sides = [] if group["manifold"] == "euclidean" else make_plans(parameter, group, signed)
        plans.append([plan.stored() for plan in sides])
    if group["share_budget"]:
        _check_pool({**group, "plans": plans})
    group["plans"], group["parameter_shapes"] = plans, list(map(shape_of, group["params"]))
    group["planned_options"] = _planned_options(group)


def _check_pool(group: Group) -> None:
    draws = 0
    for parameter, weight in weights_of([group]).items():
        for plan in (plan for plan in weight.plans if plan.side == 0):
            if plan.design == "dense" or parameter.device != group["params"][0].device:
                raise ValueError(
                    "share_budget needs matrices with blocks to draw, all on one device. "
                    "Move the others to a group of their own."
                )
            if plan.budget != "scheduled":
                draws += plan.budget_count * count_blocks(plan.budget, plan.block_count)
            check_limit(plan.design, draws)


def check_on_manifold(parameter: Tensor, name: str, group: Mapping[str, Any]) -> None:
    """Refuse a weight that is off its manifold, and say how to put it there."""
    with about(name):
        constraint = constraint_of(parameter, group)
        if constraint.holds(parameter):
            return
    manifold = group["manifold"]
    view = {"shape": group["shape"], **optional_options(group)}
    keywords = "".join(f", {key}={value!r}" for key, value in view.items() if value is not None)
    sentences = [
        f"{name} is not on manifold={manifold!r}: its constraint error is "
        f"{constraint.violation(parameter, padded=False):.2g}.",
        f"Call geobis.project_(parameter, {manifold!r}{keywords}) first, or build the groups with "
        "geobis.param_groups, which does.",
    ]
    # Projecting without a radius would shrink or grow the weight, which is seldom meant.
    takes_radius = "radius" in constraint.manifold.options and "radius" not in view
    if takes_radius and constraint._replace(radius=None).holds(parameter):
        sentences.append("To keep its own scale, give radius='start'.")
    sentences.append(constraint.manifold.advice(parameter.dtype))
    raise ValueError(" ".join(sentences).rstrip())

"""The warm-up and the decay that an optimizer applies itself, to groups that have `total_steps`.

It multiplies the rates inside the step, and never writes a group's `lr`. So other code that reads
or scales `lr` finds what it expects, and any write shows that the rates are that code's job.
"""

import gc
import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.optim.lr_scheduler import ReduceLROnPlateau

Groups = Sequence[dict[str, Any]]
WARM_UP = 0.1
# A rate that is kept in a tensor differs by this share from the number that it was given.
ROUNDING = 1e-6


def factor_at(step: Any, total: int) -> Any:
    """For a step that counts from 1, and may be a tensor. Beyond the last it keeps the last's."""
    rise = step / (WARM_UP * total)
    fall = (total + 1 - step) / ((1 - WARM_UP) * total)
    least = 1 / ((1 - WARM_UP) * total)
    if isinstance(step, Tensor):
        return torch.minimum(rise, fall.clamp(min=least)).clamp(max=1).float()
    return min(rise, max(fall, least), 1.0)


def is_rehearsal(groups: Groups) -> bool:
    """Whether every rate is zero, as in the step by which a distributed checkpoint makes state."""
    return not any(float(group["lr"]) for group in groups)


def peak_of(group: Mapping[str, Any]) -> float:
    """Its rate before any scheduler lowers it."""
    return float(next(group[key] for key in ("max_lr", "initial_lr", "lr") if key in group))


class Annealing:
    def __init__(self, groups: Groups) -> None:
        # The very objects are kept, since `lr = base * 1.0` is a write too.
        self._marks = [(group, *_rate_mark(group)) for group in groups]
        self._looked_for_scheduler = False
        self._warned = False

    def factor(self, groups: Groups, elapsed: Tensor | None) -> Any:
        """What this step's rates are multiplied by. In a CUDA graph the device counts the steps."""
        if not (own := _scheduled(groups)):
            return 1.0
        taken, total = own[0]["steps_taken"], own[0]["total_steps"]
        if elapsed is not None:
            return _in_a_graph(own[0], factor_at(taken + elapsed, total))
        if is_rehearsal(groups):
            return 1.0
        if self._has_been_taken_over(groups):
            for group in own:
                group["total_steps"] = None
            return 1.0
        if taken >= total and not self._warned:
            self._warned = True
            warnings.warn(
                f"The run goes on past steps={total}, where the rates have fallen to nearly zero. "
                "Give Muon the number of calls of step() in the whole run, or schedule=False.",
                RuntimeWarning,
                stacklevel=1,
            )
        return factor_at(taken + 1, total)

    def _has_been_taken_over(self, groups: Groups) -> bool:
        if any(map(_has_other_rates, groups)):
            return True
        for group, lr, version in self._marks:
            if group["lr"] is not lr or _rate_mark(group)[1] != version:
                return True
        looked = self._looked_for_scheduler
        self._looked_for_scheduler = True
        # This one leaves no mark on the groups until it lowers their rates.
        return not looked and bool(schedulers_of(groups, ReduceLROnPlateau))


def _in_a_graph(group: Mapping[str, Any], factor: Tensor) -> Any:
    """Between replays, other code can set a rate only by writing to its tensor."""
    if not isinstance(lr := group["lr"], Tensor):
        return 1.0 if _has_other_rates(group) else factor
    untouched = (lr - group["built_lr"]).abs() <= ROUNDING * group["built_lr"]
    return 1.0 if "initial_lr" in group else factor.where(untouched.view(()), 1)


def _has_other_rates(group: Mapping[str, Any]) -> bool:
    """Whether a scheduler has marked the group, or it has another rate than it was built with."""
    if "initial_lr" in group:
        return True
    lr = float(group["lr"])
    built = group.get("built_lr")
    return built is not None and abs(lr - built) > ROUNDING * built


def advance(groups: Groups, steps: int) -> None:
    """Count steps that were taken, or take back one that a device turned out to have skipped."""
    for group in _scheduled(groups):
        group["steps_taken"] = max(group["steps_taken"] + steps, 0)


def described(groups: Groups) -> str:
    """A sentence on the schedule."""
    own = _scheduled(groups)
    if not own or any(map(_has_other_rates, groups)):
        return "It applies no schedule of its own."
    total = own[0]["total_steps"]
    return f"The rates rise for {WARM_UP * total:.0f} steps, and fall to zero by step {total}."


def _scheduled(groups: Groups) -> Groups:
    return [group for group in groups if "steps_taken" in group and group["total_steps"]]


def _rate_mark(group: Mapping[str, Any]) -> tuple[Any, int]:
    lr = group["lr"]
    return lr, lr._version if isinstance(lr, Tensor) and not lr.is_inference() else 0


def schedulers_of(groups: Groups, kind: type) -> list[Any]:
    """Those of this kind that are attached. An optimizer keeps no list of them."""
    found = (each for each in gc.get_objects() if issubclass(type(each), kind))
    held = ((each, getattr(each, "optimizer", None)) for each in found)
    return [each for each, optimizer in held if getattr(optimizer, "param_groups", None) is groups]

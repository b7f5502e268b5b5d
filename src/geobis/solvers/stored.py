"""The stored state of `LBFGS`: its versions, and what is refused."""

from collections.abc import Mapping, Sequence
from typing import Any, cast

from torch import Tensor

from geobis.optim.groups import permanent_options
from geobis.optim.options import Group
from geobis.solvers.history import History

FORMAT_VERSION = 2


def fresh_state(gradient: Tensor, size: int) -> dict[str, Any]:
    """The history, the next search's first size, and the largest coordinate of any gradient."""
    return History.empty(gradient, size) | {"size": 1.0, "steepest": 0.0}


def resized(state: Mapping[str, Any], gradient: Tensor, size: int) -> dict[str, Any]:
    """A state for such gradients and this many pairs, with the latest of these that fit."""
    history = History(fresh_state(gradient, size))
    pairs = state.get("pairs")
    if pairs is not None and pairs.shape[2] == len(gradient):
        count = state["count"]
        held = pairs.shape[1]
        for place in range(max(count - held, 0), count):
            history.add(*pairs[:, place % held].to(gradient))
    return history.state


def holder_of(groups: Sequence[Group]) -> Tensor:
    """The parameter whose state has the history. Loading casts that to its type: the widest."""
    parameters = (each for group in groups for each in group["params"])
    return max(parameters, key=lambda p: (p.requires_grad, p.real.element_size()))


def migrate_(groups: Sequence[Group], state: dict[Any, Any]) -> None:
    """Version 1 had no `lr` or `max_time`, and kept its pairs in order, under no parameter."""
    for group in groups:
        group.update({"lr": 1.0, "max_time": None} | group, format_version=FORMAT_VERSION)
    if (old := state.pop("history", None)) and len(steps := old["steps"]):
        history = History(fresh_state(steps[0], groups[0]["history_size"]))
        for step, change in zip(steps, old["changes"], strict=True):
            history.add(step, change)
        state[holder_of(groups)] = history.state


def _is_sound(*tensors: Any) -> bool:
    return all(isinstance(each, Tensor) and each.isfinite().all() for each in tensors)


def check_loaded(saved: Any, groups: Sequence[Group]) -> None:
    """Refuse the state of another optimizer, another model or a later release."""
    stored = saved.get("param_groups", ()) if isinstance(saved, Mapping) else ()
    if not stored or any(group.get("optimizer") != "LBFGS" for group in stored):
        raise ValueError("state_dict was not saved by geobis.LBFGS. Start this optimizer afresh.")
    if any(group.get("format_version") not in range(1, FORMAT_VERSION + 1) for group in stored):
        raise ValueError(f"state_dict has a format_version above {FORMAT_VERSION}. Upgrade geobis.")
    if list(map(permanent_options, stored)) != list(map(permanent_options, groups)):
        raise ValueError("state_dict has other manifolds. Build the groups as they were.")
    for key, state in saved.get("state", {}).items():
        if key == "history":
            steps, changes = state.get("steps"), state.get("changes")
            sound = _is_sound(steps, changes) and steps.ndim == 2 and steps.shape == changes.shape
        elif isinstance(state, Mapping) and state.keys() & {"pairs", "inverse"}:
            pairs, inverse = cast(Any, map(state.get, ("pairs", "inverse")))
            sound = _is_sound(pairs, inverse) and {"count", "scale", "size", "steepest"} <= {*state}
            sound = sound and inverse.ndim == 2 and pairs.shape[:-1] == (2, *{*inverse.shape})
        else:
            continue
        if not sound:
            raise ValueError("state_dict has a damaged history. Start this optimizer afresh.")

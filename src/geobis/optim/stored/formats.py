"""The versions of the stored state, and the migrations between them."""

import copy
import warnings
from collections.abc import Mapping, Sequence
from numbers import Real
from typing import Any

import torch
from torch import Tensor

from geobis.kernels.matrices import is_wrapper
from geobis.optim.options import optional_options, plain

# It is kept in each group, the only part of a state that every checkpoint format preserves.
FORMAT_VERSION = 5
# Up to version 4 a matrix of fixed norm had one of these in place of its tiles' whiteners.
_UNTILED = ("whitener", "shard_whitener")
# A distributed checkpoint is loaded into the live state, and leaves there what it does not have.
_TILED = ("whiteners", "head_whiteners", "row_rms")
_OF_A_RECIPE = ("built_lr", "lr_shares", "trained", "judged", "total_steps", "steps_taken")


def check_version(saved: Any) -> None:
    """Refuse what no geobis optimizer saved, or only a later one."""
    groups = saved.get("param_groups") if isinstance(saved, Mapping) else None
    for group in groups if groups and isinstance(groups, Sequence) else [{}]:
        version = group.get("format_version") if isinstance(group, Mapping) else None
        if version is None:
            raise ValueError(
                "state_dict has no format_version, so no geobis optimizer saved it. "
                "Load the model's weights alone, and start this optimizer afresh."
            )
        if version not in range(1, FORMAT_VERSION + 1):
            raise ValueError(
                f"state_dict has format_version {version!r}, and this geobis reads up to "
                f"{FORMAT_VERSION}. Upgrade geobis."
            )


def compact(group: dict[str, Any]) -> dict[str, Any]:
    """A group to store, with one entry in `plans` for each shape if that says it all.

    A flattened checkpoint repeats the group for each parameter, and takes its plans apart.
    """
    each = list(zip(group["parameter_shapes"], group["plans"], strict=True))
    by_shape = dict(each)
    alike = all(plans == by_shape[shape] for shape, plans in each)
    return group | {"plans": copy.deepcopy(list(by_shape.values()) if alike else group["plans"])}


def trimmed(state: Mapping[str, Any]) -> dict[str, Any]:
    """A state to store, in which no view brings along the rest of a larger tensor."""

    def is_excerpt(value: Any) -> bool:
        plain_view = isinstance(value, Tensor) and not is_wrapper(value) and value._base is not None
        return plain_view and value.untyped_storage().nbytes() > value.nbytes

    return {key: value.clone() if is_excerpt(value) else value for key, value in state.items()}


def _expanded(group: Mapping[str, Any]) -> Any:
    """A plan for each parameter. Before version 4, a short list has the first parameters' own."""
    plans = group.get("plans")
    shapes = list(map(plain, group.get("parameter_shapes") or ()))
    if not isinstance(plans, list) or len(shapes) in (0, len(plans)):
        return plans
    named = shapes if group["format_version"] < 4 else dict.fromkeys(shapes)
    by_shape = dict(zip(named, plans, strict=False))
    return [by_shape[shape] for shape in shapes] if by_shape.keys() == set(shapes) else None


def migrated(saved: Mapping[str, Any]) -> dict[str, Any]:
    """A state in today's format.

    An Adam of version 1 keeps the usual momentum. Up to version 2 the moments also counted the
    gradients' normal parts. They have today's shapes and units, and that excess fades by itself.
    """
    result = {**saved, "param_groups": [dict(group) for group in saved["param_groups"]]}
    for group in result["param_groups"]:
        if group["format_version"] == 1 and group.get("optimizer") == "Adam":
            group["memory"] = 0.0
            # A pickled optimizer also brings the defaults for later groups.
            if "defaults" in saved:
                result["defaults"] = {**saved["defaults"], "memory": 0.0}
        if group["format_version"] < 5:
            _rename_own_keys(group)
        if group["format_version"] < 3 and isinstance(group.get("planned_options"), Mapping):
            # A key such as dim=1 was then the user's own, and no plan recorded it.
            group["planned_options"] = {**group["planned_options"], **optional_options(group)}
        group["plans"] = _expanded(group)
        if group["format_version"] < 5 and group.get("optimizer") == "Muon":
            result["state"] = _without_whiteners(result.get("state"), group.get("params", ()))
            on_a_sphere = group.get("manifold") in ("fixed-norm", "sphere")
            group["plans"] = None if on_a_sphere else group["plans"]
            for key in _OF_A_RECIPE:
                group.pop(key, None)
        group["format_version"] = FORMAT_VERSION
    return result


def _rename_own_keys(group: dict[str, Any]) -> None:
    """Up to version 4, a key with an option's name and an unfit value was the user's own."""
    if isinstance(group.get("dim"), int) and group["dim"] >= 8:
        group["own_dim"] = group.pop("dim")
    if isinstance(group.get("split"), str):
        group["own_split"] = group.pop("split")
    curvature = group.get("curvature")
    is_number = isinstance(curvature, Real) or (
        torch.is_tensor(curvature) and curvature.numel() == 1
    )
    if is_number and curvature in (1, -1) and group.get("manifold") in ("lorentz", "poincare"):
        group["curvature"] = 1.0


def _without_whiteners(states: Any, keys: Sequence[Any]) -> Any:
    """The next step learns them anew from the momentum, before it moves."""
    states = copy.copy(states)
    for key in keys if isinstance(states, dict) else ():
        if isinstance(state := states.get(key), dict):
            kept = (name for name in state if str(name).split("_part")[0] not in _UNTILED + _TILED)
            states[key] = {name: state[name] for name in kept}
    return states


def grouped_as_saved(
    groups: list[dict[str, Any]], saved: Sequence[Mapping[str, Any]]
) -> list[dict[str, Any]]:
    """The live groups, arranged as they were saved where geobis chose them and would now differ.

    The stored weights and moments fit only that arrangement, so such a run goes on with it,
    through all its later checkpoints. `Muon(model)` chooses all its groups. Up to version 2,
    `param_groups` took a grouped convolution for one matrix.
    """
    live = {
        name: (parameter, group)
        for group in groups
        for name, parameter in zip(_names(group), group["params"], strict=False)
    }
    names = [name for group in saved for name in _names(group)]
    if sorted(names) != sorted(live):
        return groups
    regrouped = []
    joined = []
    chosen = False
    for stored in saved:
        if not (found := [live[name] for name in _names(stored)]):
            return groups
        parameters = [parameter for parameter, _ in found]
        group = found[0][1]
        if "role" in stored and "role" in group:
            chosen = True
            regrouped.append({**stored, "params": parameters, "optimizer": group["optimizer"]})
            continue
        shape = plain(stored.get("shape"))
        for name, (parameter, group) in zip(_names(stored), found, strict=True):
            apart = len(group["shape"] or ()) == 3 and group["shape"][-1] == -1
            if apart and shape == (len(parameter), -1):
                joined.append(name)
        view = {"params": parameters, "names": _names(stored), "shape": shape}
        regrouped.append(found[0][1] | view)
    if joined:
        warnings.warn(
            f"This state takes the grouped convolution {', '.join(joined)} for one matrix, and "
            "the run goes on that way. To constrain each group, build a new optimizer and load no "
            "state.",
            stacklevel=1,
        )
    return regrouped if joined or chosen else groups


def _names(group: Mapping[str, Any]) -> Sequence[str]:
    return group.get("names") or group.get("param_names") or ()

"""Loading saved state exactly, or not at all."""

from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor

from geobis.geometry.layout import working_type
from geobis.optim.plan.groups import PERMANENT
from geobis.optim.plan.options import plain
from geobis.optim.plan.passes import names_in

# It is kept in each group, the only part of a state that every checkpoint format preserves.
FORMAT_VERSION = 3
_SHAPED_LIKE_THE_WEIGHT = ("momentum", "master", "momentum_buffer", "exp_avg", "exp_avg_sq")


def migrated(saved: Mapping[str, Any]) -> dict[str, Any]:
    """A state in today's format.

    An Adam of version 1 keeps the usual momentum. Up to version 2 the moments also counted the
    gradients' normal parts. They have today's shapes and units, and that excess fades by itself.
    """
    result = {**saved, "param_groups": [dict(group) for group in saved.get("param_groups", ())]}
    for group in result["param_groups"]:
        if group.get("format_version") == 1 and group["optimizer"] == "Adam":
            group["memory"] = 0.0
            # A pickled optimizer also brings the defaults for later groups.
            if "defaults" in saved:
                result["defaults"] = {**saved["defaults"], "memory": 0.0}
        if group.get("format_version") in (1, 2):
            group["format_version"] = 3
    return result


def check_saved(saved: Mapping[str, Any], groups: Sequence[Mapping[str, Any]], kind: str) -> None:
    """Refuse a state of another format, optimizer or model."""
    for group in saved.get("param_groups") or [{}]:
        version = group.get("format_version")
        if version is None:
            raise ValueError(
                "state_dict has no format_version, so no geobis optimizer saved it. "
                "Load the model's weights alone, and start this optimizer afresh."
            )
        if version != FORMAT_VERSION:
            raise ValueError(
                f"state_dict has format_version {version!r}, and this geobis reads up to "
                f"{FORMAT_VERSION}. Upgrade geobis."
            )
        if group["optimizer"] != kind:
            raise ValueError(
                f"state_dict was saved by geobis.{group['optimizer']}, not geobis.{kind}. "
                "Load it into the same kind of optimizer."
            )
    ours, theirs = (
        [len(group["params"]) for group in side] for side in (groups, saved["param_groups"])
    )
    if ours != theirs:
        raise ValueError(
            f"state_dict has groups of {theirs} parameters, and this optimizer of {ours}. "
            "Build the groups as they were when it was saved."
        )
    for group, stored in zip(groups, saved["param_groups"], strict=True):
        # A Euclidean group only inherits the other options.
        for key in ("manifold",) if group["manifold"] == "euclidean" else PERMANENT:
            if plain(stored[key]) != group[key]:
                raise ValueError(
                    f"state_dict was saved with {key}={stored[key]!r}, and this optimizer has "
                    f"{key}={group[key]!r}. Build the groups as they were when it was saved."
                )
    entries = [
        (parameter, tuple(shape), saved["state"].get(key, {}))
        for group, stored in zip(groups, saved["param_groups"], strict=True)
        for parameter, shape, key in zip(
            group["params"], stored["parameter_shapes"], stored["params"], strict=True
        )
    ]
    names = [name for position, group in enumerate(groups) for name in names_in(group, position)]
    for name, (parameter, shape, state) in zip(names, entries, strict=True):
        held = [tuple(state[key].shape) for key in _SHAPED_LIKE_THE_WEIGHT if key in state]
        for other in (shape, *held):
            if other != parameter.shape:
                raise ValueError(
                    f"{name} has shape {tuple(parameter.shape)}, and state_dict was saved for "
                    f"shape {other}. Load it into an optimizer of the same model."
                )


def restore_value(key: str, value: Any, parameter: Tensor) -> Any:
    """A copy of one saved value, on the parameter's device, at the precision of its step."""
    if not isinstance(value, Tensor):
        return list(value) if isinstance(value, list) else value
    dtype = working_type(parameter.dtype)
    dtype = value.dtype if key == "step" else dtype if value.is_complex() else dtype.to_real()
    return value.detach().to(parameter.device, dtype, copy=True)


def follow(parameter: Tensor, state: dict[str, Any]) -> None:
    """Bring the state along if its parameter was cast or moved since the last step."""
    for key in _SHAPED_LIKE_THE_WEIGHT:
        if key in state:
            held = state[key]
            if held.dtype != working_type(parameter.dtype) or held.device != parameter.device:
                state.update({name: restore_value(name, state[name], parameter) for name in state})
            return

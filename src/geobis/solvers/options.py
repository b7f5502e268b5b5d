"""What `LBFGS` refuses: in its arguments, its groups and a loaded state."""

from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor

from geobis.geometry.layout import is_sharded
from geobis.kernels import HALF_TYPES
from geobis.optim.binding.groups import Group, check_on_manifold, permanent_options
from geobis.optim.binding.members import names_in
from geobis.optim.binding.options import (
    DEFAULTS,
    OPTIONAL,
    check_group_keys,
    check_integer,
    check_number,
    check_options,
    suggestion,
)
from geobis.solvers.history import History

VIEW = {key: DEFAULTS[key] for key in ("manifold", "shape", "side")}
_COUNTS, _TOLERANCES = (
    ("max_iter", "max_eval", "history_size"),
    ("tolerance_grad", "tolerance_change"),
)
_KNOWN = (*_COUNTS, *_TOLERANCES, *VIEW, *(key for key in OPTIONAL if key != "grow_to"))


def check_settings(settings: Mapping[str, Any]) -> None:
    """Refuse a keyword that is unknown or out of range."""
    for key, value in settings.items():
        if key in ("lr", "line_search_fn"):
            raise ValueError(f"LBFGS takes no {key}: it finds each step's length. Leave it out.")
        if key not in _KNOWN:
            raise ValueError(
                f"{key} is not an option of LBFGS.{suggestion(key, _KNOWN)} The options are "
                f"{list(_KNOWN)}."
            )
        if key in _TOLERANCES:
            check_number(key, value)
        elif key in _COUNTS and (key, value) != ("max_eval", None):
            check_integer(key, value, 1)


def check_group(group: Group, position: int, first: Mapping[str, Any]) -> None:
    """Refuse a group that asks for what LBFGS cannot do, or holds a weight that it cannot move."""
    check_group_keys(group, ["params", *_KNOWN], group["manifold"])
    check_options(DEFAULTS | {key: group[key] for key in VIEW})
    check_settings(settings := {key: group[key] for key in (*_COUNTS, *_TOLERANCES)})
    for key, value in settings.items():
        if value != first[key]:
            raise ValueError(f"{key} holds for all groups. Give it to LBFGS itself.")
    for key in ("weight_decay", "maximize"):
        if group.get(key):
            raise ValueError(f"LBFGS has no {key}. Leave it out, and change the loss instead.")
    if len(set(group["params"])) != len(group["params"]):
        raise ValueError("params holds a parameter twice. List each parameter once.")
    for parameter, name in zip(group["params"], names_in(group, position), strict=True):
        if parameter.requires_grad and (parameter.dtype in HALF_TYPES or is_sharded(parameter)):
            raise ValueError(f"{name}: LBFGS takes whole weights in float32 or wider. Convert it.")
        if group["manifold"] != "euclidean":
            check_on_manifold(parameter, name, group)


def check_loaded(saved: Any, groups: Sequence[Group], version: int) -> None:
    """Refuse the state of another optimizer, another model or a later release."""
    stored = saved.get("param_groups", ()) if isinstance(saved, Mapping) else ()
    if not stored or any(group.get("optimizer") != "LBFGS" for group in stored):
        raise ValueError("state_dict was not saved by geobis.LBFGS. Start this optimizer afresh.")
    if any(group.get("format_version") != version for group in stored):
        raise ValueError(f"state_dict has a format_version other than {version}. Upgrade geobis.")
    if list(map(permanent_options, stored)) != list(map(permanent_options, groups)):
        raise ValueError("state_dict has other manifolds. Build the groups as they were.")
    if history := saved.get("state", {}).get("history"):
        steps, changes, products = parts = [history.get(name) for name in History._fields]
        sound = all(isinstance(p, Tensor) and p.ndim == 2 and p.isfinite().all() for p in parts)
        if not sound or steps.shape != changes.shape or products.shape != (len(steps),) * 2:
            raise ValueError("state_dict has a damaged history. Start this optimizer afresh.")

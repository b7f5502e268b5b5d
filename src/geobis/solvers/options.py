"""What `LBFGS` refuses in its arguments and its groups."""

from collections.abc import Mapping, Sequence
from typing import Any

from geobis.kernels import HALF_TYPES
from geobis.layout import is_sharded
from geobis.manifolds import MANIFOLDS
from geobis.optim.groups import check_on_manifold
from geobis.optim.options import (
    DEFAULTS,
    OPTIONAL,
    Group,
    check_group_keys,
    check_integer,
    check_number,
    check_options,
    suggestion,
)
from geobis.optim.weights import names_in

VIEW = {key: DEFAULTS[key] for key in ("manifold", "shape", "side")}
_COUNTS = "max_iter", "max_eval", "history_size"
_TOLERANCES = "tolerance_grad", "tolerance_change", "max_time"
_OPTIONAL = ("max_eval", "history_size", "max_time")
_EMBEDDED = ["euclidean", *(name for name, kind in MANIFOLDS.items() if kind.embedded)]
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
        if value is None and key in _OPTIONAL:
            continue
        if key in _TOLERANCES:
            check_number(key, value)
        elif key in _COUNTS:
            check_integer(key, value, 1)
    if settings["max_iter"] == 1 and type(count := settings["tolerance_grad"]) is int and count:
        raise ValueError(
            f"max_iter=1 and tolerance_grad={count} look like the lr and max_iter of "
            f"torch.optim.LBFGS. There is no lr here: write LBFGS(params, max_iter={count})."
        )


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


def check_preconditioned(groups: Sequence[Group]) -> None:
    """Refuse a group whose tangents are not held in the parameters' own coordinates."""
    for group in groups:
        if group.get("gain") or group["manifold"] not in _EMBEDDED:
            raise ValueError(
                f"preconditioner fits the manifolds {_EMBEDDED}, with no gain. The others "
                "have a metric of their own. Leave it out."
            )

"""What `LBFGS` refuses in its arguments and its groups."""

import warnings
from collections.abc import Mapping, Sequence
from typing import Any

from geobis.constraints.constraint import Constraint
from geobis.kernels import HALF_TYPES
from geobis.layout import is_sharded
from geobis.manifolds import MANIFOLDS
from geobis.optim.groups import about, check_on_manifold
from geobis.optim.options import (
    DEFAULTS,
    OPTIONAL,
    Group,
    check_group_keys,
    check_integer,
    check_number,
    check_options,
    constraint_of,
    optional_options,
    suggestion,
)
from geobis.optim.planning.limits import room_for
from geobis.optim.weights import names_in

VIEW = {key: DEFAULTS[key] for key in ("manifold", "shape", "side")}
_COUNTS = "max_iter", "max_eval", "history_size"
_TOLERANCES = "tolerance_grad", "tolerance_change", "max_time"
_OPTIONAL = ("max_eval", "history_size", "max_time")
_EMBEDDED = ["euclidean", *(name for name, kind in MANIFOLDS.items() if kind.embedded)]
_FOR_MUON = ("grow_to", "tile_size", "half_state")
_KNOWN = (*_COUNTS, *_TOLERANCES, *VIEW, *(key for key in OPTIONAL if key not in _FOR_MUON))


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
    for key in optional_options(group).keys() & set(_FOR_MUON):
        raise ValueError(f"{key} is for Muon. Leave it out.")
    if group["side"] != "input" and group["manifold"] not in ("isospectral", "euclidean"):
        raise ValueError("side is for manifold='isospectral'. Set it on those groups only.")
    if len(set(group["params"])) != len(group["params"]):
        raise ValueError("params holds a parameter twice. List each parameter once.")
    for parameter, name in zip(group["params"], names_in(group, position), strict=True):
        if parameter.requires_grad and (parameter.dtype in HALF_TYPES or is_sharded(parameter)):
            raise ValueError(f"{name}: LBFGS takes whole weights in float32 or wider. Convert it.")
        if group["manifold"] != "euclidean":
            check_on_manifold(parameter, name, group)
        if group["manifold"] == "isospectral" and parameter.requires_grad:
            with about(name):
                _check_generators(constraint_of(parameter, group))


def _check_generators(constraint: Constraint) -> None:
    """A tangent of an orbit is a square matrix for each side that turns."""
    for part in constraint.layouts:
        for layout in constraint.manifold.sides(part):
            rows = layout.oriented[1]
            if rows * rows > room_for(layout):
                raise ValueError(
                    f"LBFGS would keep many {rows}×{rows} arrays for a {layout.rows}×"
                    f"{layout.columns} matrix. Turn its shorter side, or use geobis.Adam."
                )


def warn_of_unused_keys(group: Group) -> None:
    """Groups are often built for another optimizer. Its keys change nothing that LBFGS finds."""
    unused = [key for key in DEFAULTS if key in group and key not in VIEW]
    if group["lr"] not in (0, 1):
        unused.append("lr")
    if unused:
        warnings.warn(
            f"LBFGS samples nothing and finds each step's length, so it ignores the group's "
            f"{', '.join(unused)}. Only lr=0 counts, and holds a group still.",
            stacklevel=1,
        )


def check_preconditioned(groups: Sequence[Group]) -> None:
    """Refuse a group whose tangents are not held in the parameters' own coordinates."""
    for group in groups:
        if group.get("gain") or group["manifold"] not in _EMBEDDED:
            raise ValueError(
                f"preconditioner fits the manifolds {_EMBEDDED}, with no gain. The others "
                "have a metric of their own. Leave it out."
            )

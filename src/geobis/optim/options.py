"""The options that all the optimizers take, and the checks that need no parameter."""

import difflib
import math
import warnings
from collections.abc import Iterable, Mapping, Sequence
from numbers import Integral, Real
from typing import Any, TypedDict

from torch import Tensor

from geobis.constraints.constraint import Constraint, locate
from geobis.designs.catalogue import DESIGNS
from geobis.kernels import backend
from geobis.kernels.rotations import ANGLES
from geobis.manifolds import MANIFOLD_NAMES, MANIFOLDS, manifolds_that_take
from geobis.manifolds.isospectral import SIDES

Group = dict[str, Any]

# A schedule that ends at zero may miss it by a rounding error of its first rate.
RATE_ROUNDING = 1e-6


class Options(TypedDict, total=False):
    """Keywords of the optimizers, and keys of their groups."""

    manifold: str
    shape: Sequence[int] | None
    side: str
    radius: float | str | None
    gain: bool
    split: int | Sequence[int] | None
    dim: int | None
    curvature: float | None
    rank: int | None
    grow_to: float | None
    tile_size: int | None
    half_state: bool
    design: str
    budget: int | float | str
    cell_size: int | str | None
    share_budget: bool
    costs: Sequence[float] | None
    blocks: str
    block_size: int
    retraction: str
    scores: str
    floor: float | None
    seed: int
    statistics: bool


DEFAULTS: dict[str, Any] = {
    "manifold": "orthogonal",
    "shape": None,
    "side": "input",
    "design": "auto",
    "budget": "auto",
    "cell_size": None,
    "share_budget": False,
    "costs": None,
    "blocks": "auto",
    "block_size": 1,
    "retraction": "auto",
    "scores": "exact",
    "floor": None,
    "seed": 0,
    "statistics": False,
}

_CHOICES: dict[str, tuple[object, ...]] = {
    "manifold": MANIFOLD_NAMES,
    "side": tuple(SIDES),
    "design": ("auto", *DESIGNS),
    "share_budget": (False, True),
    "blocks": ("auto", "givens", "matchings", "rows", "columns", "factors"),
    "retraction": ("auto", *ANGLES),
    "scores": ("exact", "proxy"),
    "statistics": (False, True),
}
# A group holds these only once they are set. Distributed checkpointing asks a stored state for
# every key of a live group, so a key in all groups would shut out the states stored without it.
SWITCHES = ("maximize", "nesterov")
_SHARED = ("radius", "gain", "split", "dim")
# The options of a few manifolds, with their names. On any other, such a key is the user's own.
_OF_MANIFOLDS = {
    option: manifolds_that_take(option)
    for kind in MANIFOLDS.values()
    for option in kind.options
    if option not in _SHARED
}
OPTIONAL = (*_SHARED, *_OF_MANIFOLDS)
# Ignoring these would silently train something else.
_UNSUPPORTED = ("amsgrad", "dampening")
_OF_OTHER_MUONS = dict.fromkeys(("ns_steps", "ns_coefficients"), "its sign has no options") | {
    "adjust_lr_fn": "Muon's lr is a relative change, whatever the shape"
}
# Each is an option of some optimizer of geobis, and not of the others.
_OF_RULES = ("momentum", "betas", "eps", "memory")
# Other libraries choose a geometry by these.
_FOREIGN = ("c", "k")


def suggestion(word: object, known: Iterable[object], cutoff: float = 0.6) -> str:
    """A sentence that names the nearest known word, or nothing if none is near."""
    near = difflib.get_close_matches(str(word), [str(other) for other in known], 1, cutoff)
    return f" Did you mean {near[0]!r}?" if near else ""


def plain(value: Any) -> Any:
    """NumPy numbers and `torch.Size` as Python's own, which load with `weights_only=True`."""
    if isinstance(value, Sequence) and not isinstance(value, str):
        return tuple(plain(part) for part in value)
    return value.item() if type(value).__module__ == "numpy" and value.ndim == 0 else value


def switched_on(**switches: object) -> dict[str, bool]:
    """Those of a constructor's switches that belong in its defaults."""
    return {name: True for name in switches if is_on(switches, name)}


def is_on(group: Mapping[str, object], switch: str) -> bool:
    """Whether a group has this switch set."""
    if (value := group.get(switch)) not in (None, False, True):
        raise ValueError(f"{switch}={value!r} is not valid. Give True or False.")
    return bool(value)


def check_keywords(options: Mapping[str, object], known: Iterable[str]) -> None:
    """Refuse a keyword that is not an option."""
    for key in options:
        if key not in (*DEFAULTS, *OPTIONAL):
            hint = suggestion(key, {*known, *OPTIONAL, *SWITCHES} - {key})
            raise ValueError(
                f"{key} is not an option.{hint} The options are {[*known, *OPTIONAL]}."
            )


def check_keywords_fit(options: Mapping[str, object], groups: Sequence[Mapping[str, Any]]) -> None:
    """Refuse a keyword for a manifold that no group has."""
    for key, manifolds in _OF_MANIFOLDS.items():
        if options.get(key) is not None and not any(g["manifold"] in manifolds for g in groups):
            raise ValueError(f"{key} is for the manifolds {list(manifolds)}. Leave it out.")


def optional_options(group: Mapping[str, Any]) -> dict[str, Any]:
    """Those of `OPTIONAL` that the group sets to something other than their default."""
    options = {}
    for key in OPTIONAL:
        value = group.get(key)
        applies = key in _SHARED or group.get("manifold") in _OF_MANIFOLDS[key]
        if value is not None and applies and not _is_default(key, value):
            options[key] = plain(value)
    return options


def _is_default(key: str, value: object) -> bool:
    if key == "curvature":
        return isinstance(value, Real) and value == 1
    return key in ("gain", "half_state") and value is False


def view_of(group: Mapping[str, Any]) -> dict[str, Any]:
    """Those of a group's options, or of a pattern's, that say what is constrained."""
    view = {key: group.get(key, DEFAULTS[key]) for key in ("manifold", "shape", "side")}
    return view | optional_options(group)


def constraint_of(parameter: Tensor, group: Mapping[str, Any]) -> Constraint:
    """The constraint that a group, or a pattern's options, put on a parameter."""
    return locate(parameter, view_of(group))


def check_group_keys(group: Mapping[str, object], known: Iterable[str], manifold: object) -> None:
    """Refuse a key that looks like a mistyped option. Groups may carry other keys of any name."""
    known = [*known, *OPTIONAL, *SWITCHES]
    for key, value in group.items():
        if key in _UNSUPPORTED and value:
            raise ValueError(f"{key} is an option of torch.optim that geobis lacks. Leave it out.")
        if key in _OF_RULES and key not in known and value:
            warnings.warn(f"This optimizer has no {key}, and ignores the group's.", stacklevel=1)
        if key in _OF_OTHER_MUONS:
            warnings.warn(
                f"geobis ignores the group's key {key!r}: {_OF_OTHER_MUONS[key]}.", stacklevel=1
            )
        unused = key == "curvature" and manifold not in _OF_MANIFOLDS[key]
        if (key in _FOREIGN or unused) and manifold != "euclidean":
            _check_foreign(key, value, manifold)
        # Schedulers and trainers derive their keys from ours, as in max_momentum and lr_scale.
        derived = any(f"_{option}_" in f"_{key}_" for option in known)
        if not derived and (hint := suggestion(key, known, cutoff=0.8)):
            complaint = f"The group's key {key!r} is not an option.{hint}"
            # Words such as "gains" and "dims" are as likely to be the user's own.
            if hint != suggestion(key, OPTIONAL, cutoff=0.8):
                raise ValueError(complaint)
            warnings.warn(complaint, stacklevel=1)


def _check_foreign(key: str, value: Any, manifold: object) -> None:
    """Refuse a key that plainly asks for another geometry, and warn of one that may."""
    if key in _FOREIGN and manifold in _OF_MANIFOLDS["curvature"]:
        # geoopt writes curvature −1 as c=1 or as k=−1, and its hyperboloid has k=1.
        if value not in ((1, -1) if key != "c" else (1,)):
            raise ValueError(
                f"{key}={value!r} is not an option. For curvature −c, give curvature=c."
            )
    else:
        message = (
            f"The group's key {key!r} is no option with the value {value!r}: geobis ignores it."
        )
        warnings.warn(message, stacklevel=1)


def check_number(name: str, value: object, below: float = math.inf, positive: bool = False) -> None:
    """Refuse anything but a number from 0 up to, but not including, `below`."""
    number = float(value) if isinstance(value, (float, Real, Tensor)) else math.nan
    if not 0 <= number < below or (positive and number == 0):
        bounds = f"{'(' if positive else '['}0, {below:g})"
        raise ValueError(f"{name}={value!r} is out of range. Give a number in {bounds}.")


def rate_of(group: Mapping[str, Any], capturing: bool = False) -> Any:
    """The group's checked rate, as a float. In a CUDA graph a tensor stays one, for schedules."""
    lr = group["lr"]
    if isinstance(lr, Tensor) and capturing:
        if not backend(lr).ASYNCHRONOUS:
            raise ValueError("lr cannot be read in a CUDA graph. Give a float32 tensor on the GPU.")
        return lr.clamp(min=0).view(())
    if "initial_lr" in group and -RATE_ROUNDING * group["initial_lr"] < lr < 0:
        return 0.0
    check_number("lr", lr)
    return float(lr)


def check_integer(name: str, value: object, least: int) -> None:
    """Refuse anything but an int of at least `least`."""
    if not isinstance(value, Integral) or isinstance(value, bool) or int(value) < least:
        raise ValueError(f"{name}={value!r} is not valid. Give an int of at least {least}.")


def check_options(group: Mapping[str, Any]) -> None:
    """Check each option on its own."""
    for name, choices in _CHOICES.items():
        if group[name] not in choices:
            raise ValueError(
                f"{name}={group[name]!r} is unknown.{suggestion(group[name], choices)} "
                f"Use one of {list(choices)}."
            )
    check_integer("seed", group["seed"], 0)
    check_integer("block_size", group["block_size"], 1)
    if group["cell_size"] not in (None, "r*"):
        check_integer("cell_size", group["cell_size"], 2)
    optional = optional_options(group)
    check_integer("tile_size", optional.get("tile_size", 2), 2)
    is_on(optional, "half_state")
    costs = group["costs"]
    if (group["budget"] == "scheduled") != (costs is not None):
        raise ValueError(
            "budget='scheduled' and costs=(C0, C1) go together. "
            "Give both or neither; geobis.measure_costs measures the costs."
        )
    if costs is not None:
        if not isinstance(costs, Sequence) or len(costs) not in (2, 3):
            raise ValueError(f"costs={costs!r} is not valid. Give (C0, C1) or (C0, C1, dense).")
        for cost in costs:
            check_number("costs", cost, positive=True)

"""Loading saved state exactly, or not at all."""

from collections.abc import Mapping, Sequence
from numbers import Integral
from typing import Any

import torch
from torch import Tensor

from geobis.layout import local_part
from geobis.optim.groups import PLANNED, permanent_options, replan
from geobis.optim.options import Group, check_options, optional_options, plain, rate_of
from geobis.optim.planning.plans import check_plan
from geobis.optim.rule import Rule
from geobis.optim.tensors import check_state
from geobis.optim.weights import State, Weight, names_in, weights_of

_AFRESH = "Load the model's weights alone, and start this optimizer afresh."
_AS_SAVED = "Build the groups as they were when it was saved."


def checked(
    saved: Mapping[str, Any], groups: Sequence[Group], kind: str, rule: type[Rule]
) -> dict[str, Any]:
    """A state of today's format, ready to load. A foreign or damaged one is refused."""
    for group in saved["param_groups"]:
        if group.get("optimizer", kind) != kind:
            raise ValueError(
                f"state_dict was saved by geobis.{group['optimizer']}, not geobis.{kind}. "
                "Load it into the same kind of optimizer."
            )
    try:
        _check_model(saved["param_groups"], groups)
        pairs = enumerate(zip(saved["param_groups"], groups, strict=True))
        completed = [_completed(*pair, position, rule) for position, pair in pairs]
        keys = [key for group in saved["param_groups"] for key in group["params"]]
        # Other entries are the user's own, which `torch.optim` allows.
        others = saved["state"].keys() - keys
        if strays := sorted(repr(key) for key in others if str(key).isdigit()):
            raise KeyError(f"a parameter for the state {strays[0]}")
        for weight, key in zip(weights_of(completed, rule).values(), keys, strict=True):
            _check_values(weight, saved["state"].get(key, {}))
    except (KeyError, TypeError, AttributeError) as error:
        cause = f"it lacks {error.args[0]}" if isinstance(error, KeyError) else error
        raise ValueError(f"state_dict is damaged: {cause}. Load another. {_AFRESH}") from error
    stored = zip(completed, saved["param_groups"], strict=True)
    return {**saved, "param_groups": [{**new, "params": old["params"]} for new, old in stored]}


def _check_model(saved: Sequence[Group], groups: Sequence[Group]) -> None:
    ours, theirs = ([len(group["params"]) for group in side] for side in (groups, saved))
    if ours != theirs:
        raise ValueError(
            f"state_dict has groups of {theirs} parameters, and this optimizer of {ours}. "
            + _AS_SAVED
        )
    for position, (group, stored) in enumerate(zip(groups, saved, strict=True)):
        then = permanent_options(stored)
        for key, value in permanent_options(group).items():
            if then[key] != value:
                raise ValueError(
                    f"state_dict was saved with {key}={then[key]!r}, and this optimizer has "
                    f"{key}={value!r}. {_AS_SAVED}"
                )
        shapes = stored.get("parameter_shapes", ())
        # ZeRO stores the shapes of the first process's share alone.
        if len(shapes) != len(group["params"]):
            continue
        for name, parameter, shape in zip(
            names_in(group, position), group["params"], shapes, strict=True
        ):
            if (
                shape is not None
                and not torch.nn.parameter.is_lazy(parameter)
                and tuple(shape) != parameter.shape
            ):
                raise ValueError(
                    f"{name} has shape {tuple(parameter.shape)}, and state_dict was saved for "
                    f"shape {tuple(shape)}. Load it into an optimizer of the same model."
                )


def _completed(stored: Group, live: Group, position: int, rule: type[Rule]) -> Group:
    """A stored group with the live parameters, and planned anew if its plans did not survive."""
    group = {**stored, "params": live["params"], "optimizer": live["optimizer"]}
    planned = {key: stored["planned_options"][key] for key in PLANNED}
    group["planned_options"] = planned | optional_options(stored)
    group["parameter_shapes"] = [plain(shape) for shape in stored.get("parameter_shapes", ())]
    rule(group)
    rate_of(group)
    check_options(group)
    # Distributed checkpoints drop empty lists, and a Euclidean parameter's plans are one.
    if not isinstance(group.get("plans"), list) or len(group["plans"]) != len(group["params"]):
        group["parameter_shapes"] = None
    replan(group, position, rule.signed)
    for sides in group["plans"]:
        if not sides and group["manifold"] != "euclidean":
            raise KeyError("a plan")
        for fields in sides:
            check_plan(fields)
    return group


def _check_values(weight: Weight, state: State) -> None:
    try:
        check_state(weight, state)
    except ValueError as error:
        raise TypeError(f"{weight.name}: {str(error).partition('. ')[0]}") from None
    ours = state.keys() & {"step", *weight.slots}
    required = [key for key, slot in weight.slots.items() if slot.required]
    # A free weight counts its steps only under a rule that needs state of it.
    if weight.plans or required:
        required.insert(0, "step")
    for key in required if ours else ():
        if key not in state:
            raise KeyError(f"the {key} of {weight.name}")
    step = state.get("step", 0)
    if not isinstance(step, Integral | Tensor) or not step >= 0:  # type: ignore[operator]
        raise TypeError(f"the step of {weight.name} is {step!r}")
    for key in sorted(ours - {"step"}):
        if (values := local_part(state[key])).is_meta:
            continue
        # A free weight, and so its master, may hold an infinity on purpose.
        if (values.isnan() if key == "master" else ~values.isfinite()).any():
            raise TypeError(f"the {key} of {weight.name} holds a NaN or an infinity")
        if weight.slots[key].nonnegative and (values.real < 0).any():
            raise TypeError(f"the {key} of {weight.name} is negative")

"""Noticing that other code has written to a constrained weight, and left it off its manifold."""

from collections.abc import Iterable, Mapping, Sequence
from enum import Enum
from typing import NamedTuple

import torch
from torch import Tensor

from geobis.kernels import HALF_TYPES
from geobis.optim.groups import check_on_manifold
from geobis.optim.weights import State, Weight

# PyTorch does not record a write through `.data` or NumPy, so the weights are looked at this often.
AUDIT_INTERVAL = 64


class Change(Enum):
    WRITTEN = "other code wrote to it, or it has not been stepped yet"
    CAST_UP = "it was cast up from half precision, and is off its manifold by that rounding"


class Stamp(NamedTuple):
    """A cast, like any assignment to `.data`, leaves the version as it is."""

    dtype: torch.dtype
    shape: torch.Size
    version: int


def stamp_of(parameter: Tensor) -> Stamp:
    return Stamp(parameter.dtype, parameter.shape, parameter._version)


class WriteWatch:
    """Remembers each constrained weight as it was when last seen on its manifold."""

    def __init__(self) -> None:
        self._stamps: dict[Tensor, Stamp] = {}
        self._unstepped: set[Tensor] = set()
        self._steps = 0
        #: The interval in which each weight was last looked at. One may rest for several.
        self._audited: dict[Tensor, int] = {}

    def add(self, parameters: Iterable[Tensor]) -> None:
        """Watch new parameters. Models often initialise through `.data`, which leaves no trace."""
        for parameter in parameters:
            if not (parameter.is_meta or parameter.is_inference()):
                self._stamps[parameter] = stamp_of(parameter)
                self._unstepped.add(parameter)

    def trust(self, stamps: Mapping[Tensor, Stamp]) -> None:
        """Take weights with these stamps to be on their manifolds."""
        self._stamps |= stamps
        self._unstepped -= stamps.keys()

    def check(self, weight: Weight, state: State) -> Change | None:
        """What has happened to the weight. If that left it off its manifold, a `ValueError`."""
        parameter = weight.parameter
        seen = self._stamps.get(parameter)
        now = stamp_of(parameter)
        if seen == now and parameter not in self._unstepped:
            return None
        if seen is not None and _is_cast_up(seen, now):
            return Change.CAST_UP
        if not has_fitting_master(parameter, state):
            check_on_manifold(parameter, weight.name, weight.options)
        return Change.WRITTEN

    def audit(self, weights: Sequence[Weight]) -> None:
        """Count a step of these weights. Now and then, refuse one that is off its manifold."""
        turn = self._steps // AUDIT_INTERVAL
        for weight in weights:
            parameter = weight.parameter
            if weight.plans and self._audited.setdefault(parameter, turn) != turn:
                if not weight.constraint.seems_to_hold(parameter, turn):
                    check_on_manifold(parameter, weight.name, weight.options)
                self._audited[parameter] = turn
        self._steps += 1


def _is_cast_up(seen: Stamp, now: Stamp) -> bool:
    is_only_cast = now.dtype != seen.dtype and now._replace(dtype=seen.dtype) == seen
    return is_only_cast and seen.dtype in HALF_TYPES


def has_fitting_master(parameter: Tensor, state: State) -> bool:
    """Whether the weight is a rounding of its float32 master, even if it has been cast since."""
    if "master" not in state:
        return False
    master = state["master"].to(parameter.device)
    own_type_first = sorted(HALF_TYPES, key=lambda half: half != parameter.dtype)
    # A sharded weight is compared whole, so that every process decides alike.
    roundings = (master.to(half).to(parameter.dtype) for half in own_type_first)
    return any(torch.equal(rounded, parameter) for rounded in roundings)

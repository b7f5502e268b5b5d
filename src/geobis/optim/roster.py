"""The optimizer's parameters, kept up with whatever the user changes between steps."""

from collections.abc import Iterable, Mapping, Sequence

from torch import Tensor

from geobis.kernels import HALF_TYPES
from geobis.optim.gate import readable_gradient
from geobis.optim.masters import has_fitting_master
from geobis.optim.plan.groups import Group, check_on_manifold, check_statistics, replan
from geobis.optim.plan.passes import Member, Ready, State, members_of


def _stamp(parameter: Tensor) -> tuple[object, ...]:
    # A cast, like any assignment to `.data`, leaves the version as it is.
    return parameter.dtype, parameter._version, parameter.shape


class Roster:
    """What is derived from the groups. It is never saved, and is rebuilt on demand."""

    def __init__(self) -> None:
        self._members: dict[Tensor, Member] = {}
        self._plans: list[object] = []
        # Each weight as it was when last seen on its manifold. If it differs, someone else wrote.
        self._stamps: dict[Tensor, tuple[object, ...]] = {}

    def trust(self, parameters: Iterable[Tensor]) -> None:
        """Note that these are on their manifolds now."""
        self._stamps.update((parameter, _stamp(parameter)) for parameter in parameters)

    def active(
        self, groups: Sequence[Group], states: Mapping[Tensor, State], capturing: bool
    ) -> list[tuple[Group, list[Ready]]]:
        """The groups that have gradients, each with those parameters. Nothing is written."""
        for position, group in enumerate(groups):
            replan(group, position)
        plans = [group["plans"] for group in groups]
        if list(map(id, plans)) != list(map(id, self._plans)):
            self._members, self._plans = {}, plans
        if capturing:
            # No weight can be read now.
            self.trust(parameter for group in groups for parameter in group["params"])
        active = []
        for group in groups:
            ready = []
            for parameter in group["params"]:
                gradient = parameter.grad
                # An empty sparse gradient touches no row, like a parameter that was not used.
                if gradient is None or (gradient.is_sparse and not gradient._nnz()):
                    continue
                if (member := self._members.get(parameter)) is None:
                    self._members = members_of(groups)
                    member = self._members[parameter]
                ready.append(self._ready(member, states.get(parameter, {}), group))
            if ready:
                active.append((group, ready))
        return active

    def _ready(self, member: Member, state: State, group: Group) -> Ready:
        parameter, name = member.parameter, member.name
        try:
            gradient = readable_gradient(member, state)
        except ValueError as error:
            raise ValueError(f"{name}: {error}") from None
        if group["statistics"]:
            check_statistics(name, member.passes)
        recast, trusted = False, True
        if member.passes and (seen := self._stamps.get(parameter)) != (now := _stamp(parameter)):
            trusted = False
            recast = seen is not None and seen[0] in HALF_TYPES and seen[1:] == now[1:]
            if not recast and not has_fitting_master(parameter, state):
                check_on_manifold(parameter, name, group)
        return Ready(*member, gradient, recast, trusted)

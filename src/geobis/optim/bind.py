"""Binding: every check and choice of a step, made once, and good until its fingerprint changes."""

import copy
import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from itertools import pairwise
from operator import attrgetter, itemgetter
from typing import Any

from torch import Tensor

from geobis.designs.catalogue import DESIGNS
from geobis.geometry.layout import local_part
from geobis.kernels import HALF_TYPES, is_accelerated
from geobis.kernels.matrices import is_wrapper
from geobis.optim.binding.checks import Checked, check_tensors, readable_gradient
from geobis.optim.binding.fingerprints import Fingerprint, fingerprint
from geobis.optim.binding.groups import Group, about, check_on_manifold, check_statistics, replan
from geobis.optim.binding.members import Member, State, members_of, shares_in
from geobis.optim.binding.sharding import shard_group
from geobis.optim.free import FreeProgram, kind_of
from geobis.optim.guard import Guard, obeys_flag
from geobis.optim.masters import has_fitting_master
from geobis.optim.program import Lot, Program
from geobis.optim.rule import Rule, rate_of
from geobis.optim.tiled.program import TiledProgram

# The most entries in a batch of several parameters. It then stays in cache between its passes.
BATCH_ENTRIES = 2**21
# Where launches or collectives count for more. This bounds the memory of a step's temporaries.
LARGE_BATCH_ENTRIES = 2**27

#: Each weight as it was when last seen on its manifold. If it differs, someone else wrote.
Stamps = dict[Tensor, tuple[object, ...]]
_VERSION, _STEP = attrgetter("_version"), itemgetter("step")


def stamp(parameter: Tensor) -> tuple[object, ...]:
    """A cast, like any assignment to `.data`, leaves the version as it is."""
    return parameter.dtype, parameter._version, parameter.shape


class BoundGroup:
    """The programs of those of a group's parameters that have one share of its rate.

    Its rule is built anew when a hyperparameter changes.
    """

    def __init__(
        self, group: Group, share: float, programs: Sequence[Any], keys: Sequence[str]
    ) -> None:
        self.group, self.programs, self._keys = group, programs, keys
        self.share = share
        self._settings: list[Any] | None = None

    def read(self, kind: type[Rule], capturing: bool) -> None:
        """Take this step's hyperparameters, or raise a `ValueError`."""
        lr = self.group["lr"]
        self.lr = lr if type(lr) is float and 0 <= lr < math.inf else rate_of(self.group, capturing)
        if (settings := list(map(self.group.get, self._keys))) != self._settings:
            self.rule, self._settings = kind(self.group), copy.deepcopy(settings)

    def scaled_lr(self, factor: Any) -> Any:
        """Its rate under the optimizer's own schedule."""
        factor = factor * self.share if self.share != 1 else factor
        return self.lr * factor if isinstance(factor, Tensor) or factor != 1 else self.lr


class Binding:
    """The programs of the parameters that have gradients. Making it writes nothing."""

    def __init__(
        self,
        groups: Sequence[Group],
        states: Mapping[Tensor, State],
        rule: type[Rule],
        hyperparameters: Sequence[str],
        stamps: Stamps,
    ) -> None:
        for position, group in enumerate(groups):
            replan(group, position, rule.signed)
        members = members_of(groups, rule)
        self.members: list[Checked] = []
        self.groups: list[BoundGroup] = []
        tiled: list[tuple[Checked, BoundGroup]] = []
        for group in groups:
            by_share: dict[float, list[Checked]] = defaultdict(list)
            for parameter, share in zip(group["params"], shares_in(group), strict=True):
                gradient = parameter.grad
                if gradient is not None and not (gradient.is_sparse and not gradient._nnz()):
                    state, place = states.get(parameter, {}), len(self.members)
                    operands = members[parameter], place, state, group, stamps
                    self.members.append(_checked(*operands, rule.signed))
                    by_share[share].append(self.members[-1])
            for share, own in by_share.items():
                others = [each for each in own if not _has_tiles(each)]
                programs = list(_programs(others, states, group, rule)) if others else []
                self.groups.append(bound := BoundGroup(group, share, programs, hyperparameters))
                tiled += [(each, bound) for each in own if _has_tiles(each)]
        self.tiled = TiledProgram(tiled, states) if tiled else None
        self.guard = Guard(self.members)
        self.irregular = [each for each in self.members if not each.regular]
        self._constrained = [each.parameter for each in self.members if each.passes]
        self._kinds = [(weight.dtype, weight.shape) for weight in self._constrained]
        #: What the next step must find. Nothing fits until the first has made the state.
        self.fingerprint = Fingerprint([], [])

    def note_step(self, groups: Sequence[Group], states: Mapping[Tensor, State]) -> None:
        """Record what its own step has changed."""
        marks, weights = self.fingerprint.marks, self._constrained
        steps = map(_STEP, map(states.__getitem__, weights))
        clock = list(zip(map(_VERSION, weights), steps, strict=True))
        self.fingerprint = Fingerprint(marks or fingerprint(groups, states)[0].marks, clock)

    def stamps(self) -> Stamps:
        """Its weights as its last step left them."""
        each = zip(self._constrained, self._kinds, self.fingerprint.clock, strict=False)
        return {weight: (dtype, version, shape) for weight, (dtype, shape), (version, _) in each}

    def make_readable(self, gradients: list[Tensor]) -> None:
        """Replace the members' irregular gradients in this list. `.grad` stays as it is."""
        for each in self.irregular:
            with about(each.name):
                gradients[each.place] = readable_gradient(each.parameter)


def _checked(
    member: Member, place: int, state: State, group: Group, stamps: Stamps, signed: bool
) -> Checked:
    parameter, name = member.parameter, member.name
    with about(name):
        regular = check_tensors(member, state)
    if group["statistics"]:
        check_statistics(name, member.passes)
    recast, trusted = False, True
    if member.passes and (seen := stamps.get(parameter)) != (now := stamp(parameter)):
        trusted = False
        recast = seen is not None and seen[0] in HALF_TYPES and seen[1:] == now[1:]
        if not recast and not has_fitting_master(parameter, state):
            check_on_manifold(parameter, name, group)
    obeys = obeys_flag(member, group, signed)
    return Checked(member, *member[:4], place, regular, recast, trusted, obeys)


def _has_tiles(member: Checked) -> bool:
    return bool(member.passes and member.passes[0].matrices)


def _programs(
    members: Sequence[Checked], states: Mapping[Tensor, State], group: Group, rule: type[Rule]
) -> Iterator[Program | FreeProgram]:
    alike: dict[tuple[Any, object], list[Checked]] = defaultdict(list)
    if group["manifold"] == "euclidean":
        for each in members:
            alike[None, kind_of(each)].append(each)
        yield from map(FreeProgram, alike.values())
        return
    for each in members:
        parameter, state = each.parameter, states.get(each.parameter, {})
        processes = shard_group(each.member, state, group, rule)
        # On a GPU, weights that have missed steps would each cost launches of their own.
        step = None if each.obeys_flag else int(state.get("step", 0))
        kind = each.passes, parameter.dtype, parameter.device, step
        alike[processes, kind if processes or _may_join(each, group) else each.place].append(each)
    lots = [
        Lot(some, group, rule, processes)
        for (processes, _), like in alike.items()
        for some in _split(like, processes, rule.signed)
    ]
    yield from map(Program, [lots] if group["share_budget"] else [[lot] for lot in lots])


def _may_join(member: Checked, options: Group) -> bool:
    parameter: Any = member.parameter
    return (
        not options["statistics"]
        and all(DESIGNS[each.plan.design].batched for each in member.passes)
        and parameter.is_contiguous()
        and not is_wrapper(parameter)
        and not parameter.grad.is_sparse
    )


def _split(like: list[Checked], processes: Any, signed: bool) -> list[list[Checked]]:
    """Lots of a bounded size. Weights that share memory must take turns."""
    if len(like) == 1:
        return [like]
    weights = [local_part(member.parameter) for member in like]
    first, starts = weights[0], sorted(weight.data_ptr() for weight in weights)
    most = BATCH_ENTRIES // first.numel()
    if processes or (like[0].passes[0].is_replayable(signed) and is_accelerated(first)):
        most = LARGE_BATCH_ENTRIES // first.numel()
    if not most or min(later - earlier for earlier, later in pairwise(starts)) < first.nbytes:
        most = 1
    return [like[begin : begin + most] for begin in range(0, len(like), most)]

"""The sampled step. It moves every constrained weight but those of `tiled`.

A program is bound once, and holds every choice that the shapes, types and options allow. Running
it asks the tensors only for their addresses.
"""

from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor

from geobis.analysis.statistics import step_statistics
from geobis.designs.catalogue import DESIGNS
from geobis.designs.pooled import Pooled
from geobis.kernels import working_type
from geobis.optim.allowance import choose_allowance
from geobis.optim.batch import Batch, Stage
from geobis.optim.binding.checks import Checked
from geobis.optim.binding.members import State
from geobis.optim.guard import Clearance
from geobis.optim.masters import Masters
from geobis.optim.rule import Rule

States = Mapping[Tensor, State]


def step(batches: Sequence[Batch], rule: Rule, lr: Any) -> dict[str, float]:
    """Step one batch, or several that share a budget, and return any statistics."""
    parts, first, statistics = [], batches[0], {}
    for batch in batches:
        parts.append(batch.blocks(rule.advance(batch)))
        if batch.stage.has_gain:
            batch.grow(rule.advance_gain(batch))
    blocks = Pooled(parts) if first.options["share_budget"] else parts[0]
    design, allowance = first.stage.allowance or choose_allowance(batches, parts, rule)
    draw = DESIGNS[design].draw(blocks, allowance, first.stream)
    if first.options["statistics"]:
        statistics = step_statistics(parts, blocks, design, allowance, draw)
    if first.moves:
        # This moves the points, and carries the momentum along.
        draw.apply(blocks, lr)
    for batch in batches:
        batch.store()
    return statistics


class Lot:
    """Parameters that agree in shape, type, device and plan, and so step as one.

    They agree in their step counts too, unless they are on a GPU.
    """

    def __init__(
        self, members: Sequence[Checked], options: Mapping[str, Any], rule: type[Rule], group: Any
    ) -> None:
        """With a process `group`, they are shards that are stepped where they lie."""
        self.members, self.places = members, [each.place for each in members]
        self._masters = Masters(members)
        stacks: dict[str, Tensor] = {}
        self.stages = [Stage(p, members, options, rule, group, stacks) for p in members[0].passes]
        self._fresh = True

    def begin(
        self, states: States, gradients: Sequence[Tensor], clearance: Clearance
    ) -> tuple[Any, Any]:
        """Returns its own states and gradients, ready for the step."""
        own = self._masters.begin(states, clearance)
        if self._fresh:
            for each, state in zip(self.members, own, strict=True):
                for key in state.keys() & each.member.slots if self.stages[0].as_stored else ():
                    # A loaded one may be stored transposed.
                    state[key] = state[key].contiguous()
            for stage in self.stages:
                stage.note_resets(own)
        self._fresh, taken = False, list(map(gradients.__getitem__, self.places))
        if not self.stages[0].this_pass.last:
            # The first pass turns the gradient with the weight, and `.grad` must stay as it is.
            taken = [g.detach().to_dense().to(working_type(g.dtype), copy=True) for g in taken]
        return own, taken


class Program:
    """The step of one lot, or of several that share a budget."""

    def __init__(self, lots: Sequence[Lot]) -> None:
        self.lots = lots

    def run(
        self, states: States, gradients: Sequence[Tensor], rule: Rule, lr: Any, clearance: Clearance
    ) -> dict[str, float]:
        """Take each pass in turn, and return any statistics under each parameter's name."""
        report: dict[str, float] = {}
        begun = []
        for lot in self.lots:
            begun.append((lot, *lot.begin(states, gradients, clearance)))
        for index in range(len(self.lots[0].stages)):
            batches = []
            for lot, own, taken in begun:
                batches.append(Batch(lot.stages[index], own, taken, lr, clearance))
            if statistics := step(batches, rule, lr):
                for batch in batches:
                    report |= _named(statistics, batch.stage)
        return report


def _named(statistics: dict[str, float], stage: Stage) -> dict[str, float]:
    report: dict[str, float] = {}
    each = stage.this_pass
    for member in stage.members:
        own = {**statistics, "constraint_error": each.constraint.violation(member.parameter)}
        report |= {f"{member.name}/{each.key(key, True)}": value for key, value in own.items()}
    return report

"""The step of unconstrained parameters, which is the rule's own from `torch.optim`."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from geobis.geometry.layout import local_part
from geobis.kernels import HALF_TYPES, backend
from geobis.kernels.matrices import Matrices, is_gapless, is_wrapper
from geobis.optim.binding.checks import Checked
from geobis.optim.binding.members import State
from geobis.optim.guard import Clearance
from geobis.optim.masters import stepped_copy
from geobis.optim.rule import Rule


def kind_of(member: Checked) -> tuple[Any, ...] | None:
    """What weights must share to be stepped by operations on lists. None if it needs copies."""
    weight: Any = member.parameter
    if not member.regular or is_wrapper(weight) or weight.is_neg() or weight.is_conj():
        return None
    if weight.stride() != weight.grad.stride():
        return None
    if weight.dtype not in HALF_TYPES:
        return ()
    return (weight.dtype, weight.device) if weight.numel() and is_gapless(weight) else None


class FreeProgram:
    """Steps weights of one kind. Those of half precision go through their masters."""

    def __init__(self, members: Sequence[Checked]) -> None:
        self.members, self.parameters = members, [each.parameter for each in members]
        self.places = [each.place for each in members]
        self._kind, self._fresh = kind_of(members[0]), True

    def run(
        self,
        states: Mapping[Tensor, State],
        gradients: Sequence[Tensor],
        rule: Rule,
        lr: Any,
        clearance: Clearance,
    ) -> dict[str, float]:
        """Take the step."""
        own = list(map(states.__getitem__, self.parameters))
        weights, taken = self.parameters, list(map(gradients.__getitem__, self.places))
        for each, state in zip(self.members, own, strict=True) if self._fresh else ():
            each.member.follow(state)
        if self._kind and (masters := self._masters(own)):
            weights, halves, taken = masters, taken, list(map(torch.empty_like, masters))
            torch._foreach_copy_(taken, halves)
        elif self._fresh or self._kind != ():
            weights = [
                stepped_copy(each, state, False).resolve_conj().resolve_neg()
                for each, state in zip(self.members, own, strict=True)
            ]
            taken = [local_part(g).to(w.dtype) for g, w in zip(taken, weights, strict=True)]
            if self._kind and clearance.rehearses:
                self._masters(own)
        if self._fresh or self._kind is None:
            self._step, self._fresh = rule.bind_free(weights, taken, own), False
        self._step(rule, weights, taken, own, lr, clearance)
        if self._kind:
            torch._foreach_copy_(self.parameters, weights)
        elif weights is not self.parameters:
            for parameter, weight in zip(self.parameters, weights, strict=True):
                if weight is not parameter:
                    parameter.copy_(weight)
        torch.autograd.graph.increment_version(self.parameters)
        return {}

    def _masters(self, states: Sequence[State]) -> list[Tensor]:
        """With whatever was written to their weights. No list, unless all lie as their weights."""
        by_size: dict[int, list[list[Tensor]]] = defaultdict(list)
        for half, state in zip(self.parameters, states, strict=True):
            master, size = state.get("master"), half.numel()
            if master is None or master.stride() != half.stride():
                return []
            by_size[size].append([each.as_strided([size], [1]) for each in (master, half)])
        for size, pairs in by_size.items():
            stacks = (Matrices(parts, (len(pairs), 1, size)) for parts in zip(*pairs, strict=True))
            backend(self.parameters[0]).adopt(*stacks)
        return [state["master"] for state in states]

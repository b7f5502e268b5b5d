"""Stepping unconstrained parameters, and half-precision ones through a float32 master copy."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from geobis.geometry.layout import local_part
from geobis.optim.guard import Clearance
from geobis.optim.masters import stepped_copy
from geobis.optim.plan.passes import Ready, State
from geobis.optim.rules.base import Rule
from geobis.optim.state import follow


def step_euclidean(
    members: Sequence[Ready], states: Mapping[Tensor, State], rule: Rule, clearance: Clearance
) -> None:
    """Step the parameters of a Euclidean group by the rule's own `torch.optim` step."""
    parameters = [member.parameter for member in members]
    own, weights, gradients = [states[parameter] for parameter in parameters], [], []
    for member, state in zip(members, own, strict=True):
        follow(member.parameter, state)
        weights.append(stepped_copy(member, state).resolve_conj().resolve_neg())
        gradients.append(local_part(member.gradient).to(weights[-1].dtype))
    rule.step_euclidean(weights, gradients, own, clearance)
    for parameter, weight in zip(parameters, weights, strict=True):
        if weight is not parameter:
            parameter.copy_(weight)
    torch.autograd.graph.increment_version(parameters)

"""Stepping unconstrained parameters, and half-precision ones through a float32 master copy."""

import torch
from torch import Tensor

from geobis.geometry.layout import HALF_TYPES, local_part
from geobis.optim.batch import State
from geobis.optim.checkpoints import follow
from geobis.optim.guard import Clearance
from geobis.optim.rules.base import Rule


def step_euclidean(
    parameters: list[Tensor], states: list[State], rule: Rule, clearance: Clearance
) -> None:
    """Step the parameters of a Euclidean group by the rule's own `torch.optim` step."""
    weights, gradients = [], []
    for parameter, state in zip(parameters, states, strict=True):
        follow(parameter, state)
        weight = parameter
        if parameter.dtype in HALF_TYPES:
            master = state.get("master", parameter).float()
            current = master.to(parameter.dtype) == parameter
            weight = state["master"] = torch.where(current, master, parameter)
        weights.append(weight)
        gradients.append(local_part(parameter.grad).to(weight.dtype))
    rule.step_euclidean(weights, gradients, states, clearance)
    for parameter, weight in zip(parameters, weights, strict=True):
        if weight is not parameter:
            parameter.copy_(weight)
    torch.autograd.graph.increment_version(parameters)

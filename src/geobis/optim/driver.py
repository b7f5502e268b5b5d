"""Taking each parameter of a group to the step that suits it."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from geobis.geometry.constraints import constraint_error
from geobis.geometry.layout import HALF_TYPES, local_part
from geobis.optim import fused
from geobis.optim.checkpoints import follow
from geobis.optim.rules import Rule
from geobis.optim.screening import Screening
from geobis.optim.step import step
from geobis.optim.tracks import State, Track, Work, refresh_master


def step_constrained(
    members: Sequence[tuple[list[Track], State]],
    screening: Screening,
    rule: Rule,
    group: Mapping[str, Any],
) -> dict[str, float]:
    """Step parameters, each given by its tracks and state. Returns statistics, if asked for."""
    for tracks, state in members:
        follow(tracks[0].parameter, state)
        state["step"] = int(state.get("step", 0)) + 1
        refresh_master(tracks[0], state)
        rule.prepare(tracks[0], state, screening.healthy)
    statistics = {}
    for side in range(len(members[0][0])):
        fusing: list[tuple[Track, State]] = []
        composing: list[tuple[Track, State]] = []
        for tracks, state in members:
            chosen = fusing if fused.fits(tracks[side], rule, group) else composing
            chosen.append((tracks[side], state))
        fused.step(fusing, screening, rule, group)
        for pool in [composing] if group["share_budget"] else [[one] for one in composing]:
            works = [Work(track, state, rule.averaging, screening) for track, state in pool]
            if found := step(works, rule, group):
                for track, _ in pool:
                    error = constraint_error(track.parameter, group["manifold"], group["shape"])
                    for key, value in {**found, "constraint_error": error}.items():
                        statistics[f"{track.name}/{track.key(key)}"] = value
    return statistics


def step_euclidean(
    parameters: list[Tensor], states: list[State], screening: Screening, rule: Rule
) -> None:
    """Step unconstrained parameters; half-precision ones through a float32 master copy."""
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
    rule.step_euclidean(weights, gradients, states, screening)
    for parameter, weight in zip(parameters, weights, strict=True):
        if weight is not parameter:
            parameter.copy_(weight)
    torch.autograd.graph.increment_version(parameters)

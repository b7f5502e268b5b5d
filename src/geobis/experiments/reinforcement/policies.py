"""The slides' policies, and the optimizer that makes each what it is."""

from typing import Any

import numpy as np
import torch
from torch import nn

import geobis
from geobis.experiments.errors import InputError
from geobis.experiments.settings import Evolution

Weights = dict[str, np.ndarray]

DESIGNS = {"exact": "dense", "stochastic": "matching"}


def build_policy(settings: Evolution, observations: int, actions: int) -> nn.ParameterDict:
    """The starting weights. Every policy starts with a zero readout, and so stands still."""
    torch.manual_seed(settings.seed)
    hidden = settings.hidden
    if settings.policy == "affine":
        weights = {"readout": torch.zeros(actions, observations)}
    else:
        weights = {
            "embedding": torch.randn(hidden, observations) / observations**0.5,
            "recurrent": torch.randn(hidden, hidden) / hidden**0.5,
            "readout": torch.zeros(actions, hidden),
        }
        if settings.policy != "vanilla":
            geobis.project_(weights["recurrent"])
    return nn.ParameterDict({**weights, "offset": torch.zeros(actions)})


def build_optimizer(settings: Evolution, policy: nn.ParameterDict) -> torch.optim.Optimizer:
    # A matching weights each of its pairs by d − 1, so at one rate its steps are √(d − 1) times as
    # long as the exact ones, and would scramble the matrix.
    length = (settings.hidden - 1) ** 0.5 if settings.policy == "stochastic" else 1
    groups: list[dict[str, Any]] = [
        {"params": [weight for name, weight in policy.items() if name != "recurrent"]}
    ]
    if "recurrent" in policy:
        rate = settings.recurrent_lr or settings.lr / length
        groups.insert(0, {"params": [policy["recurrent"]], "lr": rate})
    kind: Any = torch.optim.Adam
    options: dict[str, Any] = {}
    if settings.policy in DESIGNS:
        kind = geobis.Adam
        options = {"design": DESIGNS[settings.policy], "seed": settings.seed}
        groups[1]["manifold"] = "euclidean"
    try:
        return kind(groups, lr=settings.lr, **options | (settings.options or {}))
    except (TypeError, ValueError) as error:
        raise InputError(f"'options' do not fit '{settings.policy}': {error}") from error


class Actor:
    """Runs a policy through one episode: h ← tanh(Wh + Uo), and the action is Vh + c."""

    def __init__(self, weights: Weights) -> None:
        self.weights = weights
        self.state = np.zeros(weights["readout"].shape[1], np.float32)

    def act(self, observation: np.ndarray) -> np.ndarray:
        weights = self.weights
        features = observation.astype(np.float32)
        if "recurrent" in weights:
            entering = weights["embedding"] @ features
            features = self.state = np.tanh(weights["recurrent"] @ self.state + entering)
        return weights["readout"] @ features + weights["offset"]

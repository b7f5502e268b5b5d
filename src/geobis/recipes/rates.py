"""The rates and the momentum that `Muon(model)` takes for a run of some length, width and batch.

They were tuned on one small Llama, and follow powers of each size from there.
"""

from statistics import median
from typing import NamedTuple

from torch import Tensor

from geobis.recipes.roles import Role

# The run that they were tuned on.
TUNED_STEPS, TUNED_WIDTH, TUNED_TOKENS = 300, 128, 2048
# How long a run is taken to be if that is not told, and the length below which no rate rises.
ASSUMED_STEPS, FEWEST_STEPS = 400, 150
HIDDEN_RATE = 0.06
# Its share of that, in a model whose embedding is its head too, and so grows slowly.
TIED_SHARE = 0.6
FREE_RATES = {"embedding": 0.16, "vector": 0.02}
# These read a vector, and so their rates fall with its length. The last is for any other role.
DENSE_RATES, DENSE_RATE = {"head": 0.016, "tied": 0.024, "beside tied": 0.024}, 0.01
BETAS, HEAD_BETAS = (0.8, 0.95), (0.6, 0.997)
# One minus the momentum. A longer run can afford a longer memory.
INTAKE, LEAST_INTAKE, INTAKE_POWER = 0.07, 0.04, -0.25
# A trained model has far less way to go.
PRETRAINED_SHARE = 0.02

# The first three are near those that the Marin project fitted for Muon at a fixed norm.
STEPS_POWER, WIDTH_POWER, TOKENS_POWER, INPUTS_POWER = -0.35, -0.35, 0.15, -0.5


class Run(NamedTuple):
    """What is known of a training run."""

    steps: int
    tokens: int
    pretrained: bool

    def share(self) -> float:
        """What every rate of the tuned run is multiplied by."""
        batch = (self.tokens / TUNED_TOKENS) ** TOKENS_POWER
        return self._length**STEPS_POWER * batch * (PRETRAINED_SHARE if self.pretrained else 1)

    def momentum(self) -> float:
        return round(1 - max(INTAKE * self._length**INTAKE_POWER, LEAST_INTAKE), 3)

    @property
    def _length(self) -> float:
        return max(self.steps, FEWEST_STEPS) / TUNED_STEPS


def hidden_rate(roles: dict[Tensor, Role]) -> float:
    """That of the tuned run, at this model's width."""
    hidden = [(p.numel(), role.inputs) for p, role in roles.items() if role.name == "hidden"]
    width = median([min(inputs, size // inputs) for size, inputs in hidden] or [0])
    share = TIED_SHARE if any(role.name == "tied" for role in roles.values()) else 1
    return share * HIDDEN_RATE * max(width / TUNED_WIDTH, 1) ** WIDTH_POWER


def free_rate(role: Role) -> float:
    """That of the tuned run, for a parameter with no constraint."""
    if role.name in FREE_RATES:
        return FREE_RATES[role.name]
    return (
        DENSE_RATES.get(role.name, DENSE_RATE) * max(role.inputs / TUNED_WIDTH, 1) ** INPUTS_POWER
    )

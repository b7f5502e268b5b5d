"""The rates and the momentum that `Muon(model)` takes for a run of some length, width and batch.

They were tuned on one small Llama, and follow powers of each size from there.
"""

from statistics import median
from typing import NamedTuple

from torch import Tensor

from geobis.recipes.roles import Role

# The run that they were tuned on, and how long one is taken to be if that is not told.
TUNED_STEPS, TUNED_WIDTH, TUNED_TOKENS = 300, 128, 2048
ASSUMED_STEPS = 400
HIDDEN_RATE, MOMENTUM = 0.05, 0.93
FREE_RATES = {"embedding": 0.16, "vector": 0.02}
# These read a vector, and so their rates fall with its length. The last is for any other role.
DENSE_RATES, DENSE_RATE = {"head": 0.016, "tied": 0.024, "beside tied": 0.024}, 0.01
BETAS, HEAD_BETAS = (0.8, 0.95), (0.6, 0.997)
# A trained model has far less way to go.
PRETRAINED_SHARE = 0.02

STEPS_POWER, WIDTH_POWER, TOKENS_POWER, INPUTS_POWER = -0.35, -0.35, 0.15, -0.5


class Run(NamedTuple):
    """What is known of a training run."""

    steps: int
    tokens: int
    pretrained: bool

    def share(self) -> float:
        """What every rate is multiplied by. A shorter run or a smaller batch was not tuned for."""
        length = max(self.steps / TUNED_STEPS, 1) ** STEPS_POWER
        batch = (self.tokens / TUNED_TOKENS) ** TOKENS_POWER
        return length * batch * (PRETRAINED_SHARE if self.pretrained else 1)

    def momentum(self) -> float:
        return MOMENTUM


def hidden_rate(roles: dict[Tensor, Role]) -> float:
    """That of the tuned run, at this model's width."""
    hidden = [(p.numel(), role.inputs) for p, role in roles.items() if role.name == "hidden"]
    width = median([min(inputs, size // inputs) for size, inputs in hidden] or [0])
    return HIDDEN_RATE * max(width / TUNED_WIDTH, 1) ** WIDTH_POWER


def free_rate(role: Role) -> float:
    """That of the tuned run, for a parameter with no constraint."""
    if role.name in FREE_RATES:
        return FREE_RATES[role.name]
    return (
        DENSE_RATES.get(role.name, DENSE_RATE) * max(role.inputs / TUNED_WIDTH, 1) ** INPUTS_POWER
    )

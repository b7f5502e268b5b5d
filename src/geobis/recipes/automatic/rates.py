"""The rates and the momentum that `Muon(model)` takes for a run of some length, width and batch.

Those of fresh layers were tuned on one small Llama, and follow powers of each size from there.
"""

from collections.abc import Iterable
from statistics import median
from typing import NamedTuple

from torch import Tensor

from geobis.recipes.automatic.roles import Role

# The run that they were tuned on.
TUNED_STEPS, TUNED_WIDTH, TUNED_TOKENS = 300, 128, 2048
# How long a run is taken to be if that is not told, and the length below which no rate rises.
ASSUMED_STEPS, FEWEST_STEPS = 400, 150
HIDDEN_RATE = 0.048
# Its share of that, in a model whose embedding is its head too, and so grows slowly.
TIED_SHARE = 0.6
FREE_RATES = {"embedding": 0.22, "vector": 0.04}
# These read a vector, or are added to one, and so their rates fall with its length.
DENSE_RATES = {"head": 0.024, "tied": 0.036, "positions": 0.024}
DENSE_RATES |= dict.fromkeys(("router", "stem", "thin", "unknown"), 0.01)
BETAS = 0.8, 0.95
# The loss answers at once to these, so they want little momentum. A rare row needs a long memory.
QUICK_ROLES, QUICK_BETAS = ("embedding", "head", "tied", "vector"), (0.2, 0.997)
# One minus the momentum. A run that is longer than any that we tuned can afford a longer memory.
INTAKE, LEAST_INTAKE, INTAKE_POWER, LONGEST_TUNED = 0.1, 0.05, -0.25, 1500

# A trained matrix changes by this share of its size in a step. A trained vector's entry moves so far.
TRAINED_RATE, TRAINED_FREE_RATE, TRAINED_VECTOR_RATE = 0.003, 0.003, 3e-4
# Batch normalisation undoes much of what a step disturbs, so such networks take larger ones.
BATCH_NORM_SHARE = 6
# An adapter's output factor changes the weight that it adapts by this share, at most.
ADAPTER_RATE = 0.003

# The first three are near those that the Marin project fitted for Muon at a fixed norm.
STEPS_POWER, WIDTH_POWER, TOKENS_POWER, INPUTS_POWER = -0.4, -0.35, 0.15, -0.5

CONSTRAINED = ("hidden", "orthogonal")


class Run(NamedTuple):
    """What is known of a training run."""

    steps: int
    tokens: int
    width: float
    tied: bool
    batch_norm: bool

    @classmethod
    def of(cls, steps: int, tokens: int, roles: Iterable[tuple[Tensor, Role]], batch_norm: bool) -> "Run":
        """The run that trains these parameters."""
        sizes = [(each.numel(), role) for each, role in roles]
        hidden = ((size, role.inputs) for size, role in sizes if role.name == "hidden")
        width = median([min(inputs, size // inputs) for size, inputs in hidden] or [0])
        tied = any(role.name == "tied" for _, role in sizes)
        return cls(steps, tokens, width, tied, batch_norm)

    def momentum(self) -> float:
        intake = INTAKE * max(self.steps / LONGEST_TUNED, 1) ** INTAKE_POWER
        return round(1 - max(intake, LEAST_INTAKE), 3)

    def rate(self, role: Role, trained: float, size: float) -> float:
        """That of a parameter which is so surely trained, and has entries of this size.

        An adapter's size is the step that would change the weight that it adapts by its whole norm.
        """
        run = self._length**STEPS_POWER * (self.tokens / TUNED_TOKENS) ** TOKENS_POWER
        if role.name == "adapter":
            return run * self._narrowness * ADAPTER_RATE * size
        fresh = self._fresh_rate(role)
        lowered = min(self._trained_rate(role, size), fresh)
        return run * fresh * (lowered / fresh) ** trained

    def _fresh_rate(self, role: Role) -> float:
        if role.name in CONSTRAINED:
            return HIDDEN_RATE * self._narrowness * (TIED_SHARE if self.tied else 1)
        if role.name in FREE_RATES:
            return FREE_RATES[role.name]
        return DENSE_RATES[role.name] * max(role.inputs / TUNED_WIDTH, 1) ** INPUTS_POWER

    def _trained_rate(self, role: Role, size: float) -> float:
        share = self._narrowness * (BATCH_NORM_SHARE if self.batch_norm else 1)
        if role.name == "vector" or not (size or role.name in CONSTRAINED):
            return share * TRAINED_VECTOR_RATE
        if role.name not in CONSTRAINED:
            return share * TRAINED_FREE_RATE * size
        # A matrix below the norm that it would grow into takes steps in proportion to that norm.
        return share * TRAINED_RATE * min(size * role.inputs**0.5 or 1, 1)

    @property
    def _length(self) -> float:
        return max(self.steps, FEWEST_STEPS) / TUNED_STEPS

    @property
    def _narrowness(self) -> float:
        return max(self.width / TUNED_WIDTH, 1) ** WIDTH_POWER

"""The rates and the momentum that `Muon(model)` takes for a run of some length, width and batch.

The rates of fresh layers were tuned on one small Llama. For other runs they are scaled by powers of
the length, the width and the batch.
"""

import math
from collections.abc import Iterable
from statistics import median
from typing import NamedTuple

from torch import Tensor

from geobis.recipes.automatic.roles import Role

# The run that the fresh rates were tuned on.
TUNED_STEPS = 300
TUNED_WIDTH = 128
TUNED_TOKENS = 2048
# The length that is assumed if `steps` is not given, and the length below which a shorter run gets
# no higher rate.
ASSUMED_STEPS = 400
FEWEST_STEPS = 150
HIDDEN_RATE = 0.048
# The share of `HIDDEN_RATE` for a model whose embedding is also its head. Such an embedding grows
# slowly.
TIED_SHARE = 0.6
FREE_RATES = {"embedding": 0.22, "vector": 0.04}
# Parameters of these roles read a vector, or are added to one, so their rates fall with that
# vector's length.
DENSE_RATES = {"head": 0.024, "tied": 0.036, "positions": 0.024}
DENSE_RATES |= dict.fromkeys(("router", "stem", "thin", "unknown"), 0.01)
# Beyond this width, the rates of the head and the vectors fall, down to this share. That was tried
# at width 1024.
WIDE = 512
WIDE_SHARE = 0.5
BETAS = 0.8, 0.95
# In tuning, these roles did best with a low first beta and a high second beta. A row that seldom
# gets a gradient needs that long memory.
QUICK_ROLES = "embedding", "head", "tied", "vector"
QUICK_SECOND_BETA = 0.997
# Those roles' first beta for batches of `TUNED_TOKENS` and of `LARGE_TOKENS`. An unknown batch
# takes the large batch's beta, which loses less if the guess is wrong.
SMALL_BATCH_BETA = 0.2
LARGE_BATCH_BETA = 0.6
LARGE_TOKENS = 16384
# One minus the momentum. A run that is longer than any that we tuned can afford a longer memory.
INTAKE = 0.1
LEAST_INTAKE = 0.05
INTAKE_POWER = -0.25
LONGEST_TUNED = 1500

# A trained matrix changes by this share of its size in a step. A vector's entry moves this far.
TRAINED_RATE = 0.002
TRAINED_FREE_RATE = 0.002
TRAINED_VECTOR_RATE = 2e-4
# The length of run at which the trained rates hold, and the shortest run that they were fitted on.
# They fall as the root of the steps, since noise grows that fast.
TRAINED_STEPS = 100
FEWEST_TRAINED_STEPS = 24
TRAINED_STEPS_POWER = -0.5
# The widest model that the trained rates were fitted on. Wider ones are fine-tuned at lower rates.
TRAINED_WIDTH = 768
TRAINED_WIDTH_POWER = -0.5
# Batch normalisation undoes much of what a step disturbs, so such networks take larger ones.
BATCH_NORM_SHARE = 9
# An adapter's output factor changes the weight that it adapts by this share, at most.
ADAPTER_RATE = 0.004

# The first three exponents are near those that the Marin project fitted for Muon at a fixed norm.
STEPS_POWER = -0.4
WIDTH_POWER = -0.35
TOKENS_POWER = 0.15
INPUTS_POWER = -0.5

CONSTRAINED = ("hidden", "orthogonal")


class Run(NamedTuple):
    """What is known of a training run."""

    steps: int
    tokens: int | None
    width: float
    tied: bool
    batch_norm: bool

    @classmethod
    def of(
        cls, steps: int, tokens: int | None, roles: Iterable[tuple[Tensor, Role]], batch_norm: bool
    ) -> "Run":
        """The run that trains these parameters."""
        sizes = [(each.numel(), role) for each, role in roles]
        hidden = ((size, role.inputs) for size, role in sizes if role.name == "hidden")
        width = median([min(inputs, size // inputs) for size, inputs in hidden] or [0])
        tied = any(role.name == "tied" for _, role in sizes)
        return cls(steps, tokens, width, tied, batch_norm)

    def momentum(self) -> float:
        intake = INTAKE * max(self.steps / LONGEST_TUNED, 1) ** INTAKE_POWER
        return round(1 - max(intake, LEAST_INTAKE), 3)

    def quick_betas(self) -> tuple[float, float]:
        """The betas of `QUICK_ROLES`. The first grows with the batch's logarithm, to `BETAS[0]`."""
        way = math.log((self.tokens or LARGE_TOKENS) / TUNED_TOKENS, LARGE_TOKENS / TUNED_TOKENS)
        # Tied and wide models take at least the large batch's beta. With the small batch's, a tied
        # model's loss was 0.04 nats higher, and a wide model's far higher.
        least = self.tied or self.width > WIDE
        first = SMALL_BATCH_BETA + max(way, least) * (LARGE_BATCH_BETA - SMALL_BATCH_BETA)
        return round(min(first, BETAS[0]), 2), QUICK_SECOND_BETA

    def rate(self, role: Role, trained: float, size: float) -> float:
        """A parameter's rate, from how surely it is trained (0 to 1) and the size of its entries.

        For an adapter, `size` is the step in each entry that would change the adapted weight by
        that weight's whole norm.
        """
        batch = ((self.tokens or TUNED_TOKENS) / TUNED_TOKENS) ** TOKENS_POWER
        if role.name == "adapter":
            return batch * self._trained_share * ADAPTER_RATE * size
        length = max(self.steps, FEWEST_STEPS) / TUNED_STEPS
        fresh = self._fresh_rate(role) * length**STEPS_POWER
        lowered = min(self._trained_rate(role, size), fresh)
        return batch * fresh * (lowered / fresh) ** trained

    def _fresh_rate(self, role: Role) -> float:
        if role.name in CONSTRAINED:
            narrowness = max(self.width / TUNED_WIDTH, 1) ** WIDTH_POWER
            return HIDDEN_RATE * narrowness * (TIED_SHARE if self.tied else 1)
        is_lowered = role.name in ("head", "vector") and self.width > WIDE
        share = max(WIDE / self.width, WIDE_SHARE) if is_lowered else 1
        if role.name in FREE_RATES:
            return share * FREE_RATES[role.name]
        return share * DENSE_RATES[role.name] * max(role.inputs / TUNED_WIDTH, 1) ** INPUTS_POWER

    def _trained_rate(self, role: Role, size: float) -> float:
        share = self._trained_share * (BATCH_NORM_SHARE if self.batch_norm else 1)
        if role.name == "vector" or not (size or role.name in CONSTRAINED):
            return share * TRAINED_VECTOR_RATE
        if role.name not in CONSTRAINED:
            return share * TRAINED_FREE_RATE * size
        # A matrix below the norm that it would grow into takes steps in proportion to that norm.
        return share * TRAINED_RATE * min(size * role.inputs**0.5 or 1, 1)

    @property
    def _trained_share(self) -> float:
        length = max(self.steps, FEWEST_TRAINED_STEPS) / TRAINED_STEPS
        width = max(self.width / TRAINED_WIDTH, 1)
        return length**TRAINED_STEPS_POWER * width**TRAINED_WIDTH_POWER

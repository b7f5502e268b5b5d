"""How far LoRA's factors should move, which depends on the weight that they adapt."""

from collections.abc import Mapping
from typing import NamedTuple

from torch import nn

from geobis.recipes.lora.adapters import adapters_of
from geobis.recipes.patterns import Names

# The input factor starts at random, so it has further to go than the weight has.
TURN = 18
# The scale for a factor that is no part of PEFT's plain B·A. It is what an adapter of rank 8 gets
# on a weight of the usual size.
USUAL_SCALE = 0.6


class Factors(NamedTuple):
    """The names of A, B and W in a layer that computes W + scaling·B·A."""

    down: str
    up: str
    base: str | None
    scaling: float
    rank: int


def factors_of(model: nn.Module, names: Names) -> list[Factors]:
    found = []
    for adapter in adapters_of(model):
        weight = getattr(adapter.layer.get_base_layer(), "weight", None)
        base = names[weight][0] if weight in names else None
        own = names[adapter.down][0], names[adapter.up][0]
        found.append(Factors(*own, base, adapter.scaling, len(adapter.down)))
    return found


def scales_of(factors: Factors, inputs: int, sizes: Mapping[str | None, float]) -> dict[str, float]:
    """The step of each factor's entries, for a relative change of 1 in the adapted weight.

    `sizes` has the root mean square of each parameter's entries, by name.
    """
    down = sizes.get(factors.down) or (3 * inputs) ** -0.5
    # A quantised weight is taken to have entries of the usual size.
    base = sizes.get(factors.base) or inputs**-0.5
    return {
        factors.down: TURN * down,
        factors.up: base / (abs(factors.scaling or 1) * down * factors.rank**0.5),
    }

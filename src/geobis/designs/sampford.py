"""Sampford's design (1967): exactly K blocks, nearly independent of one another."""

import numpy as np

from geobis.designs.base import Budget, Population, Sample
from geobis.designs.remainder import choose_in_proportion, draw_remainder
from geobis.designs.stream import Stream

LIMIT = 4096


def draw_sampford(population: Population, budget: Budget, stream: Stream) -> Sample:
    """Draw S with probability ∝ Π π/(1 − π) · Σ (1 − π), both over S.

    Take a Bernoulli set, force in one block drawn ∝ π(1 − π), and accept if the size is right.
    That needs about √(2πK) attempts at most, even when some π are nearly 1.
    """
    random = stream.on_host()

    def choose(_: np.ndarray, chances: np.ndarray, draws: int) -> tuple[np.ndarray, np.ndarray]:
        forcing = np.cumsum(chances * (1 - chances))
        # The blocks hit by a Poisson process of these rates are a Bernoulli set, so an attempt
        # costs time in proportion to K, not to the number of blocks.
        rates = np.cumsum(-np.log1p(-chances))
        while True:
            hits = choose_in_proportion(rates, random.random(random.poisson(rates[-1])))
            chosen = np.union1d(hits, choose_in_proportion(forcing, random.random(1)))
            if len(chosen) == draws:
                return chosen, chances[chosen]

    return draw_remainder(population, budget, choose)

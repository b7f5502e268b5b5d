"""What Sampford's design and the DPP share: take the blocks of probability 1, then draw more."""

from collections.abc import Callable

import numpy as np
import torch

from geobis.designs.base import Budget, Population, Sample
from geobis.designs.independent import water_filled

#: Takes flat indices, their probabilities in (0, 1), and the number to draw. Returns the positions
#: of the drawn ones in that list, and the probability with which each really was drawn.
Chooser = Callable[[np.ndarray, np.ndarray, int], tuple[np.ndarray, np.ndarray]]


def draw_remainder(population: Population, budget: Budget, choose: Chooser) -> Sample:
    """Take each capped block, and let `choose` spend what is left of each matrix's budget."""
    filled = water_filled(population.scores(), budget)
    chances = filled.cpu().numpy().astype(np.float64)
    # A block this near to certain would leave the others a mass that is only rounding.
    drawn = chances > 1 - 1e-12
    chances[drawn] = 1.0
    for matrix, row in enumerate(chances):
        undecided = np.flatnonzero((row > 0) & (row < 1))
        draws = round(row[undecided].sum())
        if draws:
            chosen, realised = choose(undecided + matrix * population.count, row[undecided], draws)
            drawn[matrix, undecided[chosen]] = True
            row[undecided[chosen]] = realised
    indices = torch.from_numpy(np.flatnonzero(drawn)).to(filled.device)
    return Sample(indices, torch.from_numpy(chances[drawn]).to(filled))


def choose_in_proportion(running: np.ndarray, uniform: np.ndarray | float) -> np.ndarray:
    """Indices in proportion to the weights whose running sum is given."""
    return np.minimum(running.searchsorted(uniform * running[-1], "right"), len(running) - 1)

"""Designs that take each block independently: water-filled (the paper's GeoBIS), or uniform."""

import math

import torch
from torch import Tensor

from geobis.designs.base import Budget, Population, Sample
from geobis.designs.stream import Stream
from geobis.kernels import backend, reference
from geobis.kernels.widths import widen


def water_filled(scores: Tensor, budget: Budget) -> Tensor:
    """The probabilities that minimise Σ score²/probability for each row of scores."""
    # A design of fixed size needs the sum exact, which the float32 GPU kernel does not give.
    scores = widen(scores)
    level, floor = backend(scores).water_level(scores, budget.blocks, budget.floor)
    return reference.fill(scores, level[:, None], floor[:, None])


def draw_bernoulli(population: Population, budget: Budget, stream: Stream) -> Sample:
    """Take each block with its water-filled probability, which is stored only for drawn blocks."""
    scores = population.scores()
    kernels = backend(scores)
    level, floor = kernels.water_level(scores, budget.blocks, budget.floor)
    padded = population.takes_padding and kernels.ASYNCHRONOUS
    expected = population.matrices * budget.blocks if padded else None
    indices = kernels.draw_independently(scores, level, floor, stream.key(), expected)
    matrix = indices // population.count
    probabilities = reference.fill(scores.flatten()[indices], level[matrix], floor[matrix])
    if padded:
        return Sample(indices.clamp(min=0), probabilities.masked_fill(indices < 0, math.inf))
    return Sample(indices, probabilities)


def draw_uniform(population: Population, budget: Budget, stream: Stream) -> Sample:
    """Take each block with probability budget/count, in time proportional to the budget."""
    chance = budget.blocks / population.count
    expected = population.matrices * budget.blocks
    decay = math.log1p(-chance) if chance < 1 else -math.inf
    runs = []
    reached = -1
    # The gaps between drawn blocks are geometric. One run nearly always reaches the end.
    while reached < population.matrices * population.count - 1:
        uniform = stream.uniform(expected + 6 * math.isqrt(expected) + 8, population.like)
        runs.append(reached + (((-uniform).log1p() / decay).long() + 1).cumsum(0))
        reached = int(runs[-1][-1])
    indices = torch.cat(runs)
    indices = indices[indices < population.matrices * population.count]
    return Sample(indices, uniform.new_full(indices.shape, chance))

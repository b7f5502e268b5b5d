"""Pivotal sampling (Deville and Tillé 1998): exactly K blocks, seldom two neighbours."""

import torch
from torch import Tensor

from geobis.designs.base import Budget, Population, Sample
from geobis.designs.independent import water_filled
from geobis.designs.stream import Stream

ANCHORS = 64
# How many blocks are compared with the anchors at once. This bounds the memory.
CHUNK = 1 << 14


def _chain(cosines: Tensor) -> Tensor:
    """Each anchor's place on a walk that always goes to the most aligned one not yet visited."""
    matrices, anchors, _ = cosines.shape
    batch = torch.arange(matrices, device=cosines.device)
    places = batch.new_full((matrices, anchors), -1)
    current = torch.zeros_like(batch)
    for place in range(anchors):
        places[batch, current] = place
        current = cosines[batch, current].masked_fill(places >= 0, -2).argmax(-1)
    return places


def visiting_order(population: Population) -> Tensor:
    """An order that keeps aligned blocks together.

    The blocks with the largest scores are *anchors*, and `_chain` orders them. Every block is then
    sorted by the anchor with which it is most aligned.
    """
    scores = population.scores()
    count = population.count
    blocks = torch.arange(scores.numel(), device=scores.device).view_as(scores)
    anchors = blocks.gather(1, scores.topk(min(ANCHORS, count)).indices)

    def alignment(some: Tensor) -> Tensor:
        # The cosines are rounded coarsely, so that floating-point errors decide no tie.
        return population.cosines(some, anchors).round(decimals=4)

    places = _chain(alignment(anchors))
    nearest = [alignment(part).argmax(-1) for part in blocks.split(CHUNK, 1)]
    return places.gather(1, torch.cat(nearest, 1)).to(torch.uint8).argsort(stable=True)


def _duel(probabilities: Tensor, budget: int, uniform: Tensor) -> Tensor:
    """Flat positions of the blocks that win, visiting each row from left to right.

    One block carries the mass left over so far, and duels the next. That mass is the fractional
    part of a running sum, known in advance, so all duels can be decided at once.
    """
    # In fixed point the running sum is exact, so a sure block is always taken.
    bits = min(52, 61 - budget.bit_length())
    one = 1 << bits
    masses = (probabilities * one).ceil_().long()
    pooled = masses + ((masses.cumsum(-1) - masses) & (one - 1))
    overflows = pooled >= one
    # The last duel pools a mass of 1, to rounding. Either way, a small number selects its block.
    takes_over = torch.where(
        overflows, (1 - uniform) * (2 * one - pooled) < one - masses, uniform * pooled < masses
    )
    positions = torch.arange(masses.numel(), device=masses.device).view_as(masses)
    carriers = (positions * takes_over).cummax(-1).values
    # Where the pooled mass reaches 1, the block that does not carry the rest onward is drawn.
    winners = torch.where(takes_over, carriers.roll(1, -1), positions)[overflows]
    rounded_up = pooled[:, -1] & (one - 1) > one // 2
    return torch.cat([winners, carriers[rounded_up, -1]])


def draw_pivotal(population: Population, budget: Budget, stream: Stream) -> Sample:
    """Exactly `budget` blocks with water-filled marginals, in one pass."""
    probabilities = water_filled(population.scores(), budget)
    uniform = stream.uniform(probabilities.numel(), probabilities).view_as(probabilities)
    if population.clustered:
        order = visiting_order(population)
        places = _duel(probabilities.gather(1, order), budget.blocks, uniform)
        indices = places - places % population.count + order.flatten()[places]
    else:
        indices = _duel(probabilities, budget.blocks, uniform)
    indices = indices.sort().values
    return Sample(indices, probabilities.flatten()[indices])

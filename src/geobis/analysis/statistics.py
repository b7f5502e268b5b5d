"""What one step drew, and how noisy it was."""

from collections.abc import Sequence

import torch

from geobis.analysis.variances import weighted_norms
from geobis.blocks.base import Blocks
from geobis.designs.base import Budget, Cells, Draw, Population, Sample
from geobis.designs.catalogue import DESIGNS
from geobis.designs.independent import water_filled
from geobis.kernels.widths import widen


def step_statistics(
    parts: Sequence[Blocks], population: Population, design: str, budget: Budget, draw: Draw
) -> dict[str, float]:
    """The number of blocks drawn, the second moment, and its ratio to uniform sampling's.

    The second moment is ‖ξ‖² + Σ(1/π − 1)v². That is exact for independent draws and for
    orthogonal blocks; it leaves out what a dependent design gains on overlapping ones.
    """
    signal = sum(part.squared_norm() for part in parts)
    total = population.matrices * population.count
    if not isinstance(draw, Sample | Cells):
        return {"blocks": float(total), "second_moment": signal, "ratio_to_uniform": 1.0}

    drawn = draw.listed(population)
    if parts[0].like.is_complex():
        squares = torch.tensor(signal)
    else:
        norms = torch.cat([widen(part.norms()).flatten() for part in parts])
        squares = norms.square().sum()
    expected = (
        len(drawn.indices) if isinstance(draw, Cells) else population.matrices * budget.blocks
    )
    uniform = weighted = squares * total / expected
    if DESIGNS[design].water_filled:
        probabilities = water_filled(population.scores(), budget).flatten()
        weighted = (norms * weighted_norms(norms, probabilities)).sum()
    elif DESIGNS[design].scored:
        # The weight varies with the draw, so there is no closed form. Use this draw's value.
        weighted = (norms[drawn.indices] / drawn.probabilities).square().sum()
    moment, baseline = (signal + float(value - squares) for value in (weighted, uniform))
    return {
        "blocks": float(len(drawn.indices)),
        "second_moment": moment,
        "ratio_to_uniform": moment / baseline if baseline else 1.0,
    }

"""Water-filling and the designs, for people who bring their own blocks."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from geobis.designs.base import Budget
from geobis.designs.budgets import cell_size_for, check_floor, count_blocks
from geobis.designs.catalogue import DESIGNS, check_limit
from geobis.designs.independent import water_filled
from geobis.designs.stream import Stream
from geobis.kernels.pairs import pair_count
from geobis.kernels.widths import widen


def read_scores(scores: Tensor | Sequence[float]) -> Tensor:
    """Scores as a floating-point vector, if they are finite and not negative."""
    values = torch.as_tensor(scores, dtype=None if hasattr(scores, "dtype") else torch.float64)
    if values.ndim != 1 or not len(values) or values.is_complex():
        raise ValueError(
            f"scores has shape {tuple(values.shape)} and type {values.dtype}. "
            "Give a vector with one real score for each block."
        )
    values = values.detach() if values.is_floating_point() else values.double()
    lowest, highest = values.aminmax()
    if not 0 <= lowest <= highest < math.inf:
        index = int((~(values.isfinite() & (values >= 0))).nonzero()[0])
        raise ValueError(
            f"scores[{index}] is {float(values[index])}. "
            "A score is a block's norm: give finite numbers that are not negative."
        )
    return values


class _GivenBlocks:
    matrices = 1
    takes_padding = False

    def __init__(self, scores: Tensor, directions: Tensor | None = None) -> None:
        # Probabilities do not depend on the scale, and the sum of huge scores would overflow.
        huge = float(scores.max()) > 1e200
        self.like = widen(scores) * 2.0**-100 if huge else widen(scores)
        self.count = len(scores)
        self.rows = (1 + math.isqrt(1 + 8 * self.count)) // 2
        self.clustered = directions is not None
        self._directions = directions

    def scores(self) -> Tensor:
        return self.like[None]

    def cosines(self, left: Tensor, right: Tensor) -> Tensor:
        if self._directions is None:
            return (left[..., None] == right[..., None, :]).to(self.like.dtype)
        return self._directions[left] @ self._directions[right].mT


def _read_directions(directions: Tensor, scores: Tensor) -> Tensor:
    vectors = torch.as_tensor(directions, device=scores.device).detach()
    if vectors.ndim < 2 or len(vectors) != len(scores) or not vectors.isfinite().all():
        raise ValueError(
            f"directions has shape {tuple(vectors.shape)}. "
            f"Give one row of finite numbers for each of the {len(scores)} scores."
        )
    return torch.nn.functional.normalize(widen(vectors).flatten(1), dim=1, eps=1e-150)


def _as_precise_as(probabilities: Tensor, scores: Tensor) -> Tensor:
    return probabilities.to(torch.promote_types(scores.dtype, torch.float32))


def water_fill(scores: Tensor | Sequence[float], budget: int | float, floor: float = 0.0) -> Tensor:
    """The inclusion probabilities π = clip(λ·scores, floor, 1) that sum to the budget.

    They minimise Σ scores²/π, the second moment of the sampled step. With no floor and fewer
    nonzero scores than the budget, each nonzero score gets 1 and the rest get 0.

    Args:
        scores: One finite, nonnegative number for each block, usually its norm.
        budget: An int is a number of blocks, and a float in (0, 1] a share of them.
        floor: The least probability. At most the budget divided by the number of blocks.

    Examples:
        >>> water_fill(torch.tensor([9.0, 1.0]), 1, floor=0.2)
        tensor([0.8000, 0.2000])
    """
    values = read_scores(scores)
    count = count_blocks(budget, len(values))
    allowed = Budget(count, check_floor(floor, count, len(values)))
    return _as_precise_as(water_filled(_GivenBlocks(values).scores(), allowed)[0], values)


def sample(
    design: str,
    scores: Tensor | Sequence[float],
    budget: int | float | None,
    *,
    directions: Tensor | None = None,
    generator: torch.Generator | None = None,
) -> tuple[Tensor, Tensor]:
    """One draw of a design: the indices of the drawn blocks, ascending, and their probabilities.

    The sum of the drawn blocks, each divided by its probability, is an unbiased estimate of the
    sum of all blocks. For the partition designs the blocks are the pairs of d rows, in the order
    of `torch.triu_indices(d, d, 1)`; `"weighted-partition"` returns the inverse of its weight.

    Args:
        design: Any design of the optimizers but `"auto"`.
        scores: One finite, nonnegative number for each block, usually its norm.
        budget: As for `water_fill`. `None` for `"dense"` and `"matching"`.
        directions: One row for each block. `"pivotal"` and `"dpp"` use them to avoid drawing
            aligned blocks together. Without them, `"pivotal"` visits the blocks as given.
        generator: The source of randomness. By default, PyTorch's global one.

    Examples:
        >>> sample("pivotal", torch.tensor([5.0, 0.0, 1.0]), 2)
        (tensor([0, 2]), tensor([1., 1.]))
    """
    if not isinstance(design, str) or design not in DESIGNS:
        raise ValueError(f"design={design!r} is unknown. Use one of {list(DESIGNS)}.")
    chosen = DESIGNS[design]
    values = read_scores(scores)
    if not chosen.takes_budget and budget is not None:
        raise ValueError(f"design={design!r} takes no budget. Pass budget=None.")
    count = count_blocks(budget, len(values)) if chosen.takes_budget else 1
    check_limit(design, count)
    vectors = None if directions is None else _read_directions(directions, values)
    blocks = _GivenBlocks(values, vectors)
    if chosen.partitions and pair_count(blocks.rows) != blocks.count:
        raise ValueError(
            f"design={design!r} draws pairs of rows, and {blocks.count} scores are not the "
            "d(d − 1)/2 pairs of any d. Give one score for each pair, or use design='bernoulli'."
        )
    device = None if generator is None else generator.device
    stream = Stream((int(torch.randint(2**62, (), generator=generator, device=device)),))
    allowed = Budget(count, cell_size=cell_size_for(count, blocks.rows))
    indices, probabilities = chosen.draw(blocks, allowed, stream).listed(blocks)
    return indices, _as_precise_as(probabilities, values)

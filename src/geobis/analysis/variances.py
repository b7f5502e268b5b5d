"""The variance of the Horvitz–Thompson estimate Σ ξ_b/π_b, and bounds on it."""

from collections.abc import Sequence

import torch
from torch import Tensor

from geobis.designs.budgets import count_blocks
from geobis.designs.standalone import read_scores, water_fill

Vector = Tensor | Sequence[float]
Matrix = Tensor | Sequence[Sequence[float]]


def _read(name: str, values: Vector | Matrix, shape: tuple[int, ...], least: float) -> Tensor:
    tensor = torch.as_tensor(values, dtype=torch.float64).detach().cpu()
    # Rounding may leave a computed cosine or probability just outside its range.
    if tensor.shape != shape or not ((tensor >= least - 1e-5) & (tensor <= 1 + 1e-5)).all():
        raise ValueError(f"{name} must have shape {shape} and entries from {least:g} to 1.")
    return tensor


def _norms(scores: Vector) -> Tensor:
    return read_scores(scores).cpu().double()


def weighted_norms(norms: Tensor, probabilities: Tensor) -> Tensor:
    """v/π, which is 0 for a zero block even if it is never drawn."""
    return torch.where(norms > 0, norms / probabilities, 0.0)


def _dependence(norms: Tensor, probabilities: Vector, pair_probabilities: Matrix) -> Tensor:
    """(π_bc/(π_bπ_c) − 1)·v_b·v_c, with a zero diagonal."""
    marginals = _read("probabilities", probabilities, norms.shape, 0)
    joint = _read("pair_probabilities", pair_probabilities, 2 * norms.shape, 0)
    weighted = weighted_norms(norms, marginals)
    return (joint * weighted.outer(weighted) - norms.outer(norms)).fill_diagonal_(0)


def variance(
    scores: Vector,
    probabilities: Vector,
    pair_probabilities: Matrix | None = None,
    cosines: Matrix | None = None,
) -> float:
    """Σ(1/π_b − 1)v_b² + 2Σ_{b<c}(π_bc/(π_bπ_c) − 1)v_b v_c ρ_bc, for any design.

    The second sum vanishes for independent draws (no `pair_probabilities`) and for orthogonal
    blocks (no `cosines`). The result is infinite if a nonzero block is never drawn.

    Examples:
        >>> variance([1, 1], [0.5, 0.5], [[0.5, 0], [0, 0.5]], [[1, 1], [1, 1]])
        0.0
    """
    norms = _norms(scores)
    marginals = _read("probabilities", probabilities, norms.shape, 0)
    total = (norms * (weighted_norms(norms, marginals) - norms)).sum()
    if pair_probabilities is not None and cosines is not None and total.isfinite():
        overlaps = _read("cosines", cosines, 2 * norms.shape, -1)
        total += (_dependence(norms, marginals, pair_probabilities) * overlaps).sum()
    return float(total)


def second_moment(scores: Vector, budget: int | float, floor: float = 0.0) -> float:
    """E‖ξ̂‖² under water-filling, for orthogonal blocks.

    With no floor, m blocks capped and S the sum of the other norms, it is Σ_capped v² + S²/(K − m).

    Examples:
        >>> second_moment([10, 1, 1], 2)
        104.0
    """
    norms = _norms(scores)
    return float((norms * weighted_norms(norms, water_fill(norms, budget, floor))).sum())


def coherence_bound(
    scores: Vector, probabilities: Vector, pair_probabilities: Matrix, cosines: Matrix
) -> float:
    """2μ·Σ_{b<c}|π_bc/(π_bπ_c) − 1|v_b v_c, with μ the largest |ρ_bc|.

    It bounds how far the variance is from that of independent draws with the same marginals.

    Examples:
        >>> coherence_bound([1, 1], [0.5, 0.5], [[0.5, 0], [0, 0.5]], [[1, 0.25], [0.25, 1]])
        0.5
    """
    norms = _norms(scores)
    coherence = _read("cosines", cosines, 2 * norms.shape, -1).abs().fill_diagonal_(0).max()
    return float(coherence * _dependence(norms, probabilities, pair_probabilities).abs().sum())


def lower_bound(scores: Vector, budget: int | float, cosines: Matrix | None = None) -> float:
    """λ_min(ρ)·(b/K − a), or 0 if that is negative: no unbiased design has less variance.

    Without `cosines` the blocks are orthogonal, and this is the paper's b/K − a.

    Examples:
        >>> lower_bound([1, 1], 1)
        2.0
    """
    norms = _norms(scores)
    bound = norms.sum() ** 2 / count_blocks(budget, len(norms)) - norms.square().sum()
    if cosines is None:
        return float(bound.clamp(min=0))
    least = torch.linalg.eigvalsh(_read("cosines", cosines, 2 * norms.shape, -1))[0]
    return float(bound.clamp(min=0) * least.clamp(min=0))


def alignment_sum(scores: Vector, kernel: Matrix, cosines: Matrix) -> float:
    """Σ_{b<c} Q_bc²·v_b v_c ρ_bc/(π_bπ_c) for the projection DPP with kernel Q.

    The DPP's variance is that of independent draws with the same marginals, less twice this sum.

    Examples:
        >>> alignment_sum([1, 1], [[0.5, 0.5], [0.5, 0.5]], [[1, 1], [1, 1]])
        1.0
    """
    norms = _norms(scores)
    projector = _read("kernel", kernel, 2 * norms.shape, -1)
    weighted = weighted_norms(norms, projector.diagonal())
    overlaps = _read("cosines", cosines, 2 * norms.shape, -1)
    return float((projector.square() * weighted.outer(weighted) * overlaps).triu(1).sum())

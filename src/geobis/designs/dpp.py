"""The paper's projection determinantal point process, repaired to be unbiased.

The paper never draws a block outside its candidate pool, and its marginals are not water-filled.
Here the other blocks share bins, and the kernel is rescaled to the water-filled marginals.
"""

import numpy as np
import torch
from torch import Tensor

from geobis.designs.base import Budget, Population, Sample
from geobis.designs.remainder import choose_in_proportion, draw_remainder
from geobis.designs.stream import Stream

LIMIT = 128
POOL_PER_DRAW = 4
SMALLEST_POOL = 256
# Outside the pool no probability exceeds 1/POOL_PER_DRAW, so a bin's mass stays below 1.
BIN_MASS = 0.5
OVERSAMPLING = 8
JITTER = 1e-3
BALANCING_PASSES = 100


def _leading_eigenvectors(matrix: Tensor, count: int, random: np.random.Generator) -> Tensor:
    """The top `count` eigenvectors. A large matrix's come from randomised subspace iteration."""
    # Rounding errors must decide nothing. So a jitter separates equal eigenvalues, and a random
    # vector fixes the eigenvectors' signs.
    jitter, compass = torch.from_numpy(random.random((2, len(matrix))))
    matrix = matrix + torch.diag(JITTER * matrix.diagonal().max() * jitter)
    if len(matrix) <= 2 * (count + OVERSAMPLING):
        vectors = torch.linalg.eigh(matrix).eigenvectors[:, -count:]
    else:
        basis = torch.from_numpy(random.standard_normal((len(matrix), count + OVERSAMPLING)))
        for _ in range(3):
            basis = torch.linalg.qr(matrix @ basis).Q
        vectors = basis @ torch.linalg.eigh(basis.T @ matrix @ basis).eigenvectors[:, -count:]
    return vectors * (compass @ vectors).sign()


def _balance(basis: Tensor, masses: Tensor) -> Tensor:
    """Orthonormal columns near `basis`, whose squared row norms approach `masses`."""
    norms = basis.square().sum(1)
    for _ in range(BALANCING_PASSES):
        basis = torch.linalg.qr(basis * (masses / norms.clamp(min=1e-300)).sqrt()[:, None]).Q
        norms = basis.square().sum(1)
        # Rows of a negligible mass hold only rounding, and would never settle.
        if ((norms - masses).abs() <= 0.01 * masses + 1e-24).all():
            break
    return basis


def _draw_rows(basis: np.ndarray, random: np.random.Generator) -> np.ndarray:
    """One draw of the projection DPP with kernel basis·basisᵀ, by the chain rule."""
    remaining = np.square(basis).sum(1)
    spanned = np.zeros((basis.shape[1], basis.shape[1]))
    rows = np.empty(len(spanned), np.int64)
    for turn in range(len(rows)):
        rows[turn] = row = choose_in_proportion(remaining.cumsum(), random.random())
        fresh = basis[row] - spanned.T @ (spanned @ basis[row])
        spanned[turn] = fresh / np.linalg.norm(fresh)
        remaining = np.maximum(remaining - np.square(basis @ spanned[turn]), 0)
        remaining[row] = 0
    return rows


def draw_dpp(population: Population, budget: Budget, stream: Stream) -> Sample:
    """Exactly `budget` blocks, aligned ones seldom together, weighted by realised marginals."""
    random = stream.on_host()

    def choose(
        blocks: np.ndarray, chances: np.ndarray, draws: int
    ) -> tuple[np.ndarray, np.ndarray]:
        size = min(len(blocks), max(POOL_PER_DRAW * draws, SMALLEST_POOL))
        pool = np.argpartition(-chances, size - 1)[:size]
        others = np.delete(np.arange(len(blocks)), pool)
        bins = (chances[others].cumsum() // BIN_MASS).astype(np.int64)
        masses = torch.from_numpy(np.append(chances[pool], np.bincount(bins, chances[others])))

        candidates = torch.from_numpy(blocks[pool]).to(population.like.device)
        cosines = population.cosines(candidates, candidates).cpu().double()
        # Uncapped probabilities are in proportion to the norms, so this is the paper's WρW.
        roots = masses[:size].sqrt()
        # The noise gives every row a direction, so that each can be rescaled to its mass.
        basis = torch.from_numpy(random.standard_normal((len(masses), draws)))
        basis *= 0.01 / len(masses) ** 0.5
        basis[:size] += _leading_eigenvectors(roots[:, None] * cosines * roots, draws, random)
        balanced = _balance(basis, masses).numpy()

        rows = _draw_rows(balanced, random)
        chosen = np.empty_like(rows)
        for turn, row in enumerate(rows):
            members = pool[row : row + 1] if row < size else others[bins == row - size]
            chosen[turn] = members[choose_in_proportion(chances[members].cumsum(), random.random())]
        return chosen, np.square(balanced[rows]).sum(1) * chances[chosen] / masses.numpy()[rows]

    return draw_remainder(population, budget, choose)

import itertools

import pytest
import torch

from geobis import analysis, water_fill


@pytest.fixture
def enumerated():
    """A projection DPP on overlapping blocks, with its variance summed over every sample."""
    blocks = torch.randn(6, 8).double() + 0.5
    basis = torch.linalg.qr(torch.randn(6, 3).double()).Q
    kernel, joint, variance = basis @ basis.T, torch.zeros(6, 6).double(), 0.0
    for members in map(list, itertools.combinations(range(6), 3)):
        chance, taken = basis[members].det() ** 2, torch.zeros(6).double()
        taken[members] = 1
        joint += chance * taken.outer(taken)
        variance += float(chance * ((taken / kernel.diag() - 1) @ blocks).square().sum())
    norms = blocks.norm(dim=1)
    return norms, kernel, joint, blocks @ blocks.T / norms.outer(norms), variance


def test_variance_equals_the_enumeration(enumerated):
    norms, kernel, joint, cosines, variance = enumerated
    assert analysis.variance(norms, kernel.diag(), joint, cosines) == pytest.approx(variance)


def test_the_alignment_sum_is_half_the_gain_over_independent_draws(enumerated):
    norms, kernel, _, cosines, variance = enumerated
    gain = analysis.variance(norms, kernel.diag()) - variance
    assert 2 * analysis.alignment_sum(norms, kernel, cosines) == pytest.approx(gain)


def test_the_bounds_hold(enumerated):
    norms, kernel, joint, cosines, variance = enumerated
    gap = abs(analysis.variance(norms, kernel.diag()) - variance)
    assert gap <= analysis.coherence_bound(norms, kernel.diag(), joint, cosines)
    assert 0 < analysis.lower_bound(norms, 3, cosines) <= variance


def test_the_lower_bound_allows_aligned_blocks_no_variance():
    assert analysis.lower_bound([1, 1], 1, [[1, 1], [1, 1]]) == pytest.approx(0)


def test_water_filling_attains_the_lower_bound_when_uncapped():
    scores = [3, 2, 2, 1]
    assert analysis.variance(scores, water_fill(scores, 2)) == pytest.approx(64 / 2 - 18)
    assert analysis.lower_bound(scores, 2) == pytest.approx(64 / 2 - 18)


def test_the_capped_second_moment():
    assert analysis.second_moment([50, 20, 3, 2, 1, 0], 4) == pytest.approx(2900 + 6**2 / 2)


def test_proxies_within_epsilon_inflate_by_no_more_than_the_tight_factor():
    scores = torch.rand(200).double() + 1
    proxies = scores * (1 + 0.5 * torch.randn(200).sign())
    inflated = analysis.variance(scores, water_fill(proxies, 5)) + scores.square().sum()
    assert 1.2 < inflated / analysis.second_moment(scores, 5) <= 1 / (1 - 0.5**2)


def test_a_block_that_is_never_drawn_makes_the_variance_infinite_unless_it_is_zero():
    assert analysis.variance([1, 2], [0.5, 0]) == float("inf")
    assert analysis.variance([1, 0], [0.5, 0]) == 1


@pytest.mark.parametrize("block_cost", [1e-9, 0.01, 1e9])
def test_the_budget_rule_minimises_the_modelled_time(block_cost):
    best = min(range(1, 501), key=lambda k: (2 + block_cost * k) * (3 + 700 / k))
    assert analysis.optimal_budget(3, 700, 2, block_cost, 500) == pytest.approx(best, abs=0.6)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: analysis.variance([1, 1], [0.5]), "probabilities"),
        (lambda: analysis.variance([1, 1], [0.5, 2]), "probabilities"),
        (lambda: analysis.lower_bound([1, 1], 1, [[1]]), "cosines"),
        (lambda: analysis.optimal_budget(1, 1, 1, 0, 5), "block_cost"),
        (lambda: analysis.convergence_bound(1, 1, 1, 2, 1), "lr=1"),
    ],
)
def test_bad_input_is_named(call, message):
    with pytest.raises(ValueError, match=message):
        call()

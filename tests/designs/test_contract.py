"""What every design promises, checked through `geobis.sample`."""

import itertools
import math

import pytest
import torch

from geobis import analysis, sample, water_fill
from geobis.designs import dpp
from geobis.designs.catalogue import DESIGNS as CATALOGUE
from tests.covering import pairs
from tests.support import DESIGNS, PARTITIONS, assert_mean

EXACT_SIZE = ["pivotal", "sampford", "dpp"]
# Ten blocks, which are also the pairs of five rows.
SCORES = {
    "plain": [3, 2, 1, 0.5, 4, 1.5, 2.5, 0.7, 1, 2],
    "tied": [1] * 10,
    "zeros": [0, 2, 0, 0, 1, 0, 3, 0, 1, 0],
    "wild": [1e30, 1e-30, 1, 1e15, 2, 1e-15, 0, 3, 1e-5, 1e30],
}


def budget_for(design, budget):
    return budget if CATALOGUE[design].takes_budget else None


def weights(design, scores, budget, draws, **options):
    """Each draw's Horvitz–Thompson weight of every block."""
    result = torch.zeros(draws, len(scores), dtype=torch.float64)
    for row in result:
        indices, probabilities = sample(design, scores, budget_for(design, budget), **options)
        assert indices.tolist() == sorted(set(indices.tolist()))
        row[indices] = 1 / probabilities.double()
    return result


def test_every_design_is_covered():
    assert set(DESIGNS) == set(CATALOGUE)


@pairs(kind=["plain", "tied", "zeros"], budget=[1, 4], design=DESIGNS)
def test_is_unbiased_with_the_promised_marginals(design, budget, kind):
    scores = torch.tensor(SCORES[kind], dtype=torch.float64)
    drawn = weights(design, scores, budget, 500, directions=torch.randn(10, 3))
    assert_mean(drawn[:, scores > 0], torch.ones(int((scores > 0).sum())))
    if CATALOGUE[design].water_filled:
        assert_mean((drawn > 0).double(), water_fill(scores, budget))
    elif design == "uniform":
        assert_mean((drawn > 0).double(), torch.full((10,), budget / 10))


@pairs(kind=list(SCORES), budget=[1, 3, 10], design=DESIGNS)
def test_draws_the_promised_number(design, budget, kind):
    scores = torch.tensor(SCORES[kind], dtype=torch.float64)
    drawn = weights(design, scores, budget, 60)
    sizes, possible = (drawn > 0).sum(1).double(), min(budget, int((scores > 0).sum()))
    assert drawn.isfinite().all()
    if design in EXACT_SIZE:
        assert (sizes == possible).all()
    elif design in ("bernoulli", "uniform"):
        assert_mean(sizes, float(possible if design == "bernoulli" else budget))
    else:
        # Cells of 2, 2 and 1 rows hold two pairs, and one cell of 5 holds all.
        whole = design == "dense" or (budget == 10 and design != "matching")
        assert (sizes == (10 if whole else 2)).all()


@pytest.mark.parametrize("design", DESIGNS)
def test_takes_all_zero_scores(design):
    indices, probabilities = sample(design, torch.zeros(10), budget_for(design, 3))
    assert (probabilities > 0).all()
    assert not len(indices) or not CATALOGUE[design].water_filled


@pytest.mark.parametrize("bad", [math.nan, -1.0, math.inf])
@pytest.mark.parametrize("design", DESIGNS)
def test_refuses_a_bad_score(design, bad):
    with pytest.raises(ValueError, match=r"scores\[1\]"):
        sample(design, [1.0, bad, 2.0], budget_for(design, 1))


@pytest.mark.parametrize("design", DESIGNS)
def test_a_generator_repeats_the_draw_and_spares_the_global_one(design):
    state = torch.get_rng_state()
    first, second = (
        weights(design, SCORES["plain"], 3, 5, generator=torch.Generator().manual_seed(4))
        for _ in "12"
    )
    assert torch.equal(first, second)
    assert torch.equal(state, torch.get_rng_state())


CHANCES = [0.2, 0.7, 0.8, 0.5, 0.4, 0.4]


def pivotal_distribution(chances):
    """Every sample's probability, by following each duel of the textbook method."""
    undecided = [index for index, chance in enumerate(chances) if 1e-9 < chance < 1 - 1e-9]
    if not undecided:
        yield [round(chance) for chance in chances], 1.0
        return
    i, j = undecided[:2]
    total = chances[i] + chances[j]
    high, low = min(total, 1), max(total - 1, 0)
    first_wins = (chances[i] - low) / (high - low)
    for outcome, odds in (((high, low), first_wins), ((low, high), 1 - first_wins)):
        rest = list(chances)
        rest[i], rest[j] = outcome
        yield from ((drawn, odds * later) for drawn, later in pivotal_distribution(rest))


def sampford_distribution(chances):
    for drawn in itertools.product([0, 1], repeat=len(chances)):
        members = list(itertools.compress(chances, drawn))
        if len(members) == round(sum(chances)):
            yield drawn, math.prod(p / (1 - p) for p in members) * sum(1 - p for p in members)


def pair_probabilities(design):
    """Exact, for the six blocks of CHANCES with a budget of 3."""
    if design in ("pivotal", "sampford"):
        listing = {"pivotal": pivotal_distribution, "sampford": sampford_distribution}[design]
        drawn, odds = (
            torch.tensor(part, dtype=torch.float64) for part in zip(*listing(CHANCES), strict=True)
        )
        return drawn.T * (odds / odds.sum()) @ drawn
    if design in PARTITIONS:
        # The three matchings of four rows pair each block with its mirror image.
        return (torch.eye(6) + torch.eye(6).flip(0)).double() / 3
    chances = torch.tensor(
        {"bernoulli": CHANCES, "uniform": [0.5] * 6, "dense": [1.0] * 6}[design]
    ).double()
    return chances.outer(chances) + torch.diag(chances - chances**2)


def test_the_oracles_give_the_published_pair_probabilities():
    sampford, pivotal = pair_probabilities("sampford"), pair_probabilities("pivotal")
    found = [sampford[0, 1], sampford[1, 2], sampford[4, 5], pivotal[0, 1], pivotal[1, 2]]
    assert [float(value) for value in found] == pytest.approx(
        [0.10818, 0.53295, 0.10273, 0, 0.54444], abs=1e-5
    )


@pytest.mark.parametrize("design", sorted(set(DESIGNS) - {"dpp", "weighted-partition"}))
def test_pairs_and_variance_follow_the_formula(design):
    joint = pair_probabilities(design)
    drawn = weights(design, CHANCES, 2 if design == "partition" else 3, 3000)
    taken = (drawn > 0).double()
    assert_mean(taken[:, :, None] * taken[:, None], joint)
    units = torch.nn.functional.normalize(torch.randn(6, 3).double() + 1, dim=1)
    errors = ((drawn - 1) * torch.tensor(CHANCES) @ units).square().sum(1)
    expected = analysis.variance(CHANCES, joint.diagonal(), joint, units @ units.T)
    assert errors.mean() == pytest.approx(expected, abs=5 * float(errors.std()) / 3000**0.5 + 1e-9)


def test_the_dpp_draws_rows_with_its_kernels_pair_probabilities():
    import numpy as np

    basis, random = torch.linalg.qr(torch.randn(6, 3).double()).Q, np.random.default_rng(0)
    taken, kernel = torch.zeros(4000, 6).double(), basis @ basis.T
    for row in taken:
        row[dpp._draw_rows(basis.numpy(), random)] = 1
    joint = kernel.diag().outer(kernel.diag()) - kernel**2 + kernel.diag().diag()
    assert_mean(taken[:, :, None] * taken[:, None], joint, slack=2e-3)


def test_the_dpp_reaches_blocks_outside_its_pool(monkeypatch):
    monkeypatch.setattr(dpp, "SMALLEST_POOL", 1)
    scores = torch.linspace(1, 2, 24).double()
    assert_mean(weights("dpp", scores, 2, 900, directions=torch.randn(24, 2)), torch.ones(24))


def test_the_dpp_has_the_right_mean_where_the_papers_has_5():
    scores = torch.tensor([3.0, 2.0, 1.0]).double()
    assert_mean(weights("dpp", scores, 1, 50, directions=torch.ones(3, 1)) @ scores, 6.0)


@pytest.mark.parametrize("design", ["pivotal", "dpp"])
def test_aligned_blocks_repel(design):
    directions = torch.eye(4).repeat(10, 1).double()
    drawn = weights(design, torch.ones(40), 4, 100, directions=directions)
    independent = analysis.variance(torch.ones(40), torch.full((40,), 0.1))
    assert ((drawn - 1) @ directions).square().sum(1).mean() < 0.05 * independent


def test_sampford_does_not_stall_on_nearly_sure_blocks():
    indices, _ = sample("sampford", [1.0] * 50 + [1e-9] * 50, 50)
    assert indices.tolist() == list(range(50))


@pytest.mark.parametrize(
    ("arguments", "options", "message"),
    [
        (("dpp", torch.ones(999), 129), {}, "at most 128.*pivotal"),
        (("sampford", torch.ones(9999), 4097), {}, "at most 4096.*pivotal"),
        (("auto", [1], 1), {}, "design='auto'"),
        (("dense", [1], 1), {}, "budget=None"),
        (("pivotal", [1], None), {}, "budget=None"),
        (("partition", [1, 1], 1), {}, "each pair"),
        (("dpp", [1, 1], 1), {"directions": torch.ones(3, 2)}, "directions"),
    ],
)
def test_bad_requests_are_named(arguments, options, message):
    with pytest.raises(ValueError, match=message):
        sample(*arguments, **options)

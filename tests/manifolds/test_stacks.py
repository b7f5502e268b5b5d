"""Stacks of matrices that move only as wholes: skipping those with no gradient, and sampling."""

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import geobis
from geobis.manifolds import MANIFOLDS
from geobis.manifolds.dense import DenseManifold
from tests.support import NEEDED, after, random_point

NAMES = [name for name, manifold in MANIFOLDS.items() if issubclass(manifold, DenseManifold)]
SHAPE = (24, 3, 3)


def touching(*indices):
    gradient = torch.zeros(SHAPE, dtype=torch.float64)
    gradient[list(indices)] = torch.randn(len(indices), 3, 3, dtype=torch.float64)
    return gradient


def options_for(name, **others):
    return {"manifold": name, "shape": SHAPE, "lr": 0.05, **NEEDED.get(name, {}), **others}


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize(
    ("kind", "rule"), [(geobis.SGD, {}), (geobis.SGD, {"momentum": 0.9}), (geobis.Adam, {})]
)
def test_a_few_gradients_step_each_matrix_as_if_it_were_alone(name, kind, rule):
    start = random_point(name, SHAPE, torch.float64)
    gradients = torch.stack([touching(1, 7), touching(), touching(7, 23)])
    end = after(start, gradients, kind, **options_for(name, **rule))
    for index in (1, 7, 23):
        options = options_for(name, shape=(3, 3), **rule)
        assert_close(end[index], after(start[index], gradients[:, index], kind, **options))
    assert_close(end[8:23], start[8:23])


def test_matrices_with_no_gradient_are_not_even_factorised(monkeypatch):
    weight = nn.Parameter(random_point("spd", SHAPE, torch.float64))
    optimizer = geobis.SGD([weight], **options_for("spd"))
    frame, counts = MANIFOLDS["spd"].frame, []

    def counted(manifold, points):
        counts.append(len(points))
        return frame(manifold, points)

    monkeypatch.setattr(MANIFOLDS["spd"], "frame", counted)
    weight.grad = touching(2, 3, 5)
    optimizer.step()
    assert set(counts) == {3}


@pytest.mark.parametrize("design", ["uniform", "bernoulli", "pivotal", "sampford"])
def test_a_drawn_matrix_steps_further_by_its_probability(design):
    start = torch.eye(3, dtype=torch.float64).repeat(SHAPE[0], 1, 1)
    # The scores are 1, 2, … 24, so none is capped.
    scores = torch.arange(1.0, 25, dtype=torch.float64)
    chances = torch.full_like(scores, 6 / 24) if design == "uniform" else 6 * scores / scores.sum()
    gradient = start * scores[:, None, None]
    counts = torch.zeros_like(scores)
    for seed in range(60):
        options = options_for("spd", design=design, budget=6, seed=seed, lr=1e-3)
        lengths = -after(start, [gradient], **options)[:, 0, 0].log() / 1e-3
        drawn = lengths > 0
        assert_close(lengths[drawn], (scores / chances)[drawn])
        counts += drawn
    assert_close(counts.view(3, 8).sum(1) / 60, chances.view(3, 8).sum(1), atol=0.5, rtol=0)


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("sharing", [{}, {"share_budget": True}])
def test_a_budget_that_covers_the_gradients_gives_the_dense_step(name, sharing):
    start = random_point(name, SHAPE, torch.float64)
    gradients = [touching(0, 4, 9), touching()]
    sampled = after(start, gradients, **options_for(name, budget=0.25, **sharing))
    assert_close(sampled, after(start, gradients, **options_for(name)))


def test_statistics_count_matrices():
    weight = nn.Parameter(torch.eye(3).repeat(SHAPE[0], 1, 1))
    options = options_for("spd", design="pivotal", budget=6, statistics=True)
    optimizer = geobis.SGD([("table", weight)], **options)
    weight.grad = weight.detach().clone()
    optimizer.step()
    assert optimizer.statistics()["table/blocks"] == 6
    assert optimizer.statistics()["table/second_moment"] == pytest.approx(24 * 3 * 4)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"budget": 25}, "with 24 blocks"),
        ({"block_size": 2}, "Leave block_size out"),
        ({"scores": "proxy"}, "cheap exact scores"),
        ({"design": "partition"}, "rotates rows"),
    ],
)
def test_options_that_do_not_fit_are_refused(options, message):
    weight = nn.Parameter(torch.eye(3).repeat(SHAPE[0], 1, 1))
    with pytest.raises(ValueError, match=message):
        geobis.SGD([weight], **options_for("spd", **options))

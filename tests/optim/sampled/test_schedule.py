"""The scheduled budget, and the helper that measures its costs."""

import copy
import types

import pytest
import torch
from torch import nn

import geobis
from geobis.recipes import costs
from tests.support import assert_identical, build, orthonormal, train


def drawn(gradients, optimizer=geobis.SGD, **options):
    weight = nn.Parameter(torch.eye(20, dtype=torch.float64))
    stepper = optimizer(
        [("w", weight)], lr=1e-9, design="pivotal", budget="scheduled", statistics=True, **options
    )
    for gradient in gradients:
        weight.grad = gradient.double()
        stepper.step()
    return stepper.statistics()["w/blocks"]


def test_the_budget_is_the_papers_rule():
    gradient = torch.randn(20, 20)
    norms = (gradient - gradient.T).triu(1).abs()
    assert drawn([gradient], costs=(9, 1)) == round(float(3 * norms.sum() / norms.norm()))


def test_the_budget_is_clipped_and_turns_dense_where_that_is_cheaper():
    gradients = [torch.randn(20, 20)]
    assert drawn(gradients, costs=(1e-9, 1)) == 1
    assert drawn(gradients, costs=(1e9, 1)) == drawn(gradients, costs=(9, 1, 20)) == 190
    assert drawn(gradients, costs=(9, 1, 100)) < 50
    assert drawn([torch.zeros(20, 20)], costs=(9, 1)) == 0


def test_the_budget_follows_the_gradients():
    spread, focused = torch.randn(20, 20), 1e-3 * torch.randn(20, 20)
    focused[0, 1] = 100
    assert drawn([spread] * 5 + [focused] * 60, costs=(9, 1)) == 3


def test_the_budget_soon_forgets_the_first_gradients():
    focused = torch.zeros(20, 20)
    focused[0, 1] = 20
    # A lone block has K* = 3, and the first gradients about 33.
    assert drawn([torch.randn(20, 20)] * 10 + [focused] * 30, costs=(9, 1)) == 3


def test_minibatch_noise_lowers_the_budget():
    noise = torch.randn(60, 20, 20)
    steady, noisy = (
        drawn(run, geobis.Adam, costs=(36, 1)) for run in (noise[:1].expand(60, -1, -1), noise)
    )
    assert noisy < steady / 2


def test_under_pure_noise_the_budget_starts_where_it_settles():
    noise = torch.randn(100, 20, 20)
    first, last = (drawn(run, momentum=0.9, costs=(100, 1)) for run in (noise[:1], noise))
    assert first == pytest.approx(last, rel=0.25)


def test_measure_costs_fits_the_line_and_restores_the_run(monkeypatch):
    model, optimizer = build(design="bernoulli")
    train(model, optimizer, range(3))
    before, group = (
        copy.deepcopy([model.state_dict(), optimizer.state_dict()]),
        optimizer.param_groups[0],
    )
    clock = types.SimpleNamespace(now=0.0, perf_counter=lambda: clock.now)
    monkeypatch.setattr(costs, "time", clock)

    def training_step():
        train(model, optimizer, [0])
        clock.now += 50 if group["design"] == "dense" else 7 + 0.5 * group["budget"]

    assert geobis.measure_costs(optimizer, training_step) == pytest.approx((7, 0.5, 50))
    assert_identical([model.state_dict(), optimizer.state_dict()], before)
    assert optimizer.param_groups[0] is group
    with pytest.raises(ValueError, match="design='bernoulli'"):
        geobis.measure_costs(geobis.SGD([nn.Parameter(orthonormal(4, 4))]), training_step)

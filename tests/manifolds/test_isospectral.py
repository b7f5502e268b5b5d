import pytest
import torch
from torch import nn
from torch.testing import assert_close

import geobis
from tests.support import DESIGNS, after, assert_mean, directions

SIDES = ["input", "output", "both"]


def skew(matrix):
    return (matrix - matrix.T) / 2


def test_the_default_step_rotates_the_input_side():
    start, gradient = torch.randn(2, 4, 7).double()
    moved = after(start, [gradient], lr=0.2, manifold="isospectral", retraction="exp")
    assert_close(moved, start @ (-0.2 * skew(start.T @ gradient)).matrix_exp())


@pytest.mark.parametrize("side", SIDES)
@pytest.mark.parametrize("design", DESIGNS)
def test_the_mean_step_is_the_generators(design, side):
    start, gradient = torch.randn(2, 4, 5).double()
    expected = (side != "output") * start @ skew(start.T @ gradient)
    expected += (side != "input") * skew(gradient @ start.T) @ start
    options = {"manifold": "isospectral", "side": side, "design": design}
    assert_mean(directions(start, gradient, 160 if design == "dpp" else 1000, **options), expected)


@pytest.mark.parametrize("side", SIDES)
@pytest.mark.parametrize("design", DESIGNS)
def test_a_rank_deficient_start_keeps_its_spectrum(design, side):
    start = torch.randn(9, 2) @ torch.randn(2, 12)
    start[3] = start[:, 5] = 0
    options = {"manifold": "isospectral", "side": side, "design": design}
    end = after(start, torch.randn(20, 9, 12), geobis.Adam, lr=0.05, **options)
    assert (end - start).norm() > 0.1 * start.norm()
    assert_close(torch.linalg.svdvals(end), torch.linalg.svdvals(start), atol=1e-4, rtol=0)
    if side == "input":
        assert_close(end @ end.T, start @ start.T, atol=1e-3, rtol=0)


@pytest.mark.parametrize(
    ("design", "lr", "hundreds"),
    [("partition", 1e-5, 100), ("partition", 0.1, 20), ("bernoulli", 0.1, 10)],
)
def test_singular_values_hold_over_many_float32_steps(design, lr, hundreds):
    start, gradients = torch.randn(24, 40) * torch.logspace(0, -3, 40), torch.randn(100, 24, 40)
    end = after(
        start, [*gradients] * hundreds, geobis.Adam, lr=lr, manifold="isospectral", design=design
    )
    before, now = (torch.linalg.svdvals(part.double()) for part in (start, end))
    # The bound is 1e-4 for 10,000 steps.
    assert (now - before).abs().max() < 1e-6 * hundreds * before[0]


def test_param_groups_leaves_any_start_untouched():
    layer = nn.Linear(5, 3)
    before = layer.weight.detach().clone()
    assert geobis.param_groups(layer, isospectral=["weight"])[0]["manifold"] == "isospectral"
    assert torch.equal(layer.weight, before)

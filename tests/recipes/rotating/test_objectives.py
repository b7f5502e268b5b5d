"""The estimates and closed forms, against their definitions."""

import torch
from torch.testing import assert_close

from geobis.recipes.rotating import bases
from geobis.recipes.rotating.hadamard import hadamard
from geobis.recipes.rotating.objectives import Formats, rounding_cost
from geobis.recipes.rotating.rounding import SMOOTH_POWER, Format


def test_the_smooth_peak_is_a_norm_with_its_gradient():
    rows = torch.randn(3, 10, dtype=torch.float64, requires_grad=True)
    expected = torch.stack([part.norm(SMOOTH_POWER, 1) for part in rows.split(4, 1)], 1)
    assert_close(Format(4, 4).noise(rows), (expected / 7) ** 2 / 12)
    assert torch.autograd.gradcheck(Format(4, 4).noise, rows)


def test_the_cost_is_the_error_of_a_rounded_product():
    weights = torch.randn(256, 128) * (torch.rand(128) + 0.2)
    inputs = torch.randn(256, 128) * (torch.rand(128) + 0.2)
    formats = Formats(Format(5, 32), Format(6))
    found = formats.activations.rounded(inputs) @ formats.weights.rounded(weights).T
    error = (found - inputs @ weights.T).square().mean() / 128
    # The smooth peak is a little above the true one.
    assert 1 < rounding_cost(weights, inputs, formats) / error < 1.3


def test_balancing_gives_both_sides_one_second_moment(monkeypatch):
    monkeypatch.setattr(bases, "DAMPING", 0)
    weights, inputs = torch.randn(2, 99, 12).double() @ torch.randn(2, 12, 12).double()
    basis = bases.balancing_matrices([weights], [inputs], 2, 3)
    sides = bases.mapped(weights, bases.dual(basis)), bases.mapped(inputs, basis)
    assert_close(sides[1] @ sides[0].T, inputs @ weights.T)
    heads = [each.view(99, 2, 2, 3).transpose(0, 1).flatten(1, 2) for each in sides]
    moments = [each.mT @ each / each.square().sum() for each in heads]
    assert_close(*moments)


def test_a_rotation_that_keeps_the_mean_commutes_with_centring():
    rotation = bases.keeping_the_mean(hadamard(12, dtype=torch.float64))
    identity = torch.eye(12).double()
    assert_close(rotation @ rotation.T, identity)
    assert_close(rotation @ (identity - 1 / 12), (identity - 1 / 12) @ rotation)
    assert_close(bases.keeping_the_mean(identity), identity)

"""Each rule against the dense formula, on every backend and on the path that the defaults take."""

import pytest
import torch
from torch.testing import assert_close

import geobis
from geobis.optim.rules.adam import AdamRule
from tests import oracle
from tests.support import after, orthonormal

RULES = {
    "sgd": (geobis.SGD, oracle.SGD, {}),
    "momentum": (geobis.SGD, oracle.SGD, {"momentum": 0.9}),
    "nesterov": (geobis.SGD, oracle.SGD, {"momentum": 0.9, "nesterov": True}),
    "adam": (geobis.Adam, oracle.Adam, {"betas": (0.8, 0.9), "memory": 0}),
    "memory": (geobis.Adam, oracle.Adam, {"memory": 0.99}),
    "bounded memory": (geobis.Adam, oracle.Adam, {"betas": (0.5, 0.8), "memory": 0.9}),
    "muon": (geobis.Muon, oracle.Muon, {}),
    "plain muon": (geobis.Muon, oracle.Muon, {"momentum": 0.0, "nesterov": False}),
}


def problem(shape, side=None, steps=40):
    # Unequal rows, so that a row's scale on the wrong row shows.
    rows = torch.linspace(1, 5, shape[0])[:, None]
    start = rows * torch.randn(shape).double() / 8 if side else orthonormal(*shape)
    return start, rows * torch.randn(steps, *shape).double() / 4


@pytest.mark.usefixtures("each_backend")
@pytest.mark.parametrize("rule", RULES)
@pytest.mark.parametrize(
    ("shape", "side", "options"),
    [
        ((7, 7), None, {}),
        ((7, 7), None, {"retraction": "exp"}),
        ((37, 37), None, {"cell_size": 8}),
        ((21, 9), None, {"cell_size": 5}),
        ((9, 21), None, {"cell_size": 2}),
        ((6, 19), "input", {}),
        ((19, 6), "output", {"cell_size": 4}),
        ((9, 18), "both", {"cell_size": 4}),
    ],
    ids=str,
)
def test_rotations_follow_the_formula(shape, side, options, rule):
    optimizer, formula, settings = RULES[rule]
    start, gradients = problem(shape, side)
    manifold = {"manifold": "isospectral", "side": side} if side else {}
    ours = after(start, gradients, optimizer, lr=0.02, **settings, **options, **manifold)
    expected = oracle.run(start, gradients, formula(**settings), 0.02, side, **options)
    assert_close(ours, expected, atol=1e-11, rtol=0)


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float64, 1e-11), (torch.float32, 2e-6)])
@pytest.mark.parametrize(
    ("shape", "cell_size"), [((64, 64), None), ((150, 150), 64), ((260, 520), 32)], ids=str
)
def test_adam_with_no_option_follows_the_formula(two_threads, shape, cell_size, dtype, tolerance):
    start, gradients = problem(shape, steps=18 if cell_size == 32 else 40)
    ours = after(start.to(dtype), gradients.to(dtype), geobis.Adam)
    expected = oracle.run(start, gradients, oracle.Adam(memory=0.99), 1e-3, cell_size=cell_size)
    assert_close(ours.double(), expected, atol=tolerance, rtol=0)


@pytest.mark.parametrize("rule", ["momentum", "memory", "muon"])
def test_a_large_dense_step_follows_the_formula(rule):
    optimizer, formula, settings = RULES[rule]
    start, gradients = problem((140, 140), steps=24)
    ours = after(start, gradients, optimizer, lr=0.01, design="dense", **settings)
    assert_close(ours, oracle.run(start, gradients, formula(**settings), 0.01), atol=1e-11, rtol=0)


def test_the_memory_follows_its_formula_while_the_gradients_die_away():
    start, gradients = problem((7, 7), steps=100)
    gradients *= torch.logspace(0, -1.5, 100)[:, None, None]
    expected = oracle.run(start, gradients, oracle.Adam(memory=0.99), 0.02)
    assert_close(after(start, gradients, geobis.Adam, lr=0.02), expected, atol=1e-11, rtol=0)


@pytest.mark.parametrize("shape", [(64, 64), (150, 150), (70, 150), (150, 20)])
def test_a_subclass_steps_by_its_own_rule(shape):
    class HalvedRule(AdamRule):
        def advance(self, batch):
            direction = super().advance(batch)
            return direction._replace(scales=2 * direction.scales)

    class Halved(geobis.Adam):
        _rule = HalvedRule

    start, gradients = problem(shape, steps=3)
    expected = after(start, gradients, geobis.Adam, lr=1e-3)
    assert_close(after(start, gradients, Halved, lr=2e-3), expected, atol=1e-13, rtol=0)


@pytest.mark.parametrize("shape", [(40, 40), (150, 150), (150, 70)])
@pytest.mark.parametrize("quiet", [0, 1e-6])
@pytest.mark.parametrize("when", [12, 13])
def test_adam_takes_a_sudden_gradient_in_its_stride(shape, quiet, when):
    # A mean square that was measured only now and then would divide this by next to nothing.
    start, gradients = orthonormal(*shape), torch.randn(when, *shape).double()
    gradients[:-1] *= quiet
    before, now = (after(start, part, geobis.Adam, lr=1e-6) for part in (gradients[:-1], gradients))
    first = after(start, gradients[-1:], geobis.Adam, lr=1e-6)
    assert 0.2 < (now - before).norm() / (first - start).norm() < 1

"""A rule with state of its own is one file, and this is such a file."""

import copy
from typing import ClassVar

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import geobis
from geobis.geometry.base import Direction
from geobis.optim.binding.members import Slot, each_size
from geobis.optim.optimizer import ManifoldOptimizer
from geobis.optim.rules.muon import MuonRule
from geobis.optim.rules.sgd import SGDRule
from tests.optim.test_checkpoints import saved_and_loaded
from tests.support import after, assert_identical, build, train


class AdaGradRule(SGDRule):
    """Divides by the root of the summed squares, and keeps the summed gradients to show for it."""

    slots: ClassVar = SGDRule.slots | {
        "squares": Slot(each_size, start=0.1, required=True, nonnegative=True, by_row=True),
        "total": Slot(),
    }
    normalised = True

    def advance(self, batch):
        squares = batch.numbers("squares").add_(batch.gradient_sizes() ** 2)
        total = batch.matrices("total")
        total.write(total.read() + batch.gradient.read())
        return Direction(batch.blend(*self.mixes), squares.sqrt())


class AdaGrad(ManifoldOptimizer):
    _rule, _kind = AdaGradRule, "AdaGrad"

    def __init__(self, params, lr, momentum=0.0, **options):
        super().__init__(params, {"lr": lr, "momentum": momentum, "weight_decay": 0.0}, options)


def test_it_steps_by_its_formula_and_forgets_rows():
    points = geobis.project_(torch.randn(2, 5, 3).double(), "sphere", (2, 5, 3))
    weights = [nn.Parameter(point.clone()) for point in points]
    optimizer, squares = AdaGrad(weights, 0.1, manifold="sphere", retraction="qr"), 0.1
    for gradients in (history := torch.randn(6, 2, 5, 3).double()):
        weights[0].grad, weights[1].grad = gradients
        optimizer.step()
        tangent = gradients - points * (points * gradients).sum(2, keepdim=True)
        squares = squares + tangent.square().mean(2, keepdim=True)
        points = nn.functional.normalize(points - 0.1 * tangent / squares.sqrt(), dim=2)
    assert_close(torch.stack(weights), points)
    optimizer.reset(weights[1], [0])
    state, squares[1, 0], history[:, 1, 0] = optimizer.state[weights[1]], 0.1, 0
    assert_close([state["squares"], state["total"]], [squares[1].T, history[:, 1].sum(0)])


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("options", [{}, {"cell_size": 3, "momentum": 0.5}, {"budget": 0.3}])
def test_it_saves_and_resumes_to_the_bit(options, dtype):
    original, resumed = (build(AdaGrad, dtype, **options) for _ in "12")
    train(*original, range(3))
    for old, new in zip(original, resumed, strict=True):
        new.load_state_dict(saved_and_loaded(old.state_dict()))
    assert_identical(train(*resumed, range(3, 6)), train(*original, range(3, 6)))
    assert_identical(resumed[1], original[1])


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda state: state.pop("squares"), "lacks the squares of square.weight"),
        (lambda state: state["squares"].neg_(), "squares of square.weight is negative"),
        (lambda state: state.update(total=torch.ones(3)), "total has shape"),
    ],
)
def test_its_state_is_checked_as_any_other(damage, message):
    model, optimizer = build(AdaGrad)
    train(model, optimizer, [0])
    damage((saved := copy.deepcopy(optimizer.state_dict()))["state"][0])
    with pytest.raises(ValueError, match=message):
        optimizer.load_state_dict(saved)


def test_a_rule_is_planned_by_its_traits_and_not_by_its_name():
    class Renamed(geobis.Muon):
        _rule, _kind = type("RenamedRule", (MuonRule,), {}), "Renamed"

    start, gradients = torch.randn(200, 300), torch.randn(2, 200, 300)
    options = {"manifold": "sphere", "shape": (1, -1), "radius": "start"}
    assert_identical(*(after(start, gradients, kind, **options) for kind in (Renamed, geobis.Muon)))

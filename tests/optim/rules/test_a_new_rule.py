"""A rule with state of its own is one file, and this is such a file."""

import copy
from typing import ClassVar

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import geobis
from geobis.kernels.operands import Mix
from geobis.optim.optimizer import ManifoldOptimizer
from geobis.optim.options import check_number
from geobis.optim.rule import Rule
from geobis.optim.rules.muon import MuonRule
from geobis.optim.weights import Slot, each_size
from tests.kernels.launches import as_on_a_gpu
from tests.optim.stored.test_checkpoints import saved_and_loaded
from tests.support import after, assert_identical, build, train


class AdaGradRule(Rule):
    """Follows a momentum, over the root of the gradients' summed squares."""

    slots: ClassVar = {
        "momentum": Slot(),
        "roots": Slot(each_size, 0.1, per_side=True, required=True, nonnegative=True, by_row=True),
    }
    free_slots: ClassVar = {"free_roots": Slot(start=0.1, nonnegative=True)}
    normalised = True

    def __init__(self, group):
        super().__init__(group)
        check_number("momentum", group["momentum"], below=1)
        self.decay = group["momentum"]

    def advance(self, bucket):
        # The root is kept, since the square of a large gradient would overflow.
        roots = bucket.numbers("roots").hypot_(bucket.gradient_sizes())
        mix = Mix(momentum=self.decay, gradient=self.sign)
        return bucket.direction(followed=mix, stored=mix, scales=roots)

    def step_free(self, bucket):
        operands = bucket.weights, bucket.gradients, bucket.state("free_roots")
        for weight, gradient, roots in zip(*operands, strict=True):
            roots.hypot_(gradient)
            weight -= bucket.lr * (self.sign * gradient / roots + self.weight_decay * weight)


class AdaGrad(ManifoldOptimizer):
    _rule = AdaGradRule
    _kind = "AdaGrad"

    def __init__(self, params, lr, momentum=0.0, weight_decay=0.0, maximize=False, **options):
        defaults = {"lr": lr, "momentum": momentum, "weight_decay": weight_decay}
        super().__init__(params, defaults | {"maximize": maximize}, options)


def test_it_steps_by_its_formula_and_forgets_rows():
    points = geobis.project_(torch.randn(2, 5, 3).double(), "sphere", (2, 5, 3))
    weights = [nn.Parameter(point.clone()) for point in points]
    optimizer, squares = AdaGrad(weights, 0.1, manifold="sphere", retraction="qr"), 0.01
    for gradients in torch.randn(6, 2, 5, 3).double():
        weights[0].grad, weights[1].grad = gradients
        optimizer.step()
        tangent = gradients - points * (points * gradients).sum(2, keepdim=True)
        squares = squares + tangent.square().mean(2, keepdim=True)
        points = nn.functional.normalize(points - 0.1 * tangent / squares.sqrt(), dim=2)
    assert_close(torch.stack(weights), points)
    optimizer.reset(weights[1], [0])
    squares[1, 0] = 0.01
    assert_close(optimizer.state[weights[1]]["roots"], squares[1].T.sqrt())


def test_its_free_weights_step_as_pytorchs_do():
    start, gradients = torch.randn(4, 3), torch.randn(5, 4, 3)
    ours = after(start, gradients, AdaGrad, lr=0.1, manifold="euclidean")
    theirs = after(start, gradients, torch.optim.Adagrad, lr=0.1, initial_accumulator_value=0.01)
    assert_close(ours, theirs)


@pytest.mark.filterwarnings("ignore:geobis skipped")
def test_it_need_not_know_of_a_gpus_flag_or_of_sparse_gradients(monkeypatch):
    as_on_a_gpu(monkeypatch)
    start, gradient = torch.randn(2, 4, 3)
    expected = after(start, [gradient], AdaGrad, lr=0.1, manifold="euclidean")
    for gradients in ([gradient * torch.nan, gradient], [gradient.to_sparse()]):
        assert_identical(after(start, gradients, AdaGrad, lr=0.1, manifold="euclidean"), expected)


def test_an_option_that_it_has_no_formula_for_is_refused():
    with pytest.raises(ValueError, match="gain is not an option of this optimizer"):
        build(AdaGrad, gain=True)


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
        (lambda state: state.pop("roots"), "lacks the roots of square.weight"),
        (lambda state: state["roots"].neg_(), "roots of square.weight is negative"),
        (lambda state: state.update(momentum=torch.ones(3)), "momentum has shape"),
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

"""`optimizer.reset`, against an optimizer that is built afresh."""

import copy

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import geobis
from tests.optim.stored.test_checkpoints import saved_and_loaded
from tests.support import after, assert_identical

RULES = [(geobis.SGD, {"momentum": 0.9}), (geobis.Adam, {}), (geobis.Muon, {})]


def advance(weight, optimizer, gradients):
    for gradient in gradients:
        weight.grad = gradient.clone()
        optimizer.step()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(("optimizer", "rule"), RULES)
@pytest.mark.parametrize(
    "view",
    [
        {},
        {"gain": True, "split": [2, 1]},
        {"manifold": "sphere", "radius": "start"},
        {"manifold": "euclidean"},
    ],
    ids=str,
)
def test_a_weight_that_is_drawn_anew_runs_as_a_new_one(view, optimizer, rule, dtype):
    first, second = (geobis.project_(torch.randn(9, 6), **view).to(dtype) for _ in "12")
    weight, gradients = nn.Parameter(first), torch.randn(40, 9, 6).to(dtype)
    stepper = optimizer([weight], lr=0.01, **rule, **view)
    advance(weight, stepper, 100 * gradients)
    keys = set(stepper.state[weight])
    weight.data.copy_(second)
    stepper.reset(weight)
    assert set(stepper.state[weight]) == keys
    advance(weight, stepper, gradients)
    assert_close(weight.detach(), after(second, gradients, optimizer, lr=0.01, **rule, **view))


@pytest.mark.parametrize(("optimizer", "rule"), RULES[:2])
@pytest.mark.parametrize("options", [{}, {"gain": True}, {"radius": "start"}], ids=str)
@pytest.mark.parametrize("dim", [0, 1])
@pytest.mark.parametrize(
    "rows", [[1, -1], slice(1, None, 4), torch.tensor([1, 5]), torch.arange(6) % 4 == 1], ids=str
)
def test_rows_start_afresh_and_the_others_go_on(rows, dim, options, optimizer, rule):
    def vectors(tensor):
        return tensor if dim else tensor.mT

    settings = {"lr": 0.01, "manifold": "sphere", **options, **rule}
    start, drawn = (geobis.project_(torch.randn(n, 4).double(), "sphere") for n in (6, 2))
    drawn *= 2 if options else 1
    gradients = torch.randn(30, 6, 4).double()
    weight = nn.Parameter(vectors(start).contiguous().clone())
    stepper = optimizer([weight], dim=dim, **settings)
    advance(weight, stepper, vectors(gradients[:20]))
    vectors(weight.data)[rows] = drawn
    stepper.reset(weight, rows)
    resumed = optimizer([weight], dim=dim, **settings)
    resumed.load_state_dict(saved_and_loaded(stepper.state_dict()))
    advance(weight, resumed, vectors(gradients[20:]))

    expected = after(start, gradients, optimizer, **settings)
    expected[rows] = after(drawn, gradients[20:, rows], optimizer, **settings)
    assert_close(vectors(weight.detach()), expected)


@pytest.mark.parametrize(("optimizer", "rule"), RULES)
@pytest.mark.parametrize("manifold", ["euclidean", "sphere"])
def test_a_forgotten_row_rests_until_it_has_a_gradient(manifold, optimizer, rule):
    weight = nn.Parameter(geobis.project_(torch.randn(5, 7), manifold))
    stepper = optimizer([weight], manifold=manifold, **rule)
    advance(weight, stepper, torch.randn(3, 5, 7))
    stepper.reset(weight, 2)
    stepper.reset(weight, [])
    before = weight.detach().clone()
    # Under a sign, the other rows would rest too if they had no gradient.
    gradients = torch.randn(1, 5, 7) * (optimizer is geobis.Muon)
    advance(weight, stepper, gradients.index_fill(1, torch.tensor(2), 0))
    assert (weight != before).any(1).tolist() == [True, True, False, True, True]


def test_a_table_that_has_grown_steps_again_after_a_reset():
    weight = nn.Parameter(torch.eye(3))
    optimizer = geobis.Adam([weight], manifold="sphere")
    optimizer.reset(weight, [0])
    advance(weight, optimizer, torch.randn(2, 3, 3))
    start, gradients = torch.eye(3).repeat(2, 1), torch.randn(2, 6, 3)
    weight.data, weight.grad = start.clone(), None
    optimizer.reset(weight)
    advance(weight, optimizer, gradients)
    assert_close(weight.detach(), after(start, gradients, geobis.Adam, manifold="sphere"))


@pytest.mark.parametrize("rows", [[5], [0.5], "all", torch.ones(3, dtype=torch.bool)], ids=str)
def test_bad_rows_and_strange_parameters_are_refused_with_nothing_changed(rows):
    weight = nn.Parameter(torch.eye(5))
    optimizer = geobis.Adam([("table", weight)], manifold="sphere")
    advance(weight, optimizer, torch.randn(2, 5, 5))
    before = copy.deepcopy(optimizer.state_dict())
    with pytest.raises(ValueError, match="table: rows must be indices below 5"):
        optimizer.reset(weight, rows)
    with pytest.raises(ValueError, match="not one of this optimizer's"):
        optimizer.reset(weight.data)
    assert_identical(optimizer.state_dict(), before)


@pytest.mark.parametrize("optimizer", [geobis.Adam, geobis.Muon])
@pytest.mark.parametrize(
    ("shape", "dtype"), [((9, 4), torch.float64), ((9,), torch.float32), ((9, 2, 3), torch.cdouble)]
)
def test_reset_rows_of_a_free_weight_step_as_under_a_new_adamw(optimizer, shape, dtype):
    start, gradients = torch.randn(shape, dtype=dtype), torch.randn(60, *shape, dtype=dtype)
    options = {"lr": 0.01, "weight_decay": 0.1}
    weight = nn.Parameter(start.clone())
    stepper = optimizer([{"params": [weight], "manifold": "euclidean", **options}])
    advance(weight, stepper, gradients[:40])
    expected = after(start, gradients, torch.optim.AdamW, **options)
    rows = [1, 7]
    expected[rows] = after(
        weight.detach()[rows], gradients[40:, rows], torch.optim.AdamW, **options
    )
    stepper.reset(weight, rows)
    advance(weight, stepper, gradients[40:50])
    stepper.load_state_dict(saved_and_loaded(stepper.state_dict()))
    advance(weight, stepper, gradients[50:])
    assert_close(weight.detach(), expected, atol=1e-6, rtol=0)

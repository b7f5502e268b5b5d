import pytest
import torch
from torch import nn
from torch.testing import assert_close

from geobis.kernels import reference
from geobis.kernels.cpu import threads
from geobis.nn import recur, recurrence
from tests.support import orthonormal


def operands(steps, batch, features, hidden):
    shapes = (steps, batch, features), (hidden, features), (hidden,), (batch, hidden)
    inputs, entering, bias, state = (torch.randn(shape, dtype=torch.float64) for shape in shapes)
    tensors = inputs, entering, orthonormal(hidden, hidden), bias - 0.5, state
    return [tensor.requires_grad_() for tensor in tensors]


def loop(activation, inputs, entering, recurrent, bias, state):
    states = []
    for step in inputs:
        total = step @ entering.T + state @ recurrent.T
        if activation == "relu":
            state = (total + bias).relu()
        else:
            state = total.sign() * (total.abs() + bias).relu()
        states.append(state)
    return torch.stack(states)


@pytest.fixture(params=["kernel", "twin"])
def either_backend(request, monkeypatch):
    if request.param == "twin":
        monkeypatch.setattr(recurrence, "backend", lambda _: reference)


@pytest.mark.parametrize("activation", ["modrelu", "relu"])
@pytest.mark.parametrize(
    ("sizes", "last"), [((7, 3, 2, 5), None), ((1, 1, 1, 1), 1), ((9, 14, 3, 70), 2)]
)
def test_states_and_gradients_match_autograd_over_a_loop(either_backend, activation, sizes, last):
    *tensors, state = everything = operands(*sizes)
    expected = loop(activation, *everything)[-(last or 0) :]
    actual = recur(*tensors, activation=activation, state=state, last=last)
    assert sizes[3] == 1 or (expected == 0).any()
    assert_close(actual, expected)
    upstream = torch.randn_like(expected)
    assert_close(*(torch.autograd.grad(each, everything, upstream) for each in (actual, expected)))


def test_it_is_pytorchs_rnn_on_a_batch_that_comes_first():
    layer = nn.RNN(3, 20, nonlinearity="relu", batch_first=True)
    inputs = torch.randn(5, 11, 3)
    bias = layer.bias_ih_l0 + layer.bias_hh_l0
    weights = layer.weight_ih_l0, layer.weight_hh_l0, bias
    states = recur(inputs.transpose(0, 1), *weights, activation="relu").transpose(0, 1)
    results = states, layer(inputs)[0]
    assert_close(*results)
    assert_close(*(torch.autograd.grad(each.sum(), list(layer.parameters())) for each in results))


def test_threads_change_no_bit(monkeypatch):
    tensors = [each.float() for each in operands(6, 13, 2, 19)[:4]]

    def results():
        states = recur(*tensors)
        return states, torch.autograd.grad(states.square().sum(), tensors[3])[0]

    alone = results()
    monkeypatch.setattr(threads, "GRAIN", 1)
    monkeypatch.setattr(torch, "get_num_threads", lambda: 3)
    assert all(map(torch.equal, alone, results()))


@pytest.mark.parametrize("activation", ["modrelu", "relu"])
def test_a_nan_is_not_hidden_and_stays_in_its_sequence(either_backend, activation):
    inputs, *weights, _ = (each.detach().float() for each in operands(4, 5, 2, 6))
    inputs[1, 2, 0] = torch.nan
    spoilt = recur(inputs, *weights, activation=activation).isnan()
    assert spoilt[1:, 2].all()
    assert spoilt.sum() == 3 * 6


def test_modrelu_leaves_zero_at_zero(either_backend):
    assert not recur(torch.zeros(3, 2, 1), torch.ones(4, 1), torch.eye(4), torch.ones(4)).any()


def test_half_precision_and_autocast_are_computed_in_float32(either_backend):
    halves = [each.detach().bfloat16().requires_grad_() for each in operands(30, 2, 2, 8)[:4]]
    wide = [each.float() for each in halves]
    expected = recur(*wide)
    assert torch.equal(recur(*halves), expected.bfloat16())
    with torch.autocast("cpu"):
        states = recur(halves[0], *wide[1:])
    assert torch.equal(states, expected)
    assert torch.autograd.grad(states.sum(), halves[0])[0].dtype is torch.bfloat16


def test_an_empty_batch_has_no_states():
    inputs, *weights, _ = operands(3, 0, 2, 4)
    states = recur(inputs, *weights)
    assert states.shape == (3, 0, 4)
    assert not torch.autograd.grad(states.sum(), weights[1])[0].any()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"inputs": torch.zeros(5, 2)}, "inputs has the shape"),
        ({"inputs": torch.zeros(0, 3, 2)}, "at least one step"),
        ({"inputs": torch.zeros(5, 3, 2, dtype=torch.long)}, "inputs is torch.int64"),
        ({"input_weight": torch.zeros(2, 4)}, r"input_weight .* Give \(4, 2\)"),
        ({"recurrent_weight": torch.zeros(4, 3)}, r"recurrent_weight .* Give \(4, 4\)"),
        ({"bias": torch.zeros(5)}, r"bias .* Give \(4,\)"),
        ({"bias": torch.zeros(4, device="meta")}, "bias is torch.float32 on meta"),
        ({"state": torch.zeros(1, 3, 4)}, r"state .* Give \(3, 4\)"),
        ({"activation": "tanh"}, "activation='tanh'"),
        ({"last": 0}, "last=0"),
        ({"last": 6}, "last=6"),
    ],
)
def test_bad_input_is_named(change, message):
    names = "inputs", "input_weight", "recurrent_weight", "bias"
    with pytest.raises(ValueError, match=message):
        recur(**dict(zip(names, operands(5, 3, 2, 4), strict=False)) | change)

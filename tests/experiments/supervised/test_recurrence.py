import pytest
import torch

from geobis.experiments.supervised.recurrence import recur


@pytest.mark.parametrize("signed", [False, True])
def test_states_and_gradients_match_autograd_over_a_loop(signed):
    torch.manual_seed(0)
    shapes = (7, 3, 5), (5, 5), (5,)
    inputs = [torch.randn(shape, dtype=torch.float64, requires_grad=True) for shape in shapes]
    drive, weight, bias = inputs
    state, states = torch.zeros(3, 5, dtype=torch.float64), []
    for entering in drive:
        total = entering + state @ weight.T
        state = total.sign() * (total.abs() + bias).relu() if signed else (total + bias).relu()
        states.append(state)
    expected, actual = torch.stack(states), recur(*inputs, signed=signed)
    assert (expected == 0).any()

    upstream = torch.randn_like(expected)
    torch.testing.assert_close(actual, expected)
    torch.testing.assert_close(
        torch.autograd.grad(actual, inputs, upstream),
        torch.autograd.grad(expected, inputs, upstream),
    )

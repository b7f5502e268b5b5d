"""A recurrent layer whose backward pass is written out.

Autograd over a Python loop forms the recurrent weight's gradient once for every time step. Here it
is one large product, and no graph is built for the loop.
"""

from typing import Any

import torch
from torch import Tensor


class _Recurrence(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, drive: Tensor, weight: Tensor, bias: Tensor, signed: bool) -> Tensor:
        states = torch.empty_like(drive)
        transposed = weight.T.contiguous()
        previous = drive.new_zeros(drive.shape[1:])
        for entering, state in zip(drive, states, strict=True):
            torch.addmm(entering, previous, transposed, out=state)
            if signed:
                torch.copysign(state.abs().add_(bias).relu_(), state, out=state)
            else:
                state.add_(bias).relu_()
            previous = state
        context.save_for_backward(states, weight)
        context.signed = signed
        return states

    @staticmethod
    def backward(context: Any, upstream: Tensor) -> tuple[Tensor, Tensor, Tensor, None]:
        states, weight = context.saved_tensors
        errors = torch.empty_like(states)
        later = states.new_zeros(states.shape[1:])
        bias_gradient = torch.zeros_like(later)
        for time in reversed(range(len(states))):
            later = torch.addmm(upstream[time], later, weight, out=errors[time])
            sign = states[time].sign()
            # Both activations have slope 1 wherever their output is not 0.
            later.mul_(sign)
            bias_gradient += later
            if context.signed:
                later.mul_(sign)
        weight_gradient = errors[1:].flatten(0, 1).T @ states[:-1].flatten(0, 1)
        return errors, weight_gradient, bias_gradient.sum(0), None


def recur(drive: Tensor, weight: Tensor, bias: Tensor, *, signed: bool) -> Tensor:
    """The states h_t = f(drive_t + W·h_{t−1}) from h = 0, each of shape (time, batch, hidden).

    f(z) is modReLU, sign(z)·max(|z| + bias, 0), if `signed`, and max(z + bias, 0) otherwise.
    """
    return _Recurrence.apply(drive, weight, bias, signed)

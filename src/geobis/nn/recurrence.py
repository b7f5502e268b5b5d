"""An RNN's whole pass through time, as one operation.

Autograd over a loop builds a graph for every time step, and forms the weights' gradients once for
each. Here a kernel takes all the steps, and those gradients are one large product.
"""

from typing import Any, Literal

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from geobis.kernels import backend, working_type


class _Recurrence(torch.autograd.Function):
    @staticmethod
    def forward(
        context: Any,
        inputs: Tensor,
        state: Tensor,
        weights: Tensor,
        bias: Tensor,
        signed: bool,
        last: int,
    ) -> Tensor:
        steps, batch, _ = inputs.shape
        hidden, joined = weights.shape
        tape = weights.new_empty(steps + 1, batch, joined)
        tape[0, :, :hidden] = state
        tape[:-1, :, hidden:] = inputs
        backend(tape).advance_states(tape, weights.detach(), bias.detach(), signed)
        context.save_for_backward(tape, weights)
        return tape[-last:, :, :hidden].clone(memory_format=torch.contiguous_format)

    @staticmethod
    @once_differentiable
    def backward(context: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        tape, weights = context.saved_tensors
        recurrent, entering = weights.detach().tensor_split([len(weights)], dim=1)
        errors, bias_gradient = backend(tape).retrace_states(tape, recurrent, upstream.detach())
        for_inputs, for_state, for_weights = context.needs_input_grad[:3]
        return (
            errors @ entering if for_inputs else None,
            errors[0] @ recurrent if for_state else None,
            errors.flatten(0, 1).T @ tape[:-1].flatten(0, 1) if for_weights else None,
            bias_gradient,
            None,
            None,
        )


@torch._disable_dynamo
def recur(
    inputs: Tensor,
    input_weight: Tensor,
    recurrent_weight: Tensor,
    bias: Tensor,
    *,
    activation: Literal["modrelu", "relu"] = "modrelu",
    state: Tensor | None = None,
    last: int | None = None,
) -> Tensor:
    """The states hₜ = f(U·xₜ + W·hₜ₋₁) of a recurrent layer, sooner than a loop gives them.

    Half-precision weights are computed with in float32. There is no second derivative.

    Args:
        inputs: Of shape (time, batch, features).
        input_weight: U, of shape (hidden, features).
        recurrent_weight: W, of shape (hidden, hidden). It need not be orthogonal.
        bias: b, of shape (hidden,).
        activation: `"modrelu"` is sign(z)·max(|z| + b, 0), and `"relu"` is max(z + b, 0).
        state: The state before the first input, of shape (batch, hidden). By default zeros.
        last: Return the states of only this many final steps, which saves time and memory.

    Returns:
        The states, of shape (time, batch, hidden), in the type of `recurrent_weight`.

    Examples:
        >>> inputs = torch.tensor([-1.0, 0.0, 3.0]).view(3, 1, 1)
        >>> recur(inputs, torch.eye(1), torch.eye(1), torch.tensor([-0.25])).flatten()
        tensor([-0.7500, -0.5000,  2.2500])
    """
    if activation not in ("modrelu", "relu"):
        raise ValueError(f'activation={activation!r} is not valid. Give "modrelu" or "relu".')
    _check_operands(inputs, input_weight, recurrent_weight, bias, state)
    if last is None:
        last = len(inputs)
    if not isinstance(last, int) or not 1 <= last <= len(inputs):
        raise ValueError(f"last={last!r} is not valid. Give from 1 to the {len(inputs)} steps.")
    dtype = working_type(recurrent_weight.dtype)
    weights = torch.cat([recurrent_weight.to(dtype), input_weight.to(dtype)], dim=1)
    if state is None:
        state = weights.new_zeros(inputs.shape[1], len(weights))
    signed = activation == "modrelu"
    states = _Recurrence.apply(inputs, state, weights, bias.to(dtype), signed, last)
    return states.to(recurrent_weight.dtype)


def _check_operands(
    inputs: Tensor,
    input_weight: Tensor,
    recurrent_weight: Tensor,
    bias: Tensor,
    state: Tensor | None,
) -> None:
    """The kernels check no bounds."""
    if inputs.ndim != 3 or not len(inputs):
        raise ValueError(
            f"inputs has the shape {tuple(inputs.shape)}. Give (time, batch, features), with at "
            "least one step."
        )
    _, batch, features = inputs.shape
    hidden = len(torch.atleast_1d(recurrent_weight))
    expected = {
        "recurrent_weight": (recurrent_weight, (hidden, hidden)),
        "input_weight": (input_weight, (hidden, features)),
        "bias": (bias, (hidden,)),
        "state": (state, (batch, hidden)),
        "inputs": (inputs, inputs.shape),
    }
    for name, (tensor, shape) in expected.items():
        if tensor is None:
            continue
        if tensor.shape != shape:
            raise ValueError(
                f"{name} has the shape {tuple(tensor.shape)}. Give {shape}, for {hidden} hidden "
                f"units and inputs of (time, batch, features) = {tuple(inputs.shape)}."
            )
        if not tensor.is_floating_point() or tensor.device != recurrent_weight.device:
            raise ValueError(
                f"{name} is {tensor.dtype} on {tensor.device}. Give real floating-point numbers "
                f"on {recurrent_weight.device}, where recurrent_weight is."
            )

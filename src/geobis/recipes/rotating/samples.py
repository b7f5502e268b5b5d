"""A bounded sample of what a decoder's layers take in, and of how much the loss minds an error."""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from geobis.recipes.rotating.bases import mapped
from geobis.recipes.rotating.decoders import Branch, Decoder
from geobis.recipes.rotating.objectives import Directions, Draws

# Of each kind, a branch keeps the rows of about this many tokens.
KEPT_ROWS = 1024


class Samples:
    """Noise e in a tensor with the gradient g costs the loss about Σ g²e², by Fisher's estimate.

    So each row of values is scaled by the size of its gradient, and each gradient by the size of
    its values. The keys are a kind and the number of a branch:

    - `"stream"`: the normalised stream, before the norm's scales;
    - `"passage"`: the inputs of a passage's target;
    - `"output"`: the gradients of the branch's outputs.
    """

    def __init__(self, decoder: Decoder, windows: list[Tensor], seed: int, bar: Any) -> None:
        self.rows: dict[tuple[str, int], Tensor] = {}
        #: For each `Linear`: the summed squares of each output's gradient.
        self.powers: dict[nn.Module, Any] = defaultdict(float)
        self._parts: dict[tuple[str, int], list[Tensor]] = defaultdict(list)
        self._stride = -(-sum(map(len, windows)) // KEPT_ROWS)
        self._draws = Draws(seed)
        self._centres = decoder.family.centres
        with ExitStack() as stack, torch.enable_grad():
            starts: list[Tensor] = []
            stack.enter_context(decoder.table.register_forward_hook(partial(_start, starts)))
            for number, branch in enumerate(decoder.branches):
                for module, hook in self._hooks(number, branch):
                    stack.enter_context(module.register_forward_hook(hook))
            for window in bar(windows, "Sampling"):
                _backward(decoder, window, starts)
        while self._parts:
            key, parts = self._parts.popitem()
            self.rows[key] = torch.cat(parts)

    def _hooks(self, number: int, branch: Branch) -> Iterator[tuple[nn.Module, Any]]:
        """Each forward hook leaves a function that takes the gradient of the module's outputs."""
        yield branch.module, partial(self._output, number)
        if branch.norm:
            yield branch.norm.module, partial(self._stream, number, branch.norm.scales)
        if branch.passage:
            yield branch.passage.target, partial(self._passage, number)
        for module, _ in branch.readers + branch.writers:
            if isinstance(module, nn.Linear):
                yield module, self._powers

    def _keep(self, kind: str, number: int, rows: Tensor, others: Tensor) -> None:
        sized = Directions(rows * others.square().mean(1, keepdim=True).sqrt(), self._draws)
        self._parts[kind, number].append(sized.fewer(-(-len(rows) // self._stride)).bfloat16())

    def _stream(
        self, number: int, scales: Tensor | None, norm: Any, inputs: tuple[Tensor], output: Tensor
    ) -> None:
        def note(slopes: Tensor) -> None:
            normalise = nn.functional.layer_norm if self._centres else nn.functional.rms_norm
            rows = normalise(_rows(inputs[0]), slopes.shape[-1:], eps=1e-6)
            if scales is not None and getattr(norm, "bias", None) is not None:
                rows = rows + norm.bias / scales.to(rows)
            self._keep("stream", number, rows, mapped(_rows(slopes), scales))

        output.register_hook(note)

    def _passage(self, number: int, layer: Any, inputs: tuple[Tensor], output: Tensor) -> None:
        def note(slopes: Tensor) -> None:
            gains = layer.weight.float().norm(dim=1)
            self._keep("passage", number, _rows(inputs[0]), _rows(slopes) * gains)

        output.register_hook(note)

    def _output(self, number: int, module: nn.Module, _: object, output: Any) -> None:
        # Attention also returns its weights.
        output = output[0] if isinstance(output, tuple) else output
        sizes = _rows(output).square().mean(1, keepdim=True).sqrt()
        output.register_hook(lambda slopes: self._keep("output", number, _rows(slopes), sizes))

    def _powers(self, layer: nn.Module, _: object, output: Tensor) -> None:
        def note(slopes: Tensor) -> None:
            self.powers[layer] += _rows(slopes).square().sum(0)

        output.register_hook(note)


def _rows(tensor: Tensor) -> Tensor:
    """One for each token."""
    return tensor.detach().flatten(0, -2).float()


def _start(starts: list[Tensor], module: nn.Module, _: object, output: Tensor) -> Tensor:
    """No weight asks for a gradient, so the embedded tokens do."""
    starts.append(output.detach().requires_grad_())
    return starts[-1].clone()


def _backward(decoder: Decoder, window: Tensor, starts: list[Tensor]) -> None:
    ids = window.to(decoder.table.weight.device, copy=True)
    logits = decoder.model(input_ids=ids[None], use_cache=False).logits[0].float()
    loss = nn.functional.cross_entropy(logits[:-1], ids[1:].to(logits.device), reduction="sum")
    del logits
    if not torch.autograd.grad(loss, starts[0])[0].isfinite().all():
        raise ValueError("model's gradients are not finite. Load it in bfloat16 or float32.")
    starts.clear()

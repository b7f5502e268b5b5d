"""A bounded sample of what a decoder's layers take in, and of how much the loss minds an error."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from geobis.recipes.rotating.decoders import Decoder

# It runs at most this many tokens, in windows of this length, and keeps this many numbers of them.
MOST_TOKENS = 8192
WINDOW = 256
MOST_KEPT = 2**28


def windows_of(batches: Iterable[Any], vocabulary: int) -> list[Tensor]:
    """Rows of token ids, evenly chosen from the batches, or a `ValueError`."""
    windows: list[Tensor] = []
    for batch in [batches] if isinstance(batches, Tensor | Mapping) else batches:
        ids = batch.get("input_ids") if isinstance(batch, Mapping) else batch
        if (
            not isinstance(ids, Tensor)
            or ids.dtype not in (torch.int32, torch.int64)
            or not ids.ndim
        ):
            raise ValueError(
                f"batches holds a {getattr(ids, 'dtype', type(ids).__name__)}. Give tensors of "
                "token ids, as from tokenizer(text, return_tensors='pt')."
            )
        if ((ids < 0) | (ids >= vocabulary)).any():
            raise ValueError(
                f"batches has ids outside 0 to {vocabulary - 1}. Use the model's tokenizer."
            )
        mask = batch.get("attention_mask", True) if isinstance(batch, Mapping) else True
        real = torch.as_tensor(mask, device=ids.device).bool().expand_as(ids)
        for row, kept in zip(
            *(torch.atleast_2d(each).flatten(0, -2) for each in (ids, real)), strict=True
        ):
            windows += (each.long() for each in row[kept].split(WINDOW) if len(each) > 1)
    if not windows:
        raise ValueError("batches has no two tokens in a row. Give some thousand tokens of text.")
    return windows[:: -(-sum(map(len, windows)) // MOST_TOKENS)]


@contextmanager
def evaluating(model: nn.Module) -> Iterator[None]:
    """With no dropout, autocast or gradient for a weight. Afterwards all is as it was."""
    modes = {each: each.training for each in model.modules()}
    trained = {each: each.requires_grad for each in model.parameters()}
    try:
        model.eval().requires_grad_(False)
        with torch.autocast(next(iter(trained)).device.type, enabled=False):
            yield
    finally:
        for module, mode in modes.items():
            module.training = mode
        for parameter, flag in trained.items():
            parameter.requires_grad_(flag)


class Samples:
    """Noise e in a tensor with the gradient g costs the loss about Σ g²e², by Fisher's estimate."""

    def __init__(
        self, decoder: Decoder, windows: list[Tensor], for_weights: bool, bar: Any
    ) -> None:
        #: For each norm, and each `output`: some inputs, each scaled by the size of its gradient.
        self.inputs: dict[nn.Module, Tensor] = {}
        #: For each layer that writes: some gradients, each scaled by the size of its input.
        self.slopes: dict[nn.Module, Tensor] = {}
        #: For each layer that reads: the mean square of each output's gradient.
        self.powers: dict[nn.Module, Any] = defaultdict(float)
        self._parts: dict[tuple[int, nn.Module], list[Tensor]] = defaultdict(list)
        sites = len(decoder.blocks) * (6 if for_weights else 3) * decoder.table.shape[1]
        self._tokens = sum(map(len, windows))
        self._stride = -(-self._tokens * sites // MOST_KEPT)
        with ExitStack() as stack, torch.enable_grad():
            for block in decoder.blocks:
                readers = *block.attention.layers, *block.mlp.layers, block.output
                watched: list[tuple[Any, Any]] = [(block.output, self._taken)]
                watched += [(each.norm, self._normalised) for each in (block.attention, block.mlp)]
                if for_weights:
                    watched += [(each, self._read) for each in readers]
                    watched += [
                        (each, self._written) for each in (block.values, block.output, block.down)
                    ]
                for module, note in watched:
                    stack.enter_context(module.register_forward_hook(partial(_on_gradient, note)))
            for self._turn, window in enumerate(bar(windows, "Sampling")):
                ids = window.to(decoder.table.device, copy=True)
                start = decoder.table[ids][None].clone().requires_grad_()
                logits = decoder.model(inputs_embeds=start, use_cache=False).logits[0].float()
                loss = nn.functional.cross_entropy(
                    logits[:-1], ids[1:].to(logits.device), reduction="sum"
                )
                if not torch.autograd.grad(loss, start)[0].isfinite().all():
                    raise ValueError(
                        "model's gradients are not finite. Load it in bfloat16 or float32."
                    )
        while self._parts:
            (kind, module), parts = self._parts.popitem()
            (self.inputs, self.slopes)[kind][module] = torch.cat(parts)

    def _keep(self, kind: int, module: nn.Module, rows: Tensor, others: Tensor) -> None:
        sized = rows * others.square().mean(1, keepdim=True).sqrt()
        kept = sized[self._turn % min(self._stride, len(sized)) :: self._stride]
        self._parts[kind, module].append(kept.bfloat16())

    def _normalised(self, norm: Any, inputs: Tensor, slopes: Tensor) -> None:
        unit = nn.functional.rms_norm(inputs, inputs.shape[1:], eps=norm.variance_epsilon)
        self._keep(0, norm, unit, slopes * norm.weight)

    def _taken(self, layer: Any, inputs: Tensor, slopes: Tensor) -> None:
        self._keep(0, layer, inputs, slopes @ layer.weight.float())

    def _read(self, layer: nn.Module, _: Tensor, slopes: Tensor) -> None:
        self.powers[layer] += slopes.square().sum(0) / self._tokens

    def _written(self, layer: nn.Module, inputs: Tensor, slopes: Tensor) -> None:
        self._keep(1, layer, slopes, inputs)


def _on_gradient(note: Any, module: nn.Module, inputs: tuple[Tensor], output: Tensor) -> None:
    taken = inputs[0].detach()[0]
    output.register_hook(lambda slopes: note(module, taken.float(), slopes[0].float()))

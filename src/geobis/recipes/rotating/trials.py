"""Trying a change of basis before it is kept: unrounded, and then under a quantiser."""

import copy
import gc
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from geobis.recipes.rotating.decoders import Decoder, decoder_of
from geobis.recipes.rotating.folding import Bases, as_if_folded, fold_
from geobis.recipes.rotating.objectives import Formats
from geobis.recipes.rotating.online import transform_

#: Quantises a model in place.
Quantiser = Callable[[Any], object]
UNTOUCHED = Bases(None, {}, {})
# In float32, folded logits may differ by this share of their spread.
DIFFERENCE = 1e-3


@torch.no_grad()
def check_outputs(decoder: Decoder, bases: Bases, window: Tensor) -> None:
    """A `ValueError` unless the logits stay. Any model runs in float32 for it, layer by layer."""

    def logits(ids: Tensor, bases: Bases) -> Tensor:
        with as_if_folded(decoder, bases):
            found = _logits(decoder.model, ids)
        return found - found.mean(-1, keepdim=True)

    # Rounding may send a token to another expert, but hardly in two pieces of text.
    for ids in window[:64].split(32):
        before = logits(ids, UNTOUCHED)
        difference = float((logits(ids, bases) - before).norm() / before.norm().clamp(min=1e-30))
        if difference <= DIFFERENCE:
            return
    raise ValueError(
        f"model's logits would change by {difference:.1%}, so it is left as it was. It holds a "
        "NaN, or a hook or a layer treats the stream's coordinates unequally. Remove any hook, or "
        f"see whether model_type={decoder.model.config.model_type!r} is among those in the guide."
    )


def _logits(model: Any, ids: Tensor) -> Tensor:
    ids = ids[None].to(model.get_input_embeddings().weight.device)
    return model(input_ids=ids, use_cache=False).logits[0].float()


def simulated(decoder: Decoder, formats: Formats) -> Quantiser:
    """Rounds the blocks' layers of a copy to the nearest level. A router is spared, as is usual."""
    paths = {module: path for path, module in decoder.model.named_modules()}
    names: dict[str, list[str]] = {}
    for branch in decoder.branches:
        for layer in branch.readers + branch.writers:
            if layer.weight.ndim == 3 or isinstance(layer.module, nn.Linear):
                names.setdefault(paths[layer.module], []).append(layer.name)

    def quantise(model: nn.Module) -> None:
        for path, own in names.items():
            module = model.get_submodule(path)
            for weight in map(module.get_parameter, own):
                weight.data = formats.weights.rounded(weight.data)
            if formats.activations:
                module.register_forward_pre_hook(round_inputs)

    def round_inputs(_: nn.Module, inputs: tuple[Any, ...]) -> tuple[Any, ...]:
        assert formats.activations
        return formats.activations.rounded(inputs[0]), *inputs[1:]

    return quantise


class Score(NamedTuple):
    #: From the original model's predictions, in nats for each token.
    divergence: float
    perplexity: float


class Trials:
    """Held-out text, and the original model's predictions for it."""

    def __init__(self, decoder: Decoder, windows: list[Tensor], online: Any) -> None:
        """`online` is a transform that each changed model gets too, or None."""
        self.decoder = decoder
        self._windows = windows
        self._online = online
        self._exact = [self._predictions(decoder.model, ids).half().cpu() for ids in windows]
        self.unquantised = self._score(decoder.model)

    def run(self, bases: Bases, quantiser: Quantiser) -> Score:
        """On a copy of the model."""
        # An earlier quantised copy may hold cycles of references.
        gc.collect()
        model = copy.deepcopy(self.decoder.model)
        if bases is not UNTOUCHED:
            fold_(decoder_of(model), bases)
            if self._online:
                transform_(model, self._online)
        quantiser(model)
        return self._score(model)

    @torch.no_grad()
    def _predictions(self, model: Any, ids: Tensor) -> Tensor:
        return _logits(model, ids[:-1]).log_softmax(-1)

    def _score(self, model: Any) -> Score:
        divergence = loss = 0.0
        for ids, stored in zip(self._windows, self._exact, strict=True):
            found = self._predictions(model, ids)
            exact = stored.to(found).log_softmax(-1)
            divergence += float(
                nn.functional.kl_div(found, exact, reduction="sum", log_target=True)
            )
            loss += float(nn.functional.nll_loss(found, ids[1:].to(found.device), reduction="sum"))
        tokens = sum(len(ids) - 1 for ids in self._windows)
        if not math.isfinite(divergence):
            return Score(math.inf, math.inf)
        return Score(divergence / tokens, math.exp(min(loss / tokens, 700)))

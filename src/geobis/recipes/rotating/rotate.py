"""`rotate_model`: sample, learn, check, and only then fold."""

import math
from collections.abc import Iterable
from functools import partial
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from geobis.optim.options import check_integer, is_on
from geobis.recipes.muon import Muon
from geobis.recipes.rotating.decoders import (
    Decoder,
    Rotations,
    as_if_folded,
    decoder_of,
    fold_,
    turned_heads,
)
from geobis.recipes.rotating.hadamard import hadamard
from geobis.recipes.rotating.objectives import (
    ROWS,
    Directions,
    Draws,
    Objective,
    Reader,
    Turn,
    Writer,
    of_activations,
    of_weights,
)
from geobis.recipes.rotating.rounding import Format
from geobis.recipes.rotating.samples import Samples, evaluating, windows_of

Model = TypeVar("Model", bound=nn.Module)
RATE = 0.05
MOMENTUM = 0.9
# A head's rotation is small, and gets this share of the steps.
HEADS_SHARE = 0.02
# Rotations for weights are tried on this many tokens.
TRIED_TOKENS = 768
# Folded logits may differ by this share of their spread, or by this many units of their rounding.
DIFFERENCE = 1e-3
ROUNDINGS = 24


@torch.inference_mode(False)
def rotate_model(
    model: Model,
    batches: Iterable[Any],
    steps: int = 3000,
    *,
    bits: int = 4,
    group_size: int | None = None,
    weight_only: bool = False,
    seed: int = 0,
    progress: bool = True,
) -> Model:
    """Make a language model easier to quantise, in place, with the same outputs, and return it.

    It learns a rotation of the residual stream, and one of each head's values, and folds them into
    the weights, along with the norms' scales. The result is a plain model, for any quantiser. Tied
    embeddings are untied, which adds a copy of the table.

    Args:
        model: A Hugging Face Llama, Mistral, Qwen2 or Qwen3 `ForCausalLM`, not yet quantised.
        batches: Tensors of token ids, or a tokenizer's outputs. Up to 8192 tokens are used.
        steps: Of the stream's rotation. With 0 the rotations are random Hadamard matrices.
        bits: The quantiser's. The best rotation hardly depends on it.
        group_size: How many neighbouring entries share a scale. By default a whole row does.
        weight_only: Only weights will be quantised, and no activations. The norms then get new
            scales, which even out the columns. A learnt rotation is kept only if it wins a trial
            with rounded weights, against an unrotated stream and Hadamard heads.
        seed: For the start and the draws.
        progress: Show progress bars.

    Raises:
        ValueError: If the model is of another kind, or its outputs would change. It is then as it
            was.
    """
    decoder = decoder_of(model)
    for name, value, least in (("steps", steps, 0), ("bits", bits, 2), ("seed", seed, 0)):
        check_integer(name, value, least)
    check_integer("group_size", 2 if group_size is None else group_size, 2)
    weight_only = is_on({"weight_only": weight_only}, "weight_only")
    windows = windows_of(batches, len(decoder.table))
    # It comes with transformers.
    from tqdm.auto import tqdm

    bar = partial(tqdm, disable=not progress)
    with evaluating(model):
        rotations = _random(decoder, seed)
        # Before the long work, and then for what it has found.
        _check(decoder, rotations, windows[0])
        if steps:
            samples = Samples(decoder, windows, weight_only, bar)
            prepare = _for_weights if weight_only else _for_activations
            draws = Draws(seed)
            form = Format(bits, group_size)
            stream, heads, readers = prepare(decoder, samples, form, draws)
            descend = partial(_descend, device=decoder.table.device, seed=seed)
            turned = descend(rotations.stream, stream, bar(range(steps), "The stream"))
            few = range(math.ceil(HEADS_SHARE * steps))
            starts = bar(rotations.values, "The heads")
            values = torch.stack([descend(*each, few) for each in zip(starts, heads, strict=True)])
            start = rotations
            rotations = Rotations(turned, values, {})
            if weight_only:
                options = [
                    Rotations(each, own, _factors(each, readers, draws))
                    for each in (turned, torch.eye(len(turned)).to(turned))
                    for own in (values, start.values)
                ]
                rotations = _least_harmed(decoder, bar(options, "Trials"), form, windows)
            _check(decoder, rotations, windows[0])
    fold_(decoder, rotations)
    return model


def _random(decoder: Decoder, seed: int) -> Rotations:
    make = partial(hadamard, dtype=torch.float64)
    blocks = len(decoder.blocks)
    heads = [make(decoder.head_size, seed + at) for at in range(blocks * decoder.value_heads)]
    values = torch.stack(heads).unflatten(0, (blocks, -1))
    return Rotations(make(decoder.table.shape[1], seed), values, {})


@torch.no_grad()
def _check(decoder: Decoder, rotations: Rotations, window: Tensor) -> None:
    def logits() -> Tensor:
        ids = window[None, :32].to(decoder.table.device)
        found = decoder.model(ids, use_cache=False).logits.float()
        return found - found.mean(-1, keepdim=True)

    before = logits()
    with as_if_folded(decoder, rotations):
        difference = float((logits() - before).norm() / before.norm().clamp(min=1e-30))
    if not difference <= max(DIFFERENCE, ROUNDINGS * torch.finfo(decoder.table.dtype).eps):
        raise ValueError(
            f"model's logits would change by {difference:.1%}, so it is left as it was. It holds a "
            "NaN, or a hook or a changed layer treats the stream's coordinates unequally. Load it "
            "anew, in float32 or bfloat16."
        )


def _factors(stream: Tensor, readers: dict[Any, Reader], draws: Draws) -> dict[Any, Tensor]:
    turn = _turn(stream.float())
    return {norm: each.balance(turn, draws, 8 * ROWS)[2] for norm, each in readers.items()}


@torch.no_grad()
def _least_harmed(
    decoder: Decoder, options: Iterable[Rotations], form: Format, windows: list[Tensor]
) -> Rotations:
    """The one under which rounded weights change the predictions least.

    The objective is only an estimate, and a trained stream's own axes can suit its weights best.
    """
    ids = torch.cat(windows)[None, :TRIED_TOKENS].to(decoder.table.device)

    def predictions() -> Tensor:
        return decoder.model(ids, use_cache=False).logits.float().log_softmax(-1)

    def harm(rotations: Rotations) -> float:
        with as_if_folded(decoder, rotations, form):
            return -float(predictions().mul_(exact).sum())

    exact = predictions().exp_()
    return min(options, key=harm)


def _descend(
    start: Tensor, objective: Objective, steps: Any, device: torch.device, seed: int
) -> Tensor:
    """The rotation, or the heads' rotations, after Muon's steps at a rate that falls to zero."""
    rotation = nn.Parameter(start.to(torch.float32).to(device))
    optimizer = Muon([rotation], RATE, MOMENTUM, shape=rotation.shape, seed=seed)
    for step in steps:
        optimizer.param_groups[0]["lr"] = RATE * (1 - step / len(steps))
        with torch.enable_grad():
            (rotation.grad,) = torch.autograd.grad(error := objective(_turn(rotation)), rotation)
        optimizer.step()
        if step % 50 == 0 and hasattr(steps, "set_postfix"):
            steps.set_postfix(error=error.item(), refresh=False)
    # One Newton–Schulz step, since the drift would reach the logits.
    found = rotation.detach().cpu().double()
    return 1.5 * found - 0.5 * found @ (found.mT @ found)


def _turn(rotation: Tensor) -> Turn:
    if rotation.ndim == 2:
        return lambda rows: rows @ rotation.to(rows.device)
    return lambda rows: turned_heads(rows, rotation.to(rows.device))


def _for_activations(
    decoder: Decoder, samples: Samples, form: Format, draws: Draws
) -> tuple[Objective, list[Objective], dict[Any, Reader]]:
    norms = [each.norm for block in decoder.blocks for each in (block.attention, block.mlp)]
    stream = torch.cat([samples.inputs.pop(norm).to(decoder.table.device) for norm in norms])
    heads = (Directions(samples.inputs[block.output], draws) for block in decoder.blocks)
    objectives = [of_activations(each, form, ROWS) for each in heads]
    return of_activations(Directions(stream, draws), form, 4 * ROWS), objectives, {}


def _for_weights(
    decoder: Decoder, samples: Samples, form: Format, draws: Draws
) -> tuple[Objective, list[Objective], dict[Any, Reader]]:
    def reader(site: Any, layers: list[Any], scales: Tensor | None) -> Reader:
        weights = [each.weight for each in layers]
        powers = [samples.powers[each] for each in layers]
        return Reader(weights, powers, scales, Directions(samples.inputs[site], draws))

    def writer(layer: Any) -> Writer:
        return Writer(layer.weight, Directions(samples.slopes[layer], draws))

    readers = {}
    writers = list[Writer]()
    heads = []
    for block in decoder.blocks:
        for norm, layers in (block.attention, block.mlp):
            readers[norm] = reader(norm, layers, norm.weight)
        writers += writer(block.output), writer(block.down)
        own = [reader(block.output, [block.output], None)], [writer(block.values)]
        heads.append(of_weights(*own, form, draws))
    return of_weights(list(readers.values()), writers, form, draws), heads, readers

"""`rotate_model`: sample, learn some candidates, try them, and only then change the model."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, TypeVar

import torch
from torch import nn

from geobis.optim.options import check_integer, is_on
from geobis.recipes.rotating.contest import Contest, table_of
from geobis.recipes.rotating.decoders import decoder_of
from geobis.recipes.rotating.folding import fold_
from geobis.recipes.rotating.learning import Learner, random_bases
from geobis.recipes.rotating.objectives import Formats
from geobis.recipes.rotating.online import transform_, transform_config
from geobis.recipes.rotating.rounding import Format
from geobis.recipes.rotating.samples import Samples
from geobis.recipes.rotating.trials import (
    UNTOUCHED,
    Quantiser,
    Trials,
    check_outputs,
)
from geobis.recipes.rotating.windows import windows_of

Model = TypeVar("Model", bound=nn.Module)


@torch.inference_mode(False)
def rotate_model(
    model: Model,
    batches: Iterable[Any],
    steps: int = 1000,
    *,
    quantiser: Quantiser | None = None,
    bits: int = 4,
    group_size: int | None = None,
    weight_only: bool = False,
    activation_bits: int = 4,
    activation_group_size: int | None = None,
    down_hadamard: int | None = None,
    seed: int = 0,
    progress: bool = True,
) -> Model:
    """Make a language model easier to quantise, in place, with the same outputs, and return it.

    It learns a few candidates: new scales for the norms and the MLPs' units, a new basis for each
    head's values, and a rotation of the residual stream. It quantises a copy of each, and of the
    untouched model, and keeps the one whose predictions on held-out text change least. The figures
    are printed, and kept in the dictionary `model.rotation_report`.

    Args:
        model: A Hugging Face language model with its head, not yet quantised.
        batches: Tensors of token ids, or a tokenizer's outputs. About 6000 tokens are used.
        steps: Of the stream's rotation. With 0 nothing is learnt, and the rotations are random
            Hadamard matrices.
        quantiser: A function that quantises a model in place, as you will. It runs on copies.
            Without one, rounding is simulated, and a candidate is dropped if it does worse than the
            untouched model when only the weights are rounded, to 4 bits or fewer.
        bits: Of the weights.
        group_size: How many neighbouring weights share a scale. By default a whole row does.
        weight_only: Only weights will be quantised, and no activations.
        activation_bits: Of the layers' inputs.
        activation_group_size: How many of those share a scale. By default a whole token's do.
        down_hadamard: Also rotate the down layers' inputs, in blocks of this size, such as 128.
            This needs `compressed-tensors`, and a loader that applies its transforms, as vLLM does.
        seed: For the start and the draws.
        progress: Show progress bars, and print the figures.

    Raises:
        ValueError: If the model is of another kind, or its outputs would change. It is then as it
            was, as it is after an error in `quantiser`.
    """
    decoder = decoder_of(model)
    check_integer("steps", steps, 0)
    check_integer("seed", seed, 0)
    weights = _format("", bits, group_size)
    activations = _format("activation_", activation_bits, activation_group_size)
    weight_only = is_on({"weight_only": weight_only}, "weight_only")
    formats = Formats(weights, None if weight_only else activations)
    if not (quantiser is None or callable(quantiser)):
        raise ValueError(f"quantiser={quantiser!r} is no function. Give one that takes the model.")
    online = None if down_hadamard is None else transform_config(decoder, down_hadamard)
    windows, held_out = windows_of(batches, len(decoder.table.weight))
    # It comes with transformers.
    from tqdm.auto import tqdm

    bar = partial(tqdm, disable=not progress)
    report = None
    with _evaluating(model):
        chosen = random_bases(decoder, seed)
        # Before the long work, and again for what it has found.
        check_outputs(decoder, chosen, windows[0])
        if steps or quantiser:
            contest = Contest(Trials(decoder, held_out, online), quantiser, formats)
            candidates = {}
            if steps:
                learner = Learner(decoder, Samples(decoder, windows, seed, bar), steps, seed, bar)
                candidates = learner.candidates(chosen, formats, down_hadamard)
                # Its samples make room for the trials' copies.
                del learner
                chosen = chosen._replace(passages=candidates["scales for weights"].passages)
            if quantiser:
                # It suits GPTQ, which simulated rounding cannot show.
                candidates["Hadamard"] = chosen
            for name, bases in bar(candidates.items(), "Trials"):
                contest.enter(name, bases)
            chosen = contest.best
            report = contest.report()
            check_outputs(decoder, chosen, windows[0])
    if chosen is not UNTOUCHED:
        fold_(decoder, chosen)
        if online:
            transform_(model, online)
    if report:
        vars(model)["rotation_report"] = report
        if progress:
            tqdm.write(table_of(report))
    return model


def _format(prefix: str, bits: int, group_size: int | None) -> Format:
    check_integer(f"{prefix}bits", bits, 2)
    if group_size is not None:
        check_integer(f"{prefix}group_size", group_size, 2)
    return Format(bits, group_size)


@contextmanager
def _evaluating(model: nn.Module) -> Iterator[None]:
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

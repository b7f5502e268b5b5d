"""LoRA with orthonormal input factors, at a rate that is relative to each pretrained weight."""

import math
import warnings
from typing import Any

from torch import Tensor, nn

from geobis.optim.groups import about
from geobis.optim.options import check_integer, check_number
from geobis.recipes.lora.adapters import (
    adapters_of,
    plain_ones,
    read,
)
from geobis.recipes.lora.form import new_radius, orthonormalise
from geobis.recipes.lora.upkeep import Upkeep
from geobis.recipes.muon import Muon
from geobis.recipes.patterns import names_of

# The rate was tuned on runs of this length. Noise adds up as the root of the number of steps.
TUNED_STEPS = 40
TUNED_RATE = 0.01
# The input factor starts at random, so it has further to go than the weight has.
TURN = 10
# Decay takes this, over the number of steps, off the update at each step of the full rate.
FADE = 3
MOMENTUM = 0.8


def default_rate(steps: int) -> float:
    return TUNED_RATE * math.sqrt(TUNED_STEPS / max(steps, TUNED_STEPS))


def lora_optimizer(
    model: nn.Module,
    steps: int,
    lr: float | None = None,
    *,
    weight_decay: float | None = None,
    euclidean_lr: float = 1e-3,
) -> Muon:
    """An optimizer for a model with PEFT's LoRA layers, whose rate carries from model to model.

    LoRA adds B·A to a weight W. This makes the rows of each A orthogonal and equally long, at a
    length taken from W, and leaves the model's outputs as they were. A is then only rotated, and B
    takes AdamW. The adapter is saved, loaded and merged as any other. Let the rate fall to zero.
    An A that you draw anew in the run, as ReLoRA does, is given that form again at the next step.
    W may be quantised. An adapter that computes something else takes AdamW, with a warning.

    Args:
        model: The model, on its device, with its adapters loaded and any sharding done.
        steps: How many optimizer steps the run will take. It sets the default rate and decay.
        lr: About the largest relative change ‖ΔW‖/‖W‖ that B makes in a step, whatever the rank,
            `lora_alpha` and the weight's size. By default 0.01·√(40 / steps), and at most 0.01.
        weight_decay: AdamW's, for B alone, which draws the layer back to its pretrained weight.
            By default 3 / (lr · steps), counting at least 40 steps, or 0 unless every B starts
            at zero.
        euclidean_lr: AdamW's rate for any other trained parameter, such as a new head.

    Returns:
        A `Muon`, with a group of the A, one of the B, and one of the rest if there is any.

    Raises:
        ValueError: If there is no LoRA layer to train, or a pretrained weight has no size. The
            model is then unchanged.
    """
    if not isinstance(model, nn.Module):
        raise ValueError(f"model is a {type(model).__name__}. Give the torch.nn.Module itself.")
    check_integer("steps", steps, 1)
    lr = default_rate(steps) if lr is None else lr
    check_number("lr", lr)
    check_number("weight_decay", weight_decay or 0)
    check_number("euclidean_lr", euclidean_lr)
    names = names_of(model)
    found = adapters_of(model)
    if not found:
        raise ValueError(
            "model has no LoRA on a dense layer or a convolution whose two factors both train. "
            "Call peft.get_peft_model with a LoraConfig that targets one, or load the adapter with "
            "is_trainable=True."
        )
    adapters = plain_ones(model, found)
    radii = []
    for adapter in adapters:
        with about(names[adapter.down][0]):
            radii.append(new_radius(adapter))
    if others := {each.down for each in found} - {each.down for each in adapters}:
        warnings.warn(
            f"geobis: {min(names[down][0] for down in others)} and {len(others) - 1} other "
            "adapters are no plain B·A, or are tied to other weights. They take AdamW at "
            "euclidean_lr.",
            stacklevel=2,
        )
    ups = [adapter.up for adapter in adapters]
    if weight_decay is None:
        # Decay would wear away what a start such as PiSSA's, or an earlier run, has put there.
        fades = lr and not any(read(up).any() for up in ups)
        weight_decay = FADE / (lr * max(steps, TUNED_STEPS)) if fades else 0.0
    for adapter, radius in zip(adapters, radii, strict=True):
        if radius is not None:
            orthonormalise(adapter, radius)

    def group(parameters: list[Tensor], **options: Any) -> dict[str, Any]:
        return {"params": parameters, "names": [names[p][0] for p in parameters], **options}

    groups = [
        group(
            [adapter.down for adapter in adapters if len(adapter.down) == rank],
            shape=(rank, -1),
            radius="start",
            design="dense",
        )
        for rank in sorted({len(adapter.down) for adapter in adapters})
    ]
    if ups:
        groups.append(group(ups, manifold="euclidean", lr=lr, weight_decay=weight_decay))
    factors = {*ups, *(adapter.down for adapter in adapters)}
    if rest := [p for p in names if p.requires_grad and p not in factors]:
        groups.append(group(rest, manifold="euclidean"))
    optimizer = Muon(
        groups, TURN * lr, MOMENTUM, euclidean_lr=euclidean_lr, betas=(MOMENTUM, 0.999)
    )
    upkeep = Upkeep(model, adapters, optimizer, len(groups) - bool(rest and ups))
    optimizer.register_step_pre_hook(upkeep.before_step)
    optimizer.register_load_state_dict_post_hook(upkeep.after_loading)
    optimizer.register_step_post_hook(upkeep.after_step)
    return optimizer

"""LoRA with orthonormal input factors, at a rate that is relative to each pretrained weight."""

import math
import warnings
from typing import Any

import torch
from torch import Tensor, nn

from geobis.geometry.constraints import locate
from geobis.geometry.layout import Layout
from geobis.kernels.precision import full_precision
from geobis.optim.binding.groups import about
from geobis.optim.binding.options import check_integer, check_number
from geobis.recipes.layers import Adapter, adapters_of
from geobis.recipes.muon import Muon
from geobis.recipes.patterns import names_of

# The rate was tuned on runs of this length. Noise adds up as the root of the number of steps.
TUNED_STEPS, TUNED_RATE = 40, 0.01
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
        ValueError: If there is no LoRA layer to train, or a pretrained weight is quantised or has
            no size. The model is then unchanged.
    """
    if not isinstance(model, nn.Module):
        raise ValueError(f"model is a {type(model).__name__}. Give the torch.nn.Module itself.")
    check_integer("steps", steps, 1)
    lr = default_rate(steps) if lr is None else lr
    check_number("lr", lr)
    check_number("weight_decay", weight_decay or 0)
    check_number("euclidean_lr", euclidean_lr)
    names, adapters = names_of(model), adapters_of(model)
    if not adapters:
        raise ValueError(
            "model has no LoRA on a dense layer or a convolution whose two factors both train. "
            "Call peft.get_peft_model with a LoraConfig that targets one, or load the adapter with "
            "is_trainable=True."
        )
    radii = []
    for adapter in adapters:
        with about(names[adapter.down][0]):
            radii.append(_radius(adapter))
    ups = [adapter.up for adapter in adapters]
    if weight_decay is None:
        # Decay would wear away what a start such as PiSSA's, or an earlier run, has put there.
        fades = lr and not any(_read(up).any() for up in ups)
        weight_decay = FADE / (lr * max(steps, TUNED_STEPS)) if fades else 0.0
    for adapter, radius in zip(adapters, radii, strict=True):
        if radius is not None:
            _orthonormalise(adapter, radius)

    def group(parameters: list[Tensor], **options: Any) -> dict[str, Any]:
        return {"params": parameters, "names": [names[p][0] for p in parameters], **options}

    groups = [
        group(
            [adapter.down for adapter in adapters if len(adapter.down) == rank],
            shape=(rank, -1),
            radius="start",
        )
        for rank in sorted({len(adapter.down) for adapter in adapters})
    ]
    groups.append(group(ups, manifold="euclidean", lr=lr, weight_decay=weight_decay))
    factors = {*ups, *(adapter.down for adapter in adapters)}
    if rest := [p for p in names if p.requires_grad and p not in factors]:
        groups.append(group(rest, manifold="euclidean"))
    optimizer = Muon(
        groups, TURN * lr, MOMENTUM, euclidean_lr=euclidean_lr, betas=(MOMENTUM, 0.999)
    )
    optimizer.register_step_post_hook(_warn_if_idle)
    return optimizer


def _warn_if_idle(optimizer: torch.optim.Optimizer, *_: Any) -> None:
    # PEFT and FSDP2 replace parameters without a word, and the run then looks as if it trained.
    if all(p.grad is None for group in optimizer.param_groups for p in group["params"]):
        warnings.warn(
            "geobis: no parameter of lora_optimizer has a gradient, so this step trained nothing. "
            "Build it after sharding the model, and after loading or switching adapters. On the "
            "Trainer, a resume replaces half-precision adapters: leave them in float32.",
            RuntimeWarning,
            stacklevel=3,
        )


def _layout(tensor: Tensor) -> Layout:
    return Layout(1, len(tensor), tensor.numel() // len(tensor))


def _read(tensor: Tensor) -> Tensor:
    """A stack of the one whole matrix, even of a sharded or half-precision tensor."""
    return _layout(tensor).read(tensor)


@torch.no_grad()
def _radius(adapter: Adapter) -> float | None:
    """The length of A's rows at which a change of 1 in each entry of B is as large as W.

    None if the adapter has been trained in this form, so that a resumed run is left untouched.
    """
    down, up, weight, scaling = adapter
    options = {"manifold": "orthogonal", "shape": (len(down), -1), "radius": "start"}
    constraint = locate(down, options)
    if down.is_meta or weight.is_meta:
        raise ValueError("its layer is on the meta device. Load the weights first.")
    packed = weight.numel() * len(down) != len(up) * down.numel()
    if packed or weight.element_size() < 2:
        raise ValueError(
            "its pretrained weight is quantised, so its size cannot be read. Load the model in "
            "bfloat16, or give the adapter to torch.optim.AdamW."
        )
    inputs, outputs, size = _read(down), _read(up), _read(weight)
    # Unlike a norm, a sum is taken pairwise, and so holds on a large weight.
    size = size.square().sum().sqrt()
    if not (inputs.isfinite().all() and outputs.isfinite().all() and 0 < size < math.inf):
        raise ValueError(
            "its layer holds a NaN or an infinity, or a pretrained weight of zeros. Leave that "
            "layer out of target_modules."
        )
    if not inputs.any():
        raise ValueError("it is all zeros, and has no direction. Use init_lora_weights=True.")
    if not scaling > 0:
        raise ValueError(f"its layer scales it by {scaling}. Give lora_alpha a positive value.")
    if outputs.any() and constraint.holds(down):
        return None
    return float(size) / math.sqrt(up.numel()) / scaling


@torch.no_grad()
def _orthonormalise(adapter: Adapter, radius: float) -> None:
    """Write A as P·Q with Q orthonormal, and move P into B, which keeps the product."""
    down, up = adapter.down, adapter.up
    inputs, outputs = _read(down), _read(up)
    with full_precision():
        left, values, right = torch.linalg.svd(inputs.cpu().double(), full_matrices=False)
        moved = outputs @ (left * values[:, None] @ left.mT / radius).to(outputs)
    _layout(up).write(up, moved)
    _layout(down).write(down, (left @ right * radius).to(inputs))

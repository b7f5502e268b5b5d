"""The form in which an adapter is trained: A has orthogonal rows, of a length taken from W."""

import math

import torch

from geobis.constraints.constraint import locate
from geobis.kernels.precision import full_precision
from geobis.recipes.lora.adapters import Adapter, layout_of, pretrained_norm, read

# An A whose length is this near to ours was trained here, even if W was since rounded anew.
RESUMED = 0.05


@torch.no_grad()
def new_radius(adapter: Adapter) -> float | None:
    """The length of A's rows at which a change of 1 in each entry of B is as large as W.

    None if the adapter has that form already, so that a resumed run is left untouched.
    """
    down = adapter.down
    up = adapter.up
    scaling = adapter.scaling
    options = {"manifold": "orthogonal", "shape": (len(down), -1), "radius": "start"}
    constraint = locate(down, options)
    size = pretrained_norm(adapter)
    inputs, outputs = read(down), read(up)
    if not (inputs.isfinite().all() and outputs.isfinite().all() and 0 < size < math.inf):
        raise ValueError(
            "its layer holds a NaN or an infinity, or a pretrained weight of zeros. Leave that "
            "layer out of target_modules."
        )
    if not inputs.any():
        raise ValueError("it is all zeros, and has no direction. Use init_lora_weights=True.")
    if not scaling > 0:
        raise ValueError(f"its layer scales it by {scaling}. Give lora_alpha a positive value.")
    radius = size / math.sqrt(up.numel()) / scaling
    # Other starts have orthogonal rows too, but of another length.
    length = float(inputs.norm()) / math.sqrt(min(inputs.shape[1:]))
    fits = abs(length / radius - 1) < RESUMED and constraint.holds(down)
    return None if fits else radius


@torch.no_grad()
def orthonormalise(adapter: Adapter, radius: float) -> None:
    """Write A as P·Q with Q orthonormal, and move P into B, which keeps the product."""
    down, up = adapter.down, adapter.up
    inputs, outputs = read(down), read(up)
    with full_precision():
        left, values, right = torch.linalg.svd(inputs.cpu().double(), full_matrices=False)
        moved = outputs @ (left * values[:, None] @ left.mT / radius).to(outputs)
    layout_of(up).write(up, moved)
    layout_of(down).write(down, (left @ right * radius).to(inputs))

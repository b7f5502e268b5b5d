"""Finding PEFT's LoRA layers, and learning what they compute by running them."""

import math
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.func import functional_call

from geobis.kernels.matrices import is_wrapper
from geobis.layout import Layout, is_sharded

# So many inputs of random signs give a quantised weight's norm to about a percent.
SAMPLES = 256
_FACTORS = nn.Linear, nn.Conv1d, nn.Conv2d, nn.Conv3d


class Adapter(NamedTuple):
    """A LoRA layer. A plain one adds `scaling` · `up` · `down` to its pretrained weight."""

    layer: Any
    name: str
    down: Tensor
    up: Tensor

    @property
    def scaling(self) -> float:
        return self.layer.scaling[self.name]


def read(tensor: Tensor) -> Tensor:
    """A stack of the one whole matrix, even of a sharded or half-precision tensor."""
    return layout_of(tensor).read(tensor)


def layout_of(tensor: Tensor) -> Layout:
    """The tensor as one matrix."""
    return Layout(1, len(tensor), tensor.numel() // len(tensor))


def adapters_of(model: nn.Module) -> list[Adapter]:
    """Those of dense layers and ungrouped convolutions, where both factors train."""
    found = []
    layer: Any
    for layer in model.modules():
        # A wrapper forwards its module's attributes, but not its children.
        # AdaLoRA has bare parameters there, with a third factor between them.
        if not isinstance(dict(layer.named_children()).get("lora_A"), nn.ModuleDict):
            continue
        if getattr(layer.get_base_layer(), "groups", 1) > 1:
            continue
        for name in layer.lora_A:
            down, up = layer.lora_A[name].weight, layer.lora_B[name].weight
            if down.requires_grad and up.requires_grad:
                found.append(Adapter(layer, name, down, up))
    return found


def plain_ones(model: nn.Module, adapters: list[Adapter]) -> list[Adapter]:
    """Those whose outputs depend on the product B·A alone, and whose memory is their own."""

    def place(tensor: Tensor) -> int:
        return id(tensor) if is_wrapper(tensor) or tensor.is_meta else tensor.data_ptr()

    holders = Counter(place(p) for each in model.modules() for p in each.parameters(recurse=False))
    own = (each for each in adapters if holders[place(each.down)] == holders[place(each.up)] == 1)
    return [each for each in own if _is_plain(each)]


def _is_plain(adapter: Adapter) -> bool:
    layer, name, down, up = adapter
    factors = layer.lora_A[name], layer.lora_B[name]
    if not all(isinstance(each, _FACTORS) for each in factors) or len(down) != up.shape[1]:
        return False
    if hasattr(layer, "parameter_name") or isinstance(
        layer.get_base_layer(), nn.MultiheadAttention
    ):
        return False
    # DoRA only rescales the rows of the sum.
    if layer.use_dora.get(name):
        return True
    if any(is_sharded(each) or each.is_meta for each in layer.parameters()):
        return name not in getattr(layer, "lora_variant", ())
    try:
        return _adds_the_product(adapter)
    except (RuntimeError, TypeError, ValueError):
        # A layer that needs other inputs, as JetMoE's experts do.
        return False


@contextmanager
def _as_in_training(layer: nn.Module, like: Tensor) -> Iterator[None]:
    """But with no dropout, and with no trace in the modes or in the random state."""
    modes = {each: each.training for each in layer.modules()}
    kind = like.device.type
    try:
        for each in modes:
            each.training = not isinstance(each, nn.Dropout)
        with torch.random.fork_rng([] if kind == "cpu" else [like.device], device_type=kind):
            yield
    finally:
        for each, mode in modes.items():
            each.training = mode


def _signs(shape: Any, like: Tensor, seed: int) -> Tensor:
    generator = torch.Generator().manual_seed(seed)
    return (2 * torch.randint(2, shape, generator=generator, device="cpu") - 1).to(like)


def _inputs(adapter: Adapter, count: int) -> Tensor:
    """In the type that the pretrained layer takes."""
    base = adapter.layer.get_base_layer()
    down = adapter.down
    weight = getattr(base, "weight", down)
    kind = getattr(base, "compute_dtype", None) or (down if _is_packed(adapter) else weight).dtype
    spans = zip(getattr(base, "dilation", ()), down.shape[2:], strict=False)
    return _signs((count, down.shape[1], *(gap * size for gap, size in spans)), down, 0).to(kind)


@torch.no_grad()
def _adds_the_product(adapter: Adapter) -> bool:
    layer, name, down, up = adapter
    inputs = _inputs(adapter, 4)
    scaling = adapter.scaling
    first = _signs(down.shape, down, 1) / math.sqrt(down[0].numel())
    second = _signs(up.shape, up, 2) / math.sqrt(len(down)) / (scaling or 1)
    # A variant may keep statistics in buffers, which must not see this.
    buffers = {key: value.clone() for key, value in layer.named_buffers() if "lora" in key}

    def added(second: Tensor) -> tuple[Tensor, Tensor]:
        weights = {f"lora_A.{name}.weight": first, f"lora_B.{name}.weight": second}
        middle = functional_call(layer.lora_A[name], {"weight": first}, inputs.to(first))
        expected = functional_call(layer.lora_B[name], {"weight": second}, middle) * scaling
        return functional_call(layer, weights | buffers, inputs), expected

    with _as_in_training(layer, down):
        (found, expected), (without, offset) = added(second), added(0 * second)
    rounding = 4 * torch.finfo(found.dtype).eps * without.float().norm()
    error = ((found - without) - (expected - offset)).float().norm()
    # A NaN is for the caller to name.
    return not error > 0.02 * (expected - offset).float().norm() + rounding


def _is_packed(adapter: Adapter) -> bool:
    """Whether the pretrained weight is quantised, so that its entries cannot just be read."""
    weight = getattr(adapter.layer.get_base_layer(), "weight", None)
    if not isinstance(weight, Tensor) or (is_wrapper(weight) and not is_sharded(weight)):
        return True
    entries = len(adapter.up) * adapter.down.numel() // len(adapter.down)
    return weight.element_size() < 2 or weight.numel() != entries


@torch.no_grad()
def pretrained_norm(adapter: Adapter) -> float:
    """The weight's Frobenius norm. A quantised one's is that of its outputs, for any quantiser."""
    base = adapter.layer.get_base_layer()
    if adapter.down.is_meta or any(each.is_meta for each in base.parameters()):
        raise ValueError("its layer is on the meta device. Load the weights first.")
    if not _is_packed(adapter):
        # Unlike a norm, a sum is taken pairwise, and so holds on a large weight.
        return float(read(base.weight).square().sum().sqrt())
    inputs = _inputs(adapter, SAMPLES)
    try:
        with _as_in_training(base, adapter.down):
            outputs = (base(inputs).float() - base(-inputs).float()) / 2
    except RuntimeError as error:
        raise ValueError(
            f"its pretrained weight is quantised, and its layer does not run ({error}). Build the "
            "optimizer once the model is on its device."
        ) from error
    return float(outputs.square().sum().div(outputs.numel() // len(adapter.up)).sqrt())

"""Finding a model's output layers."""

import re
from collections import Counter

from torch import Tensor, nn

from geobis.recipes.automatic.structure import MOST_COLOURS, Layer, Structure, numberless, parent_of

_NAMES = re.compile(r"(^|\.)(lm_head|head|classifier|score|output_layer|qa_outputs)$")
_SIZES = ("num_labels", "num_classes", "vocab_size")
# The most matrices that a fused layer is taken to join.
MOST_PARTS = 6


def output_weights(structure: Structure) -> set[Tensor]:
    """The weights of the declared output layers, and of layers whose outputs nothing reads."""
    asked = (getattr(each, "get_output_embeddings", None) for each in structure.modules.values())
    declared = [ask() for ask in asked if ask is not None]
    layers = structure.layers
    found = {each.weight for each in layers if structure.modules[each.path] in declared}
    kinds = Counter(map(_kind, layers))
    read = Counter(_widths_read(structure))
    tables = {each.num_embeddings for each in _of_type(structure, nn.Embedding)}
    last = _last_in_order(structure)
    for layer in layers:
        # A layer that is repeated in each block is no output layer, nor is one inside an attention.
        repeated = kinds[_kind(layer)] > 1 and layer != last
        if repeated or _is_in_attention(structure, layer):
            continue
        others = read - Counter([layer.inputs])
        fits = layer.outputs in tables or _has_declared_size(structure, layer)
        unread = layer.outputs not in others and (fits or not _may_be_reshaped(layer, others))
        if unread or layer == last or _NAMES.search(layer.path):
            found.add(layer.weight)
    return found


def _kind(layer: Layer) -> object:
    return numberless(f"{layer.path}."), layer.inputs, layer.outputs


def _of_type(structure: Structure, kind: type) -> list:
    return [module for module in structure.modules.values() if isinstance(module, kind)]


def _widths_read(structure: Structure) -> list[int]:
    """The layers' input widths, and the widths of other parameters, such as a norm's scales."""
    paths = {layer.path for layer in structure.layers}
    widths = [layer.inputs for layer in structure.layers if not layer.reads_image]
    for held in structure.held:
        if held.path not in paths and "bias" not in held.attribute and held.parameter.ndim < 3:
            widths += held.parameter.shape[-1:]
    return widths


def _may_be_reshaped(layer: Layer, widths: Counter[int]) -> bool:
    """Whether another layer may read a part of this one's outputs, or its flattened features."""
    if any(layer.outputs / parts in widths for parts in range(2, MOST_PARTS + 1)):
        return True
    return (
        layer.convolves
        and layer.outputs > MOST_COLOURS
        and any(not width % layer.outputs for width in widths)
    )


def _has_declared_size(structure: Structure, layer: Layer) -> bool:
    return any(structure.declared(layer.path, size) == layer.outputs for size in _SIZES)


def _is_in_attention(structure: Structure, layer: Layer) -> bool:
    parent = parent_of(layer.path)
    words = f"{parent.rpartition('.')[2]} {type(structure.modules[parent]).__name__}"
    return bool(parent) and re.search("attention|attn", words.lower()) is not None


def _last_in_order(structure: Structure) -> Layer | None:
    """The last layer, if known. Only `nn.Sequential` surely runs modules in their defined order."""
    if not structure.layers:
        return None
    last = structure.layers[-1]
    holders = (structure.modules[path] for path in structure.enclosing(last.path)[1:])
    ordered = all(isinstance(each, nn.Sequential) for each in holders)
    return last if ordered and structure.held[-1].path == last.path else None

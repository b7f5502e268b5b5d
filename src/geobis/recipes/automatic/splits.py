"""Finding the matrices that a fused weight joins, such as queries, keys and values."""

import re

from geobis.recipes.automatic.outputs import MOST_PARTS
from geobis.recipes.automatic.structure import Held, Structure, parent_of

Split = int | tuple[int, ...] | None

# A matrix with a side shorter than this gains nothing from Muon.
THINNEST = 16
GATED = re.compile(r"(gate_up(_proj)?|w12|w13)(\.weight)?$")
_ATTENTION = re.compile(r"(qkv(_proj)?|c_attn|query_key_value)\.weight$|in_proj_weight$")
# The families that use this name interleave the three parts, head by head or group by group.
_INTERLEAVED = "query_key_value"


def split_of(structure: Structure, held: Held, outputs: int, inputs: int) -> Split:
    """The proportions in which a dense layer's outputs are cut, or None to leave it whole."""
    attends = _ATTENTION.search(held.name) is not None
    read = _width_read(structure, held, outputs, inputs) or inputs * attends
    if attends and _INTERLEAVED in held.name and not _has_one_key(structure, held, outputs - read):
        heads = heads_in(structure, held, outputs)
        return heads if heads and outputs // heads >= THINNEST else None
    if GATED.search(held.name):
        return None if outputs % 2 else 2
    if read < THINNEST or outputs <= inputs:
        return None
    keys, odd = divmod(outputs - read, 2)
    # A linear attention's queries are as wide as its keys, and the next layer reads its values.
    if attends and keys != read and keys == structure.declared(held.path, "key_dim"):
        return keys, keys, read
    # A cross-attention fuses keys and values alone, and has its queries in another layer.
    alone = attends and not hasattr(structure.modules[parent_of(held.path)], "q_attn")
    if alone and THINNEST <= keys < read and not odd:
        return read, keys, keys
    parts, rest = divmod(outputs, read)
    return parts if 2 <= parts <= MOST_PARTS and not rest else None


def heads_in(structure: Structure, held: Held, outputs: int) -> int | None:
    """How many heads an attention's layer writes, if the model declares their size."""
    size = _head_size(structure, held)
    return outputs // size if size and not outputs % size else None


def _head_size(structure: Structure, held: Held) -> int | None:
    return structure.declared(held.path, "head_dim", "head_size", "attention_head_size", "d_kv")


def _has_one_key(structure: Structure, held: Held, keys_and_values: int) -> bool:
    return keys_and_values / 2 == _head_size(structure, held)


def _width_read(structure: Structure, held: Held, outputs: int, inputs: int) -> int:
    """The input width of the nearest layer that maps back to this one's input width, or 0."""
    for path in structure.enclosing(held.path)[1:4]:
        dense = (each for each in structure.inside(path) if not each.convolves)
        others = [each for each in dense if each.weight is not held.parameter]
        widths = [each.inputs for each in others if each.outputs == inputs]
        if any(each.inputs == outputs for each in others):
            return outputs
        # Only a block maps back to its input. In a plain chain of layers, equal widths are a
        # coincidence.
        if widths and (path or len(others) == 1 or _ATTENTION.search(held.name)):
            return widths[0] if len(set(widths)) == 1 else 0
    return 0

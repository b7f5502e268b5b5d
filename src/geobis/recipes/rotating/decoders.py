"""Which weights of a Hugging Face decoder meet its residual stream, and folding rotations in."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from geobis.kernels import working_type
from geobis.kernels.matrices import is_wrapper
from geobis.kernels.precision import full_precision
from geobis.recipes.rotating.rounding import Format

FAMILIES = ("llama", "mistral", "qwen2", "qwen3")


class Reading(NamedTuple):
    """A normalisation of the stream, and the layers that take it."""

    norm: Any
    layers: list[nn.Linear]


class Block(NamedTuple):
    attention: Reading
    mlp: Reading
    values: nn.Linear
    output: nn.Linear
    down: nn.Linear


class Decoder(NamedTuple):
    model: Any
    blocks: list[Block]
    head_size: int

    @property
    def table(self) -> Tensor:
        return self.model.model.embed_tokens.weight

    @property
    def value_heads(self) -> int:
        return self.blocks[0].values.out_features // self.head_size


class Rotations(NamedTuple):
    """A row x of the stream becomes x·R, and likewise each head's values."""

    stream: Tensor
    #: For each block and each head of values.
    values: Tensor
    #: For some norms: what the columns that read it are multiplied by, and its scales divided by.
    factors: dict[nn.Module, Tensor]


def decoder_of(model: Any) -> Decoder:
    """Its parts, or a `ValueError` that names what does not fit."""
    family = getattr(getattr(model, "config", None), "model_type", None)
    if family not in FAMILIES or not hasattr(getattr(model, "model", None), "layers"):
        raise ValueError(
            f"model is a {type(model).__name__} of model_type={family!r}. Give a Hugging Face "
            f"ForCausalLM of the types {list(FAMILIES)}, with any adapter merged."
        )
    blocks = []
    linear = [getattr(model, "lm_head", None)]
    for layer in model.model.layers:
        own, mlp = layer.self_attn, layer.mlp
        attention = Reading(layer.input_layernorm, [own.q_proj, own.k_proj, own.v_proj])
        gated = Reading(layer.post_attention_layernorm, [mlp.gate_proj, mlp.up_proj])
        blocks.append(Block(attention, gated, own.v_proj, own.o_proj, mlp.down_proj))
        linear += *attention.layers, *gated.layers, own.o_proj, mlp.down_proj
    if others := {type(each).__name__ for each in linear} - {"Linear"}:
        raise ValueError(
            f"model is a {type(model).__name__} with a {min(others)} in place of a Linear. Give a "
            "ForCausalLM, with any adapter merged, and before it is quantised."
        )
    for name, each in model.named_parameters():
        if each.is_meta or is_wrapper(each) or each.element_size() < 2:
            raise ValueError(f"{name} is quantised, sharded or offloaded. Load the model whole.")
    return Decoder(model, blocks, model.model.layers[0].self_attn.head_dim)


def turned_heads(rows: Tensor, rotations: Tensor) -> Tensor:
    """Rows of heads side by side, each times its rotation. Neighbours may share one."""
    heads = rows.unflatten(-1, (rotations.shape[-3], -1, rotations.shape[-1]))
    return torch.einsum("...rhqa,...hab->...rhqb", heads, rotations).flatten(-3)


def _folds(decoder: Decoder, rotations: Rotations) -> Iterator[tuple[Any, str, Callable[..., Any]]]:
    """Each parameter that changes, and its new value from the old. A norm follows its layers."""
    inner = decoder.model.model
    stream = rotations.stream

    def reads(norm: Any, heads: Tensor | None) -> Callable[[Tensor], Tensor]:
        scales = norm.weight.data
        factors = 1 / rescales(norm)(norm.weight.data)

        def change(weight: Tensor) -> Tensor:
            weight = weight * scales.to(weight) @ stream.to(weight) * factors.to(weight)
            return weight if heads is None else turned_heads(weight.T, heads.to(weight)).T

        return change

    def rescales(norm: Any) -> Callable[[Tensor], Tensor]:
        # As the norm's own type will hold them.
        scales = 1 / rotations.factors.get(norm, torch.ones_like(norm.weight))
        return lambda like: scales.to(norm.weight).to(like.device, working_type(like.dtype))

    def writes(heads: Tensor | None, weight: Tensor) -> Tensor:
        weight = weight if heads is None else turned_heads(weight, heads.to(weight))
        return stream.to(weight).T @ weight

    def shifts(heads: Tensor, bias: Tensor) -> Tensor:
        return turned_heads(bias[None], heads.to(bias))[0]

    yield decoder.model.lm_head, "weight", reads(inner.norm, None)
    yield inner.embed_tokens, "weight", lambda table: table @ stream.to(table)
    yield inner.norm, "weight", torch.ones_like
    for block, heads in zip(decoder.blocks, rotations.values, strict=True):
        for norm, layers in (block.attention, block.mlp):
            for layer in layers:
                own = heads if layer is block.values else None
                yield layer, "weight", reads(norm, own)
            yield norm, "weight", rescales(norm)
        yield block.values, "bias", partial(shifts, heads)
        for layer, own in ((block.output, heads), (block.down, None)):
            yield layer, "weight", partial(writes, own)
            yield layer, "bias", partial(writes, None)


def _folded(old: Tensor, change: Callable[[Tensor], Tensor]) -> Tensor:
    with full_precision():
        new = change(old.data.to(working_type(old.dtype)))
    return new.to(old.dtype).contiguous()


@contextmanager
def as_if_folded(
    decoder: Decoder, rotations: Rotations, form: Format | None = None
) -> Iterator[None]:
    """Meanwhile, each layer runs with its folded weights, which are made only for that moment.

    With a `form`, the blocks' matrices are also rounded to it.
    """
    olds: dict[Tensor, Tensor] = {}

    def fold(weight: Tensor, change: Any, module: nn.Module, _: object) -> None:
        olds[weight], weight.data = weight.data, _folded(weight, change)
        inside = isinstance(module, nn.Linear) and module is not decoder.model.lm_head
        if form and inside and weight.ndim == 2:
            weight.data = form.rounded(weight.float()).to(weight.dtype)

    def restore(*_: object) -> None:
        while olds:
            weight, old = olds.popitem()
            weight.data = old

    with ExitStack() as stack:
        stack.callback(restore)
        for module, name, change in _folds(decoder, rotations):
            if (weight := getattr(module, name)) is not None:
                stack.enter_context(module.register_forward_pre_hook(partial(fold, weight, change)))
                stack.enter_context(module.register_forward_hook(restore))
        yield


def fold_(decoder: Decoder, rotations: Rotations) -> None:
    """Put the norms' scales and the rotations into the weights. A Ctrl-C waits for the end."""
    model = decoder.model
    with full_precision():
        if model.lm_head.weight is decoder.table:
            # The head takes the last norm's scales, and the table does not.
            model.lm_head.weight = nn.Parameter(decoder.table.data, decoder.table.requires_grad)
        model.config.tie_word_embeddings = False
        model.all_tied_weights_keys = {}
        for module, name, change in _folds(decoder, rotations):
            if (weight := getattr(module, name)) is not None:
                weight.data = _folded(weight, change)

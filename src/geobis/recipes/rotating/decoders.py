"""Which weights of a Hugging Face decoder read its residual stream, and which write to it."""

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from geobis.kernels.matrices import is_wrapper
from geobis.recipes.rotating.families import FAMILIES, PROJECTORS, SOURCES, WRITERS, Family


class Matrix(NamedTuple):
    """Where a layer's weight is, or a stack of experts' weights. Its rows are outputs."""

    module: Any
    name: str = "weight"

    @property
    def weight(self) -> Tensor:
        return getattr(self.module, self.name)


class Norm(NamedTuple):
    """A normalisation of the stream. It may have no weight, and it may have a bias."""

    module: Any
    offset: float

    @property
    def scales(self) -> Tensor | None:
        weight = getattr(self.module, "weight", None)
        return None if weight is None else weight.data.cpu().double() + self.offset


class Passage(NamedTuple):
    """Some outputs of one layer, which reach another linearly, and so may change their basis."""

    source: nn.Linear
    rows: Tensor
    target: nn.Linear
    #: Attention's values may mix within a head. An MLP's units have None: each is only scaled.
    head_size: int | None


class Branch(NamedTuple):
    """The attention or the MLP of a block."""

    module: nn.Module
    norm: Norm | None
    readers: list[Matrix]
    writers: list[Matrix]
    passage: Passage | None
    #: The down layer of an MLP that has no experts.
    down: nn.Linear | None


class Decoder(NamedTuple):
    model: Any
    family: Family
    table: nn.Embedding
    branches: list[Branch]
    final_norm: Norm
    head: nn.Linear
    projectors: list[Matrix]
    #: Whether all that meets the stream is known, and can undo a rotation.
    stream_turns: bool

    @property
    def is_tied(self) -> bool:
        return self.head.weight.data_ptr() == self.table.weight.data_ptr()


def decoder_of(model: Any) -> Decoder:
    """Its parts, or a `ValueError` that names what does not fit."""
    kind = getattr(getattr(model, "config", None), "model_type", None)
    try:
        _check_whole(model)
        return _parts(model)
    except AttributeError as error:
        raise ValueError(
            f"model is a {type(model).__name__} of model_type={kind!r}, and is not laid out as a "
            f"Llama or one of {list(FAMILIES)}: {error}. Give a Hugging Face language model with "
            "its head, as from AutoModelForCausalLM."
        ) from None


def _check_whole(model: nn.Module) -> None:
    if hasattr(model, "transform_config"):
        raise ValueError("model already has a transform, as from down_hadamard. Give the original.")
    for name, module in model.named_modules():
        if hasattr(module, "base_layer"):
            raise ValueError(f"model has an adapter at {name}. Call merge_and_unload() first.")
    for name, each in model.named_parameters():
        is_quantised = each.element_size() < 2 or name.endswith("weight_scale")
        if is_quantised or each.is_meta or is_wrapper(each):
            raise ValueError(f"{name} is quantised, sharded or offloaded. Load the model whole.")


def _parts(model: Any) -> Decoder:
    inner = model.get_decoder()
    family = FAMILIES.get(inner.config.model_type, Family())
    branches = []
    for block in inner.layers:
        attention = getattr(block, family.attention)
        branches.append(_branch(block, attention, family.attention_norm, family, inner.config))
        branches.append(_branch(block, block.mlp, family.mlp_norm, family, inner.config))
    table = inner.get_input_embeddings()
    head = model.lm_head
    _check_unshared(model, inner, {table, head})
    known = {*inner.parameters(), *head.parameters()}
    projector = PROJECTORS.get(model.config.model_type)
    projectors = [Matrix(model.get_submodule(projector))] if projector else []
    is_known = bool(projectors) or known.issuperset(model.parameters())
    final_norm = Norm(getattr(inner, family.final_norm), family.offset)
    turns = is_known and not family.ends_in_norms
    return Decoder(model, family, table, branches, final_norm, head, projectors, turns)


def _branch(block: Any, module: Any, norm_name: str | None, family: Family, config: Any) -> Branch:
    readers: list[Matrix] = []
    writers: list[Matrix] = []
    for path, weight in module.named_parameters(remove_duplicate=False):
        if weight.ndim < 2:
            continue
        owner, _, name = path.rpartition(".")
        writes = path.removesuffix(".weight").rpartition(".")[2] in WRITERS
        if weight.shape[-2 if writes else -1] != config.hidden_size:
            raise AttributeError(f"{path} neither reads the stream nor writes to it")
        (writers if writes else readers).append(Matrix(module.get_submodule(owner), name))
    if not (readers and writers):
        raise AttributeError(f"its {type(module).__name__} has none of {list(WRITERS)}")
    norm = Norm(getattr(block, norm_name), family.offset) if norm_name else None
    target = writers[0].module
    if len(writers) > 1 or not isinstance(target, nn.Linear):
        return Branch(module, norm, readers, writers, None, None)
    is_mlp = module is block.mlp
    passage = _passage(module, target, is_mlp, family, config)
    return Branch(module, norm, readers, writers, passage, target if is_mlp else None)


def _passage(
    module: Any, target: nn.Linear, is_mlp: bool, family: Family, config: Any
) -> Passage | None:
    source = next((getattr(module, name) for name in SOURCES if hasattr(module, name)), None)
    if source is None:
        return None
    rows = torch.arange(source.out_features, device=source.weight.device)
    if is_mlp:
        return Passage(source, rows[-target.in_features :], target, None)
    if getattr(config, "clip_qkv", None):
        return None
    heads = config.num_attention_heads
    size = target.in_features // heads
    if family.interleaves:
        return Passage(source, rows.view(heads, 3, size)[:, 2].flatten(), target, size)
    value_heads = getattr(config, "num_key_value_heads", None) or heads
    return Passage(source, rows[-value_heads * size :], target, size)


def _check_unshared(model: nn.Module, inner: nn.Module, ends: set[nn.Module]) -> None:
    """One weight cannot take two new values. Only the table and the head are parted."""
    changed = {each.data_ptr() for each in inner.parameters()}
    seen: dict[tuple[torch.device, int], tuple[str, nn.Module]] = {}
    for path, module in model.named_modules(remove_duplicate=False):
        for name, each in module.named_parameters(path, recurse=False):
            first, owner = seen.setdefault((each.device, each.data_ptr()), (name, module))
            if first != name and each.data_ptr() in changed and {owner, module} != ends:
                raise ValueError(
                    f"model shares {first} with {name}, and each would need a value of its own. "
                    "Give each layer a copy."
                )

"""What each parameter of a model is for, judged by its layer, its name and its shape alone."""

import re
from collections import Counter
from typing import Any, NamedTuple

from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from geobis.geometry.fixed_norm import FixedNorm
from geobis.geometry.layout import is_sharded
from geobis.kernels.matrices import is_wrapper
from geobis.recipes.layers import storage_of

# A matrix with a shorter side than this gains nothing from a sign.
THINNEST = 16
# A convolution of so few channels reads the image itself.
MOST_COLOURS = 4
_HEAD = re.compile(r"(^|\.)(lm_head|head|classifier|score|output_layer|qa_outputs)\.weight$")
_ATTENTION = re.compile(r"(qkv(_proj)?|c_attn)\.weight$|in_proj_weight$")
_GATED = re.compile(r"(gate_up(_proj)?|w12|w13)(\.weight)?$")


class Role(NamedTuple):
    """A word for what a parameter does. A matrix also has its inputs, and may have a view."""

    name: str
    inputs: int = 0
    #: The options `shape`, `split` and `dim`.
    view: dict[str, Any] | None = None


def roles_of(model: nn.Module) -> dict[Tensor, Role]:
    """The role of each parameter that could have a gradient."""
    found: dict[Tensor, list[Role]] = {}
    dense, modules = {}, dict(model.named_modules())
    routed = {path.rpartition(".")[0] for path in modules if path.endswith("experts")}
    for path, module in modules.items():
        for name, parameter in module.named_parameters(path, recurse=False):
            if is_lazy(parameter):
                raise ValueError(
                    f"{name} is lazy, and has no shape yet. Run one forward pass first."
                )
            if not (parameter.is_floating_point() or parameter.is_complex()):
                continue
            role = _role(module, name, parameter)
            parent, _, last = path.rpartition(".")
            routes = "router" in f"{last} {type(module).__name__}".lower()
            if parameter.ndim == 2 and (routes or (last == "gate" and parent in routed)):
                role = Role("router", parameter.shape[1])
            elif (
                role.name in ("hidden", "thin") and parameter.ndim == 2 and name.endswith("weight")
            ):
                dense[name] = parameter
            found.setdefault(parameter, []).append(role)
    roles = {parameter: _shared(claims) for parameter, claims in found.items()}
    if any(role.name == "tied" for role in roles.values()):
        # Positions are added to the tied table's rows, and would drown them at a higher rate.
        tables = (each for each, role in roles.items() if role.name == "embedding")
        roles |= {table: roles[table]._replace(name="beside tied") for table in tables}
    for head in _heads(modules, dense):
        if head in roles and roles[head].name != "tied":
            roles[head] = Role("head", roles[head].inputs)
    return roles


def _shared(claims: list[Role]) -> Role:
    """The role of a weight that several layers hold."""
    if all(claim == claims[0] for claim in claims):
        return claims[0]
    tied = any(claim.name == "embedding" for claim in claims)
    return Role("tied" if tied else "unknown", claims[0].inputs)


def _heads(modules: dict[str, Any], dense: dict[str, Tensor]) -> list[Tensor]:
    """The model's own word, or telling names, or else a last dense layer that is like no other."""
    asked = (getattr(each, "get_output_embeddings", lambda: None)() for each in modules.values())
    heads = [layer.weight for layer in asked if layer is not None and hasattr(layer, "weight")]
    heads += [weight for name, weight in dense.items() if _HEAD.search(name)]
    kinds = [(re.sub(r"\d+", "", name), weight.shape) for name, weight in dense.items()]
    if heads or not kinds or Counter(kinds)[kinds[-1]] > 1:
        return heads
    return [*dense.values()][-1:]


def _role(module: nn.Module, name: str, parameter: Tensor) -> Role:
    attribute, sizes = name.rpartition(".")[2], tuple(parameter.shape)
    storage = storage_of(module, attribute, parameter)
    if storage.factor:
        return Role("orthogonal", view={"shape": storage.matrices})
    if sum(size > 1 for size in sizes) < 2 and not (attribute == "weight" and len(sizes) == 2):
        return Role("vector")
    if storage.scales or "bias" in attribute or not parameter.numel():
        return Role("vector")
    inputs = parameter.numel() // sizes[0]
    if "lora_" in name:
        return Role("adapter", inputs)
    if isinstance(module, nn.Embedding | nn.EmbeddingBag):
        return Role("embedding", inputs)
    if parameter.dtype not in FixedNorm.dtypes or (
        is_wrapper(parameter) and not is_sharded(parameter)
    ):
        return Role("unknown", inputs)
    view: dict[str, Any] = {"shape": storage.matrices}
    transposed = storage.transposed
    if storage.filters:
        if module.in_channels <= MOST_COLOURS:  # type: ignore[operator]
            return Role("stem", inputs)
        outputs, transposed = sizes[0] // module.groups, False  # type: ignore[operator]
    elif len(sizes) == 3 and "expert" in f"{name} {type(module).__name__}".lower():
        transposed = _stores_inputs_first(module)
        outputs, inputs = sizes[:0:-1] if transposed else sizes[1:]
        view |= {"split": 2} if _GATED.search(name) and not transposed and not outputs % 2 else {}
    elif len(sizes) == 2 and (transposed or _is_dense(module, attribute)):
        outputs, inputs = sizes[::-1] if transposed else sizes
        if split := _parts(name, outputs, inputs):
            view |= {"split": split, "dim": -2 if transposed else None}
    else:
        return Role("unknown", inputs)
    return Role("hidden" if min(outputs, inputs) >= THINNEST else "thin", inputs, view)


def _is_dense(module: nn.Module, attribute: str) -> bool:
    if isinstance(module, nn.Linear):
        return attribute == "weight"
    known = isinstance(module, nn.MultiheadAttention | nn.RNNBase | nn.RNNCellBase)
    return (
        known
        and re.fullmatch(r"\w+_proj_weight|weight_\w\w(_l\d+(_reverse)?)?", attribute) is not None
    )


def _stores_inputs_first(experts: nn.Module) -> bool:
    """Whether stacked experts are (inputs, outputs), as their fused first layer's shape tells."""
    first, last = (getattr(experts, name, None) for name in ("gate_up_proj", "down_proj"))
    if not (isinstance(first, Tensor) and isinstance(last, Tensor)):
        return False
    return first.shape[1:] == (last.shape[2], 2 * last.shape[1])


def _parts(name: str, outputs: int, inputs: int) -> int | tuple[int, ...] | None:
    """The matrices that a fused weight joins."""
    if _GATED.search(name) and not outputs % 2:
        return 2
    if not _ATTENTION.search(name):
        return None
    if outputs >= 3 * inputs:
        return None if outputs % 3 else 3
    # Grouped queries have fewer keys and values.
    keys, odd = divmod(outputs - inputs, 2)
    return (inputs, keys, keys) if keys >= THINNEST and not odd else None

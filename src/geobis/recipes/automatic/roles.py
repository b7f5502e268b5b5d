"""What each parameter of a model is for. This never depends on a weight's values."""

import re
from typing import Any, NamedTuple

from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from geobis.kernels.matrices import is_wrapper
from geobis.layout import FLATTENED, is_flattened, is_sharded
from geobis.manifolds.fixed_norm import FixedNorm
from geobis.recipes.automatic.outputs import output_weights
from geobis.recipes.automatic.splits import GATED, THINNEST, split_of
from geobis.recipes.automatic.structure import MOST_COLOURS, Held, Structure, parent_of
from geobis.recipes.layers import storage_of

_POSITIONS = re.compile(r"(^|[._])(pos|positions?|positional|wpe)(_\w+)?(\.weight)?$")


class Role(NamedTuple):
    """A word for what a parameter does. For a matrix, also its input width and any view of it."""

    name: str
    inputs: int = 0
    #: The options `shape`, `split` and `dim`.
    view: dict[str, Any] | None = None


def roles_of(structure: Structure) -> dict[Tensor, Role]:
    """The role of each parameter that could have a gradient."""
    for held in structure.held:
        _check(held)
    found: dict[Tensor, list[Role]] = {}
    outputs = output_weights(structure)
    routed = {parent_of(path) for path in structure.modules if path.endswith("experts")}
    for held in structure.held:
        if held.parameter.is_floating_point() or held.parameter.is_complex():
            role = _role(structure, held)
            if _routes(held, routed):
                role = Role("router", held.parameter.shape[1])
            elif held.parameter in outputs and role.name in ("hidden", "thin"):
                role = Role("head", role.inputs)
            found.setdefault(held.parameter, []).append(role)
    roles = {parameter: _shared(claims) for parameter, claims in found.items()}
    if any(role.name == "tied" for role in roles.values()):
        # The other tables' rows are added to the tied table's. At an embedding's higher rate they
        # would drown those out.
        tables = (each for each, role in roles.items() if role.name == "embedding")
        roles |= {table: roles[table]._replace(name="positions") for table in tables}
    return roles


def as_hidden(held: Held) -> tuple[Role, int]:
    """The hidden role for any tensor of two axes or more, and each matrix's number of outputs."""
    parameter, _, module, attribute = held
    storage = storage_of(module, attribute, parameter)
    sizes = tuple(parameter.shape)
    view: dict[str, Any] = {"shape": storage.matrices}
    outputs = sizes[0]
    inputs = parameter.numel() // sizes[0]
    if storage.filters:
        outputs //= module.groups
    elif len(sizes) == 3:
        transposed = _stores_inputs_first(module)
        outputs, inputs = sizes[:0:-1] if transposed else sizes[1:]
        if GATED.search(held.name) and not transposed and not outputs % 2:
            view["split"] = 2
    elif len(sizes) > 3:
        view["shape"] = outputs, -1
    elif storage.transposed:
        outputs, inputs = inputs, outputs
    return Role("hidden", inputs, view), outputs


def with_split(role: Role, held: Held, split: Any) -> Role:
    """The role of a hidden matrix whose outputs are cut in this way."""
    across = split and storage_of(held.module, held.attribute, held.parameter).transposed
    return role._replace(view={**(role.view or {}), "split": split, "dim": -2 if across else None})


def _check(held: Held) -> None:
    if is_lazy(held.parameter):
        raise ValueError(f"{held.name} is lazy, and has no shape yet. Run one forward pass first.")
    if is_flattened(held.parameter):
        raise ValueError(f"{held.name}: {FLATTENED}")


def _routes(held: Held, routed: set[str]) -> bool:
    last = held.path.rpartition(".")[2]
    named = "router" in f"{last} {type(held.module).__name__}".lower()
    return held.parameter.ndim == 2 and (
        named or (last == "gate" and parent_of(held.path) in routed)
    )


def _shared(claims: list[Role]) -> Role:
    """The role of a weight that several layers hold."""
    if all(claim == claims[0] for claim in claims):
        return claims[0]
    tied = any(claim.name == "embedding" for claim in claims)
    return Role("tied" if tied else "unknown", claims[0].inputs)


def _role(structure: Structure, held: Held) -> Role:
    parameter, _, module, attribute = held
    storage = storage_of(module, attribute, parameter)
    sizes = tuple(parameter.shape)
    if storage.factor:
        return Role("orthogonal", view={"shape": storage.matrices})
    is_layer = storage.filters or (attribute == "weight" and len(sizes) == 2)
    if sum(size > 1 for size in sizes) < 2 and not is_layer:
        return Role("vector")
    if storage.scales or "bias" in attribute or not parameter.numel():
        return Role("vector")
    inputs = parameter.numel() // sizes[0]
    if "lora_" in held.name:
        return Role("adapter", inputs)
    is_table = isinstance(module, nn.Embedding | nn.EmbeddingBag)
    dense = len(sizes) == 2 and (storage.transposed or _is_dense(module, attribute))
    # An axis of length one is broadcast over the batch, so such a tensor is added to the
    # activations.
    added = _POSITIONS.search(held.name) or (1 in sizes[:2] and len(sizes) > 2)
    if added and not (dense or storage.filters):
        return Role("positions", sizes[-1])
    if is_table:
        return Role("embedding", inputs)
    if storage.filters and module.in_channels <= MOST_COLOURS:
        return Role("stem", inputs)
    experts = len(sizes) == 3 and "expert" in f"{held.name} {type(module).__name__}".lower()
    if not ((dense or storage.filters or experts) and _can_keep_a_norm(parameter)):
        return Role("unknown", inputs)
    role, outputs = as_hidden(held)
    if min(outputs, role.inputs) < THINNEST:
        return Role("thin", role.inputs)
    if dense and not isinstance(module, nn.RNNBase | nn.RNNCellBase):
        return with_split(role, held, split_of(structure, held, outputs, role.inputs))
    return role


def _can_keep_a_norm(parameter: Tensor) -> bool:
    """A frozen subclass of a tensor is most likely quantised for inference, and cannot be read."""
    readable = is_sharded(parameter) or not is_wrapper(parameter) or parameter.requires_grad
    return readable and parameter.dtype in FixedNorm.dtypes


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

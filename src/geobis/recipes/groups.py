"""Sorting a model's parameters into groups by name."""

import logging
import warnings
from collections import defaultdict
from collections.abc import Iterable
from typing import Any

from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from geobis.constraints.constraint import Constraint
from geobis.constraints.views import STACKED
from geobis.manifolds import MANIFOLDS
from geobis.optim.groups import about
from geobis.optim.options import constraint_of
from geobis.recipes.layers import Storage, storage_of
from geobis.recipes.patterns import Patterns, match, names_of
from geobis.recipes.starts import loss_in_projecting

_logger = logging.getLogger("geobis")

_VIEW_OPTIONS = ("shape", "split", "dim", "radius", "gain")
_OTHER_SIDE = {"input": "output", "output": "input"}
_OVERLAPPING = (
    "the filters will be orthonormal, but their windows overlap, so the convolution is not "
    "orthogonal. Its norm can reach the kernel's size, which voids a Lipschitz bound. Use "
    "geobis.nn.OrthogonalConv2d, or a stride equal to the kernel size"
)
_AS_ONE_MATRIX = (
    "the filters are orthonormal as one matrix, and each group of them will now be made so. To "
    'resume a run that took them as one, give its pattern the option {"shape": (out_channels, -1)}'
)
_SCALES = (
    "these are a normalisation layer's scales or shifts, which a constraint rescales and holds. If "
    "a pattern matched them by accident, narrow it, or name them in exclude"
)
_UNIT_FILTERS = (
    "each filter is rescaled to length 1, which changes the layer's outputs. To keep its norm, use "
    'fixed_norm, or the option {"radius": "start"}. If that is meant, give {"radius": 1}'
)
_KEPT_SCALE = (
    "the weight keeps its own scale, which its gain may have learnt, and does not start from "
    "radius. To start there, call geobis.project_ with that radius first"
)


def param_groups(
    model: nn.Module, *, exclude: str | Iterable[str] = (), **patterns: Patterns
) -> list[dict[str, Any]]:
    """Parameter groups that constrain the matching weights, and leave the rest Euclidean.

    A match that is on its manifold is left untouched. The others are projected in place, and their
    names logged at level INFO to the logger `"geobis"`. A weight that is plainly no fresh random
    one also gets a warning. Each group of a convolution is one matrix of flattened filters, and so
    is each gate of a GRU or LSTM. An embedding's padding row is not moved onto the sphere.
    The factors of the layers of `geobis.nn` are orthogonal with no pattern.

    Args:
        model: The model.
        exclude: Patterns whose matches stay Euclidean, whatever else they match.
        **patterns: For any manifold, such as `orthogonal`, `sphere`, `fixed_rank` or
            `euclidean`: shell-style patterns for the names in
            `model.named_parameters()`, or a dict from each pattern to its options. Where several
            patterns give a parameter one option, the last counts.

    Returns:
        The constrained groups, then the Euclidean ones. Parameters with equal options share one.

    Raises:
        ValueError: If a pattern matches nothing, or something unfit. The model is then unchanged.

    Examples:
        >>> groups = param_groups(nn.GRU(4, 8, bias=False), orthogonal=["weight_hh*"])
        >>> [(group["manifold"], group["names"], group.get("shape")) for group in groups]
        [('orthogonal', ['weight_hh_l0'], (3, 8, 8)), ('euclidean', ['weight_ih_l0'], None)]
        >>> groups = param_groups(nn.Linear(4, 8), euclidean={"bias": {"weight_decay": 0.0}})
        >>> [(group["names"], group.get("weight_decay")) for group in groups]
        [(['weight'], None), (['bias'], 0.0)]
    """
    if not isinstance(model, nn.Module):
        raise ValueError(f"model is a {type(model).__name__}. Give the torch.nn.Module itself.")
    names = names_of(model)
    chosen = match(names, patterns, exclude)
    storages = _storages(model)
    groups: list[tuple[dict[str, Any], list[Tensor]]] = []
    strays = []
    cautions = defaultdict(list)
    for parameter, (name, *_) in names.items():
        storage = storages[parameter]
        manifold, given = chosen.get(
            parameter, ("orthogonal" if storage.factor else "euclidean", {})
        )
        if storage.factor:
            _check_factor(name, manifold, given)
            # Nor may it inherit these from the optimizer.
            given = given | dict.fromkeys(_VIEW_OPTIONS)
        options = {"manifold": manifold, **given}
        if manifold != "euclidean":
            options |= _as_stored(parameter, name, options, storage)
            with about(name):
                start, found = _start(parameter, options, storage)
            for caution in found:
                cautions[caution].append(name)
            if start is not None:
                strays.append((parameter, manifold, start, storage.padding is not None))
            if manifold == "orthogonal" and storage.overlapping:
                cautions[_OVERLAPPING].append(name)
            if storage.scales and "shape" not in given:
                cautions[_SCALES].append(name)
            if manifold == "sphere" and storage.filters and start and "radius" not in given:
                cautions[_UNIT_FILTERS].append(name)
        held = next((held for others, held in groups if others == options), None)
        if held is None:
            groups.append((options, held := []))
        held.append(parameter)

    # First, since the user may have made warnings errors.
    for caution, listed in cautions.items():
        if caution is not None:
            more = f" and {len(listed) - 3} more" if len(listed) > 3 else ""
            warnings.warn(f"geobis: for {', '.join(listed[:3])}{more}, {caution}.", stacklevel=2)
    for parameter, manifold, start, padded in strays:
        start.project_(parameter, padded)
        _logger.info("Projected %s onto manifold %r.", names[parameter][0], manifold)
    groups.sort(key=lambda group: group[0]["manifold"] == "euclidean")
    return [{"params": held, "names": [names[p][0] for p in held], **each} for each, held in groups]


def _check_factor(name: str, manifold: str, options: dict[str, Any]) -> None:
    changes = [key for key in _VIEW_OPTIONS if options.get(key)]
    if manifold != "orthogonal" or changes:
        cause = f"the option {changes[0]}" if changes else f"manifold={manifold!r}"
        raise ValueError(
            f"{name} is a factor of an orthogonal convolution, which {cause} would spoil. Narrow "
            "the pattern that matches it. To freeze the layer, call requires_grad_(False) on it."
        )


def _start(
    parameter: Tensor, options: dict[str, Any], storage: Storage
) -> tuple[Constraint | None, list[str | None]]:
    """What to project the weight onto, if it is off its manifold, and what to warn of."""
    constraint = constraint_of(parameter, options)
    padded = storage.padding is not None
    if parameter.is_meta:
        return None, []
    start = constraint_of(parameter, {**options, "gain": False})
    if constraint.holds(parameter, padded):
        unused = start.radius != constraint.radius and options.get("radius") is not None
        return None, [_KEPT_SCALE] if unused and not start.holds(parameter, padded) else []
    cautions = [loss_in_projecting(parameter, options["manifold"], start, storage.padding)]
    grouped = options.get("shape") == storage.matrices != storage.rows
    if grouped and constraint_of(parameter, {**options, "shape": storage.rows}).holds(parameter):
        cautions.append(_AS_ONE_MATRIX)
    return start, cautions


def _storages(model: nn.Module) -> dict[Tensor, Storage]:
    """For each parameter, what the first module that has anything to tell of it says."""
    storages: dict[Tensor, Storage] = {}
    for module in model.modules():
        for attribute, parameter in module.named_parameters(recurse=False):
            if storages.get(parameter, Storage()) == Storage():
                storages[parameter] = storage_of(module, attribute, parameter)
    return storages


def _as_stored(
    parameter: Tensor, name: str, options: dict[str, Any], storage: Storage
) -> dict[str, Any]:
    """The options that follow from how the layer stores this weight."""
    if is_lazy(parameter):
        raise ValueError(f"{name} is lazy, and has no shape yet. Run one forward pass first.")
    found: dict[str, Any] = {}
    if storage.transposed and options.get("side") in _OTHER_SIDE:
        found["side"] = _OTHER_SIDE[options["side"]]
    manifold = MANIFOLDS[options["manifold"]]
    shape = options.get("shape")
    rowwise = manifold.rowwise and not manifold.flattens
    table = rowwise and not (isinstance(shape, tuple) and shape[-2:-1] == (1,))
    if storage.transposed and options.get("split") and options.get("dim") is None and not table:
        # The layer's outputs are what a fused weight joins.
        found["dim"] = -2
    if shape is not None:
        return found
    if shape := storage.rows if rowwise else storage.matrices:
        return found | {"shape": shape}
    if parameter.ndim > 2 + manifold.flattens:
        sizes = tuple(parameter.shape)
        stacked = f" {STACKED}" if rowwise and len(sizes) == 3 else ""
        raise ValueError(
            f"{name} has shape {sizes}, which could be one matrix or a batch. Give "
            f'{options["manifold"]}={{"{name}": {{"shape": {sizes}}}}} for a batch, or the '
            f"shape ({sizes[0]}, -1) for one matrix.{stacked}"
        )
    return found

"""Sorting a model's parameters into groups by name."""

import logging
import warnings
from collections import defaultdict
from collections.abc import Iterable
from typing import Any

from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from geobis.geometry.catalogue import GEOMETRIES
from geobis.geometry.constraints import is_on_manifold
from geobis.optim.grouping.layers import Storage, storage_of
from geobis.optim.grouping.patterns import Patterns, match, names_of
from geobis.optim.grouping.starts import loss_in_projecting, project_start_
from geobis.optim.plan.groups import about

_logger = logging.getLogger("geobis")

_OTHER_SIDE = {"input": "output", "output": "input"}
_OVERLAPPING = (
    "the filters will be orthonormal, but their windows overlap, so the convolution is not "
    "orthogonal. Its norm can reach the kernel's size, which voids a Lipschitz bound. Only a "
    "stride equal to the kernel size gives an orthogonal layer"
)
_AS_ONE_MATRIX = (
    "the filters are orthonormal as one matrix, and each group of them will now be made so. To "
    'resume a run that took them as one, give its pattern the option {"shape": (out_channels, -1)}'
)


def param_groups(
    model: nn.Module, *, exclude: str | Iterable[str] = (), **patterns: Patterns
) -> list[dict[str, Any]]:
    """Parameter groups that constrain the matching weights, and leave the rest Euclidean.

    A match that is on its manifold is left untouched. The others are projected in place, and their
    names logged at level INFO to the logger `"geobis"`. A weight that is plainly no fresh random
    one also gets a warning. Each group of a convolution is one matrix of flattened filters, and so
    is each gate of a GRU or LSTM. An embedding's padding row is not moved onto the sphere.

    Args:
        model: The model.
        exclude: Patterns whose matches stay Euclidean, whatever else they match.
        **patterns: For any of `orthogonal`, `grassmann`, `isospectral`, `sphere`, `lorentz`,
            `poincare` and `euclidean`: shell-style patterns for the names in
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
    chosen, storages = match(names, patterns, exclude), _storages(model)
    groups: list[tuple[dict[str, Any], list[Tensor]]] = []
    strays, cautions = [], defaultdict(list)
    for parameter, (name, *_) in names.items():
        manifold, given = chosen.get(parameter, ("euclidean", {}))
        options = {"manifold": manifold, **given}
        if manifold != "euclidean":
            storage = storages[parameter]
            options |= _as_stored(parameter, name, options, storage)
            view = parameter, manifold, options.get("shape")
            with about(name):
                padded = storage.padding is not None
                if not parameter.is_meta and not is_on_manifold(*view, padded):
                    cautions[loss_in_projecting(*view, storage.padding)].append(name)
                    split = view[2] == storage.matrices != storage.rows
                    if split and is_on_manifold(parameter, manifold, storage.rows):
                        cautions[_AS_ONE_MATRIX].append(name)
                    strays.append((*view, padded))
            if manifold == "orthogonal" and storage.overlapping:
                cautions[_OVERLAPPING].append(name)
        held = next((held for others, held in groups if others == options), None)
        if held is None:
            groups.append((options, held := []))
        held.append(parameter)

    # First, since the user may have made warnings errors.
    for caution, listed in cautions.items():
        if caution is not None:
            more = f" and {len(listed) - 3} more" if len(listed) > 3 else ""
            warnings.warn(f"geobis: for {', '.join(listed[:3])}{more}, {caution}.", stacklevel=2)
    for stray in strays:
        project_start_(*stray)
        _logger.info("Projected %s onto manifold %r.", names[stray[0]][0], stray[1])
    groups.sort(key=lambda group: group[0]["manifold"] == "euclidean")
    return [{"params": held, "names": [names[p][0] for p in held], **each} for each, held in groups]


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
    if options.get("shape") is not None:
        return found
    if shape := storage.rows if GEOMETRIES[options["manifold"]].rowwise else storage.matrices:
        return found | {"shape": shape}
    if parameter.ndim > 2:
        sizes = tuple(parameter.shape)
        raise ValueError(
            f"{name} has shape {sizes}, which could be one matrix or a batch. Give "
            f'{options["manifold"]}={{"{name}": {{"shape": {sizes}}}}} for a batch, as of stacked '
            f"experts, or the shape ({sizes[0]}, -1) for one matrix."
        )
    return found

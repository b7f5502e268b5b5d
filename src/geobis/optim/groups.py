"""Sorting a model's parameters into groups by name."""

import logging
from collections import defaultdict
from collections.abc import Iterable
from fnmatch import fnmatchcase
from typing import Any

from torch import Tensor, nn

from geobis.geometry.catalogue import GEOMETRIES
from geobis.geometry.constraints import is_on_manifold, project_
from geobis.optim.plan.groups import about
from geobis.optim.plan.options import suggestion

_logger = logging.getLogger("geobis")

_CONVOLUTIONS = nn.modules.conv._ConvNd
_GATES = {nn.GRU: 3, nn.GRUCell: 3, nn.LSTM: 4, nn.LSTMCell: 4}


def _shape(module: nn.Module, attribute: str, parameter: Tensor) -> tuple[int, ...] | None:
    """How this kind of layer holds its matrices."""
    if isinstance(module, _CONVOLUTIONS) and attribute == "weight":
        return parameter.shape[0], -1
    for kind, gates in _GATES.items():
        if isinstance(module, kind) and attribute.startswith(("weight_ih", "weight_hh")):
            return gates, parameter.shape[0] // gates, parameter.shape[1]
    return None


def _survey(model: nn.Module) -> tuple[dict[Tensor, list[str]], dict[Tensor, Any]]:
    """Every name of each parameter, since weights may be tied or wrapped, and its shape."""
    names: dict[Tensor, list[str]] = defaultdict(list)
    shapes: dict[Tensor, Any] = {}
    wrapped = isinstance(model, nn.parallel.DistributedDataParallel | nn.DataParallel)
    for name, parameter in model.named_parameters(remove_duplicate=False):
        path, _, attribute = name.rpartition(".")
        shapes.setdefault(parameter, _shape(model.get_submodule(path), attribute, parameter))
        # torch.compile and the data-parallel wrappers put their own names in front.
        bare = name.replace("_orig_mod.", "")
        names[parameter] += [bare.removeprefix("module.") if wrapped else bare, name]
    return names, shapes


def _match(names: dict[Tensor, list[str]], patterns: dict[str, Any]) -> dict[Tensor, str]:
    """The manifold of each parameter that a pattern matches."""
    manifolds: dict[Tensor, str] = {}
    for manifold, listed in patterns.items():
        if manifold not in GEOMETRIES:
            raise ValueError(
                f"{manifold} is not a manifold.{suggestion(manifold, GEOMETRIES)} Use one of "
                f"{list(GEOMETRIES)}, and give other options to the optimizer."
            )
        for pattern in [listed] if isinstance(listed, str) else listed:
            found = [p for p, known in names.items() if any(fnmatchcase(n, pattern) for n in known)]
            if not found:
                known = [aliases[0] for aliases in names.values()]
                raise ValueError(
                    f"The pattern {pattern!r} in {manifold} matches no parameter."
                    f"{suggestion(pattern, known, cutoff=0.4)} A pattern matches a whole name of "
                    f"model.named_parameters(), such as {known[:4]}, and * stands for anything."
                )
            for parameter in found:
                if manifolds.setdefault(parameter, manifold) != manifold:
                    raise ValueError(
                        f"{names[parameter][0]} matches both {manifolds[parameter]} and "
                        f"{manifold}. Narrow one of the patterns."
                    )
    return manifolds


def param_groups(model: nn.Module, **patterns: str | Iterable[str]) -> list[dict[str, Any]]:
    """Parameter groups that constrain the matching weights, and leave the rest Euclidean.

    A match that is on its manifold is left untouched. The others are projected in place, and their
    names logged at level INFO to the logger `"geobis"`. A convolution's weight is one matrix of
    flattened filters, and each gate of a GRU or LSTM is a matrix of its own.

    Args:
        model: The model.
        **patterns: For any of `orthogonal`, `grassmann`, `isospectral`, `sphere`, `lorentz` and
            `poincare`: shell-style patterns for the names in `model.named_parameters()`.

    Returns:
        The constrained groups, then one Euclidean group if any parameter is left.

    Raises:
        ValueError: If a pattern matches nothing, or something unfit. The model is then unchanged.

    Examples:
        >>> groups = param_groups(nn.GRU(4, 8, bias=False), orthogonal=["weight_hh*"])
        >>> [(group["manifold"], group["names"], group.get("shape")) for group in groups]
        [('orthogonal', ['weight_hh_l0'], (3, 8, 8)), ('euclidean', ['weight_ih_l0'], None)]
    """
    if not isinstance(model, nn.Module):
        raise ValueError(f"model is a {type(model).__name__}. Give the torch.nn.Module itself.")
    names, shapes = _survey(model)
    manifolds = _match(names, patterns)
    members, strays = defaultdict(list), []
    for parameter, (name, *_) in names.items():
        manifold = manifolds.get(parameter, "euclidean")
        shape = None if manifold == "euclidean" else shapes[parameter]
        members[manifold, shape].append(parameter)
        if parameter.ndim > 2 and shape is None and manifold != "euclidean":
            raise ValueError(
                f"{name} has shape {tuple(parameter.shape)}, which could be one matrix or a batch. "
                "Put it in a group of your own, with the option shape, after geobis.project_."
            )
        with about(name):
            if not parameter.is_meta and not is_on_manifold(parameter, manifold, shape):
                if not parameter.isfinite().all():
                    raise ValueError("it holds a NaN or an infinity. Initialise it first.")
                strays.append(parameter)
    for parameter in strays:
        project_(parameter, manifolds[parameter], shapes[parameter])
        _logger.info("Projected %s onto manifold %r.", names[parameter][0], manifolds[parameter])
    groups = [
        {"params": held, "names": [names[p][0] for p in held], "manifold": manifold}
        | ({"shape": shape} if shape else {})
        for (manifold, shape), held in members.items()
    ]
    return sorted(groups, key=lambda group: group["manifold"] == "euclidean")

"""Builds the library's optimizers, and the baselines, by name."""

import inspect
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

import geobis
from geobis.designs import slides_cell_size
from geobis.experiments.errors import InputError, require
from geobis.experiments.settings import Supervised
from geobis.experiments.supervised import peers
from geobis.experiments.supervised.models import Network

Options = dict[str, Any]
Builder = Callable[[Network, Supervised, Options], list[Optimizer]]

SAMPLING_KEYS = ("design", "budget", "cell_size", "blocks", "retraction", "statistics")
# The peers' step sizes, and Muon's, are far too large for the Adam beside them.
PEER_EUCLIDEAN_LR = 1e-3


def build_optimizers(model: Network, settings: Supervised, **options: Any) -> list[Optimizer]:
    """The optimizers that together train all of `model`, which a baseline may reparametrise.

    `options` go to the constructor of the first, which has the orthogonal weights.
    """
    builder, accepted = _BUILDERS[settings.optimizer]
    given = {key: getattr(settings, key) for key in ("momentum", *SAMPLING_KEYS)}
    given = {key: value for key, value in given.items() if value is not None and value is not False}
    if refused := [key for key in given if key not in accepted]:
        takers = ", ".join(name for name, (_, keys) in _BUILDERS.items() if refused[0] in keys)
        raise InputError(
            f"The optimizer '{settings.optimizer}' has no '{refused[0]}'. "
            f"Leave it out, or choose one of {takers}."
        )
    if given.get("cell_size") == "r*":
        given["cell_size"] = slides_cell_size(max(orthogonal_layers(model)[0].weight.shape))
    try:
        return builder(model, settings, given | (settings.options or {}) | options)
    except ValueError as error:
        raise InputError(str(error)) from error
    except (TypeError, RuntimeError) as error:
        if not settings.options:
            raise
        raise InputError(f"'options' do not fit '{settings.optimizer}': {error}") from error


def view_in(options: Options) -> Options:
    """Those options that say what a weight's constraint is, besides its manifold."""
    keys = list(inspect.signature(geobis.constraint_error).parameters)[2:]
    return {key: options[key] for key in keys if key in options}


def constraint_error(model: Network, settings: Supervised) -> float:
    """The largest over the constrained weights."""
    options: Options = settings.options or {}
    manifold = options.get("manifold", "orthogonal")
    view = view_in(options)
    weights = (layer.weight.detach() for layer in orthogonal_layers(model))
    return max(geobis.constraint_error(weight, manifold, **view) for weight in weights)


def orthogonal_layers(model: Network) -> list[Any]:
    return [model.get_submodule(name) for name in model.orthogonal]


def _groups(model: Network, settings: Supervised) -> list[dict[str, Any]]:
    constrained = [weight for layer in orthogonal_layers(model) for weight in _weights(layer)]
    taken = set(constrained)
    free = [parameter for parameter in model.parameters() if parameter not in taken]
    return [{"params": constrained}, {"params": free, "lr": settings.euclidean_lr or settings.lr}]


def _weights(layer: nn.Module) -> list[nn.Parameter]:
    return [parameter for name, parameter in layer.named_parameters() if name != "bias"]


def _library(kind: Any, model: Network, settings: Supervised, options: Options) -> list[Optimizer]:
    manifold = options.pop("manifold", "orthogonal")
    view = view_in(options)
    patterns: Any = {manifold: {f"{name}.weight": view for name in model.orthogonal}}
    groups = geobis.param_groups(model, **patterns)
    free_lr = settings.euclidean_lr or (PEER_EUCLIDEAN_LR if kind is geobis.Muon else settings.lr)
    for group in groups:
        if group["manifold"] == "euclidean":
            group["lr"] = free_lr
    return [kind(groups, lr=settings.lr, **{"seed": settings.seed, **options})]


def _sgd_beside_adam(model: Network, settings: Supervised, options: Options) -> list[Optimizer]:
    """The paper's step for the constrained weights, with free weights that learn at Adam's pace."""
    constrained, free = (group["params"] for group in _groups(model, settings))
    names = [f"{name}.weight" for name in model.orthogonal]
    named = zip(names, constrained, strict=True)
    return [
        geobis.SGD(named, lr=settings.lr, **{"seed": settings.seed, **options}),
        _free_adam(free, settings),
    ]


def _free_adam(weights: list[nn.Parameter], settings: Supervised) -> Optimizer:
    return torch.optim.Adam(weights, lr=settings.euclidean_lr or PEER_EUCLIDEAN_LR, fused=True)


def _adam(
    model: Network, settings: Supervised, options: Options, fused: bool | None = None
) -> list[Optimizer]:
    return [torch.optim.Adam(_groups(model, settings), lr=settings.lr, fused=fused, **options)]


def _geoopt(
    canonical: bool, model: Network, settings: Supervised, options: Options
) -> list[Optimizer]:
    geoopt = require("geoopt", "baselines")
    manifold = geoopt.Stiefel(canonical=canonical)
    for layer in orthogonal_layers(model):
        if layer.out_features < layer.in_features:
            # geoopt constrains columns, so it has to hold the transpose of a wide weight.
            nn.utils.parametrize.register_parametrization(layer, "weight", _Transpose())
            holder = layer.parametrizations.weight
            holder.original = geoopt.ManifoldParameter(holder.original.data, manifold=manifold)
        else:
            layer.weight = geoopt.ManifoldParameter(layer.weight.data, manifold=manifold)
    return [geoopt.optim.RiemannianAdam(_groups(model, settings), lr=settings.lr, **options)]


class _Transpose(nn.Module):
    def forward(self, matrix: torch.Tensor) -> torch.Tensor:
        return matrix.T

    def right_inverse(self, matrix: torch.Tensor) -> torch.Tensor:
        return matrix.T.contiguous()


def _geotorch(model: Network, settings: Supervised, options: Options) -> list[Optimizer]:
    for layer in orthogonal_layers(model):
        start = layer.weight.detach().clone()
        require("geotorch", "baselines").orthogonal(layer, "weight", **options)
        # geotorch draws a new start, and every optimizer should have the same one.
        layer.weight = start
    return _adam(model, settings, {}, fused=True)


def _parametrization(model: Network, settings: Supervised, options: Options) -> list[Optimizer]:
    for layer in orthogonal_layers(model):
        nn.utils.parametrizations.orthogonal(layer, **options)
    return _adam(model, settings, {}, fused=True)


def _peer(kind: Any, model: Network, settings: Supervised, options: Options) -> list[Optimizer]:
    constrained, free = (group["params"] for group in _groups(model, settings))
    if kind is peers.RSDM:
        options = {"seed": settings.seed, **options}
    return [
        kind(constrained, lr=settings.lr, **options),
        _free_adam(free, settings),
    ]


_BUILDERS: dict[str, tuple[Builder, tuple[str, ...]]] = {
    "adam": (partial(_library, geobis.Adam), SAMPLING_KEYS),
    "sgd": (partial(_library, geobis.SGD), ("momentum", *SAMPLING_KEYS)),
    "sgd-adam": (_sgd_beside_adam, ("momentum", *SAMPLING_KEYS)),
    "muon": (partial(_library, geobis.Muon), ("momentum", *SAMPLING_KEYS)),
    "unconstrained": (_adam, ()),
    "unconstrained-fused": (partial(_adam, fused=True), ()),
    "geoopt": (partial(_geoopt, True), ()),
    "geoopt-qr": (partial(_geoopt, False), ()),
    "geotorch": (_geotorch, ()),
    "parametrization": (_parametrization, ()),
    "landing": (partial(_peer, peers.Landing), ("momentum",)),
    "pogo": (partial(_peer, peers.POGO), ("momentum",)),
    "rsdm": (partial(_peer, peers.RSDM), ("momentum", "cell_size")),
}

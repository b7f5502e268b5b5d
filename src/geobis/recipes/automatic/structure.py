"""What a model shows of itself with no forward pass: its layers' widths, and what it declares."""

import re
from collections.abc import Iterator
from typing import Any, NamedTuple

from torch import Tensor, nn

from geobis.recipes.layers import storage_of

# A convolution of so few channels reads the image itself.
MOST_COLOURS = 4
# These parametrisations only rescale a weight, so the parameter that they hold is stepped as the
# weight would be.
_RESCALING = ("_WeightNorm", "_SpectralNorm")
_STANDS_FOR = {"original": "", "original1": "", "original0": "_g"}


class Held(NamedTuple):
    """A parameter, and the layer that uses it."""

    parameter: Tensor
    path: str
    module: Any
    attribute: str

    @property
    def name(self) -> str:
        return f"{self.path}.{self.attribute}".lstrip(".")


class Layer(NamedTuple):
    """A dense layer or a convolution."""

    path: str
    weight: Tensor
    inputs: int
    outputs: int
    convolves: bool

    @property
    def reads_image(self) -> bool:
        return self.convolves and self.inputs <= MOST_COLOURS


def numberless(name: str) -> str:
    """A pattern for the same name in every block."""
    return re.sub(r"(?<![^._])\d+(?=\.)", "*", name)


def parent_of(path: str) -> str:
    return path.rpartition(".")[0]


class Structure:
    def __init__(self, model: nn.Module) -> None:
        self.modules: dict[str, Any] = dict(model.named_modules())
        self.held = list(self._held())
        self.layers = [layer for each in self.held if (layer := _layer_of(each))]
        self._inside: dict[str, list[Layer]] = {path: [] for path in self.modules}
        for layer in self.layers:
            for path in self.enclosing(layer.path)[1:]:
                self._inside[path].append(layer)

    def enclosing(self, path: str) -> list[str]:
        """This module's path, its parent's, and so on up to the model's."""
        return [path, *self.enclosing(parent_of(path))] if path else [path]

    def inside(self, path: str) -> list[Layer]:
        return self._inside[path]

    def declared(self, path: str, *names: str) -> int | None:
        """The size under one of these names in the nearest enclosing module, or in its config."""
        for module in (self.modules[outer] for outer in self.enclosing(path)):
            for holder in (module, getattr(module, "config", None)):
                for name in names:
                    if type(size := getattr(holder, name, None)) is int and size > 0:
                        return size
        return None

    def _held(self) -> Iterator[Held]:
        for path, module in self.modules.items():
            for attribute, parameter in module.named_parameters(recurse=False):
                if type(module).__name__ == "ParametrizationList" and all(
                    type(each).__name__ in _RESCALING for each in module
                ):
                    layer, _, weight = f".{path}".rpartition(".parametrizations.")
                    stands_for = weight + _STANDS_FOR[attribute]
                    yield Held(parameter, layer[1:], self.modules[layer[1:]], stands_for)
                else:
                    # The older `weight_norm` and `spectral_norm`, and pruning, rename a layer's
                    # weight.
                    stands_for = re.sub(r"^weight_(v|orig)$", "weight", attribute)
                    yield Held(parameter, path, module, stands_for)


def _layer_of(held: Held) -> Layer | None:
    parameter, path, module, attribute = held
    if attribute != "weight" or nn.parameter.is_lazy(parameter):
        return None
    storage = storage_of(module, attribute, parameter)
    if storage.filters:
        return Layer(path, parameter, module.in_channels, module.out_channels, True)
    if isinstance(module, nn.Linear):
        return Layer(path, parameter, module.in_features, module.out_features, False)
    if storage.transposed:
        return Layer(path, parameter, len(parameter), parameter.shape[-1], False)
    return None

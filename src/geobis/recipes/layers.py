"""How a module stores its matrices."""

from typing import NamedTuple

from torch import Tensor, nn

from geobis.nn.base import FactoredConvolution

_GATES = {nn.GRU: 3, nn.GRUCell: 3, nn.LSTM: 4, nn.LSTMCell: 4}


class Storage(NamedTuple):
    """What a parameter's module tells of it."""

    #: Its matrices, and its rows for a manifold of vectors. None where its own shape says it all.
    matrices: tuple[int, ...] | None = None
    rows: tuple[int, ...] | None = None
    #: Its rows are the layer's inputs, where those of `nn.Linear` are outputs.
    transposed: bool = False
    #: The row of an embedding that stands for nothing.
    padding: int | None = None
    #: A convolution's windows overlap, so the layer is not orthogonal though its filters are.
    overlapping: bool = False
    #: It is a factor of a layer of `geobis.nn`, which is orthogonal only if its factors are.
    factor: bool = False
    #: It holds a convolution's filters; or a normalisation layer's scales or shifts.
    filters: bool = False
    scales: bool = False


def storage_of(module: nn.Module, attribute: str, parameter: Tensor) -> Storage:
    """How this module holds the parameter that it has under this name."""
    if isinstance(module, FactoredConvolution) and attribute in module.factor_names:
        return Storage(tuple(parameter.shape), tuple(parameter.shape), factor=True)
    for kind, gates in _GATES.items():
        if isinstance(module, kind) and attribute.startswith(("weight_ih", "weight_hh")):
            shape = gates, parameter.shape[0] // gates, parameter.shape[-1]
            return Storage(shape, shape)
    if type(module).__name__.rstrip("123d").endswith("Norm"):
        return Storage(scales=True)
    if attribute != "weight":
        return Storage()
    if isinstance(module, nn.modules.conv._ConvNd):
        # Each group of channels is a layer of its own.
        channels = module.in_channels if module.transposed else module.out_channels
        whole = channels, -1
        apart = module.groups, channels // module.groups, -1
        windows = zip(module.kernel_size, module.stride, module.dilation, strict=True)
        overlapping = any((size - 1) * gap >= stride for size, stride, gap in windows)
        matrices = apart if module.groups > 1 else whole
        return Storage(matrices, whole, module.transposed, overlapping=overlapping, filters=True)
    if isinstance(module, nn.Embedding | nn.EmbeddingBag):
        return Storage(padding=module.padding_idx)
    # GPT-2's dense layer. Importing its class would make transformers a dependency.
    return Storage(transposed=any(kind.__name__ == "Conv1D" for kind in type(module).__mro__))

"""Putting changes of basis into a decoder's weights, so that its outputs stay the same."""

import copy
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from geobis.kernels import working_type
from geobis.kernels.precision import full_precision
from geobis.recipes.rotating.bases import dual, mapped
from geobis.recipes.rotating.decoders import Decoder, Matrix, Norm, Passage

#: A parameter's new value, as a function of its old one.
Change = Callable[[Tensor], Tensor]
#: A parameter's owner, its name and a change.
Edit = tuple[Any, str, Change]


class Bases(NamedTuple):
    """A change of a whole decoder. The keys are the numbers of its branches."""

    #: The stream's rotation. With None, tied embeddings stay tied.
    stream: Tensor | None
    #: The norms' new scales.
    norms: dict[int, Tensor]
    #: The matrices of the heads' values, and the scales of the MLPs' units.
    passages: dict[int, Tensor]


def _edits(decoder: Decoder, bases: Bases) -> Iterator[Edit]:
    """The edits of one parameter apply in their order."""
    stream = bases.stream
    for number, branch in enumerate(decoder.branches):
        if branch.norm and (stream is not None or number in bases.norms):
            yield from _reading(branch.norm, branch.readers, stream, bases.norms.get(number))
        if branch.passage and number in bases.passages:
            yield from _passing(branch.passage, bases.passages[number])
        if stream is not None:
            yield from _writing(branch.writers, stream)
    if stream is not None:
        yield from _writing(decoder.projectors, stream)
        yield from _reading(decoder.final_norm, [Matrix(decoder.head)], stream, None)
        yield decoder.table, "weight", partial(mapped, basis=stream)


def _reading(
    norm: Norm, readers: list[Matrix], stream: Tensor | None, scales: Tensor | None
) -> Iterator[Edit]:
    """The norm's old scales go into the layers that read it, and it gets new ones."""
    old = norm.scales
    new = None
    if old is not None:
        # As the norm's own type will hold them.
        wanted = torch.ones_like(old) if scales is None else scales.cpu().double()
        stored = (wanted - norm.offset).to(norm.module.weight.dtype)
        new = stored.double() + norm.offset
        yield norm.module, "weight", stored.to
        yield norm.module, "bias", lambda bias: mapped(mapped(bias / old.to(bias), stream), new)

    def read(weight: Tensor) -> Tensor:
        turned = mapped(mapped(weight, old), stream)
        return turned if new is None else mapped(turned, dual(new))

    for reader in readers:
        yield reader.module, reader.name, read


def _writing(writers: list[Matrix], stream: Tensor) -> Iterator[Edit]:
    for writer in writers:
        yield writer.module, writer.name, lambda weight: mapped(weight.mT, stream).mT
        yield writer.module, "bias", partial(mapped, basis=stream)


def _passing(passage: Passage, basis: Tensor) -> Iterator[Edit]:
    def outputs(values: Tensor) -> Tensor:
        changed = mapped(values[passage.rows].movedim(0, -1), basis).movedim(-1, 0)
        return values.index_copy(0, passage.rows, changed)

    yield passage.source, "weight", outputs
    yield passage.source, "bias", outputs
    yield passage.target, "weight", partial(mapped, basis=dual(basis))


def _by_parameter(decoder: Decoder, bases: Bases) -> dict[tuple[Any, str], list[Change]]:
    changes: dict[tuple[Any, str], list[Change]] = {}
    for module, name, change in _edits(decoder, bases):
        if getattr(module, name, None) is not None:
            changes.setdefault((module, name), []).append(change)
    return changes


def _changed(old: Tensor, changes: list[Change]) -> Tensor:
    """In float32 at least, so that a 16-bit weight is rounded only once."""
    new = old.data.to(working_type(old.dtype))
    with full_precision():
        for change in changes:
            new = change(new)
    return new.contiguous()


@contextmanager
def as_if_folded(decoder: Decoder, bases: Bases) -> Iterator[None]:
    """Meanwhile each layer runs with its new weights, in float32, made only for that moment."""
    changes = _by_parameter(decoder, bases)
    olds: dict[nn.Module, list[tuple[Tensor, Tensor]]] = {}

    def fold(module: nn.Module, _: object) -> None:
        for name, weight in module.named_parameters(recurse=False):
            olds.setdefault(module, []).append((weight, weight.data))
            weight.data = _changed(weight, changes.get((module, name), []))

    def restore(module: nn.Module, *_: object) -> None:
        for weight, old in olds.pop(module, []):
            weight.data = old

    with ExitStack() as stack:
        for module in decoder.model.modules():
            stack.callback(restore, module)
            stack.enter_context(module.register_forward_pre_hook(fold))
            stack.enter_context(module.register_forward_hook(restore))
        yield


def fold_(decoder: Decoder, bases: Bases) -> None:
    """Write the new weights. A Ctrl-C waits for the end."""
    changes = _by_parameter(decoder, bases)
    with full_precision():
        if bases.stream is not None and decoder.is_tied:
            _untie(decoder)
        for (module, name), own in changes.items():
            weight = getattr(module, name)
            weight.data = _changed(weight, own).to(weight.dtype)


def _untie(decoder: Decoder) -> None:
    """The head takes the last norm's scales, and the table does not."""
    table = decoder.table.weight
    decoder.head.weight = nn.Parameter(table.data, table.requires_grad)
    own_configs_(decoder.model)
    decoder.model.config.tie_word_embeddings = False
    decoder.model.config.get_text_config().tie_word_embeddings = False
    decoder.model.all_tied_weights_keys = {}


def own_configs_(model: nn.Module) -> None:
    """Give it copies of its configs, which another model may share."""
    copies: dict[int, Any] = {}
    for module in model.modules():
        if "config" in vars(module):
            module.config = copy.deepcopy(module.config, copies)

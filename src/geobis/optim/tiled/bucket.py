"""Matrices of any shapes whose tiles have one size, seen as a single stack of tiles."""

import math
from collections.abc import Sequence
from itertools import accumulate, groupby
from typing import Any, NamedTuple

import torch
from torch import Tensor

from geobis.blocks.plan import Plan
from geobis.kernels import working_type
from geobis.kernels.matrices import is_wrapper
from geobis.kernels.transfers import upload
from geobis.kernels.widths import precise
from geobis.layout import Layout, local_part
from geobis.optim.tiled.shards import Route, Share
from geobis.optim.tiled.tiles import cut, join
from geobis.optim.weights import State, Weight
from geobis.updates.muon import Tiling
from geobis.updates.scales import rounding_of
from geobis.updates.whitening import alone


class Part(NamedTuple):
    """The equal-shaped matrices of one weight. An uneven `split` gives a weight several parts."""

    weight: Weight
    plan: Plan
    #: What this process holds of the matrices, if they are sharded and are stepped without being
    #: gathered.
    share: Share | None

    @property
    def layout(self) -> Layout:
        assert self.plan.tiled is not None
        return self.plan.tiled

    @property
    def shape(self) -> tuple[int, int, int]:
        """The shape of what `matrices` returns."""
        return self.layout[:3] if self.share is None else (1, *self.share.shape)

    def entries(self, tensor: Tensor) -> Tensor | None:
        """A view of this part in a tensor of the weight's shape. None if it must be copied."""
        if self.share is not None:
            return local_part(tensor).narrow(*self.share.span)
        if is_wrapper(tensor) or tensor.is_neg():
            return None
        return tensor.narrow(*self.layout.part) if self.layout.part else tensor

    def matrices(self, tensor: Tensor) -> Tensor:
        """This part's matrices, read from a tensor of the weight's shape."""
        tensor = tensor.to_dense() if tensor.is_sparse else tensor
        entries = self.entries(tensor)
        return self.layout.read(tensor) if entries is None else entries.reshape(self.shape)


class TileBucket:
    """Copies some parts into a stack of tiles, and back. It alone knows how each is stored.

    On shards the stack holds this process's equal pieces of tiles, in place of whole tiles.
    """

    def __init__(self, parts: Sequence[Part]) -> None:
        weight, plan, share = parts[0]
        self.parts = parts
        self.dtype = working_type(weight.parameter.dtype)
        self.device = weight.parameter.device
        self._widest = precise(weight.parameter)
        self._piece = (plan.tile_size, plan.tile_size) if share is None else share.piece
        self.route = None if share is None else Route(parts, self.device)

        #: For each part, the process that whitens each of its tiles. None if there is one process.
        self.owners: Sequence[tuple[int, ...] | None] = [None] * len(parts)
        tile_counts = [part.plan.tile_count for part in parts]
        if self.route is not None:
            self.owners = self.route.owners
            tile_counts = [owners.count(self.route.rank) for owners in self.route.owners]
        #: For each tile that this process whitens, the position of its part.
        self.part_of_tile = self._repeated(tile_counts)

        lengths = [self._lengths(part) for part in parts]
        edges = [0, *accumulate(map(sum, lengths))]
        #: Neighbouring parts of one shape are copied together. For each such run, this has the
        #: parts' positions and their span of the stack.
        self._runs = []
        for _, run in groupby(range(len(parts)), lambda place: parts[place].shape):
            places = list(run)
            span = slice(edges[places[0]], edges[places[-1] + 1])
            if span.stop > span.start:
                self._runs.append((places, span))
        self._count = edges[-1]
        self.tiling = self._tiling([length for own in lengths for length in own])

    def state(self, states: Sequence[State], name: str) -> list[Tensor]:
        """Each part's tensor for the slot of this name."""
        pairs = zip(self.parts, states, strict=True)
        return [part.weight.state_tensor(state, part.plan, name) for part, state in pairs]

    def numbers(self, states: Sequence[State], name: str) -> list[Tensor]:
        """Like `state`, for a slot with one number for each matrix. It returns flat views."""
        return [tensor.view(-1) for tensor in self.state(states, name)]

    def read(self, *operands: Sequence[Tensor]) -> Sequence[Tensor]:
        """A stack of tiles for each operand, which has a weight-shaped tensor for each part."""
        # A GPU copies a list in one launch only if its tensors have one type.
        if len({tensors[0].dtype for tensors in operands}) > 1:
            return [self.read(tensors)[0] for tensors in operands]
        shape = len(operands), self._count, *self._piece
        stacks = torch.empty(shape, dtype=self.dtype, device=self.device)
        for places, span in self._runs:
            views = [self.parts[at].matrices(tensors[at]) for tensors in operands for at in places]
            tiles = cut(torch.cat(views).unflatten(0, (len(operands), -1)), *self._piece)
            stacks[:, span].view(tiles.shape).copy_(tiles)
        return stacks.unbind()

    def write(self, tensors: Sequence[Tensor], stack: Tensor) -> None:
        """Store a stack in the tensors that it was read from."""
        targets, sources = [], []
        for places, span in self._runs:
            joined = join(stack[span], *self.parts[places[0]].shape[1:])
            for at, matrices in zip(places, joined.chunk(len(places)), strict=True):
                if (entries := self.parts[at].entries(tensors[at])) is None:
                    self.parts[at].layout.write(tensors[at], matrices)
                else:
                    targets.append(entries)
                    sources.append(matrices.view(entries.shape))
        if targets:
            torch._foreach_copy_(targets, sources)

    def by_matrix(self, numbers: Sequence[float]) -> Tensor:
        """Repeat each part's number for each of the part's matrices, as a tensor on the device."""
        pairs = zip(self.parts, numbers, strict=True)
        repeated = [number for part, number in pairs for _ in range(part.layout.count)]
        return upload(repeated, self.device, self._widest)

    def _lengths(self, part: Part) -> list[int]:
        """How many tiles, or pieces of tiles, each of the part's matrices has in the stack."""
        if part.share is not None:
            return part.share.lengths
        return [part.plan.tile_count // part.layout.count] * part.layout.count

    def _repeated(self, counts: Sequence[int]) -> Tensor:
        return upload([at for at, count in enumerate(counts) for _ in range(count)], self.device)

    def _tiling(self, lengths: list[int]) -> Tiling:
        places = torch.arange(max(lengths), device=self.device)
        real = places < upload(lengths, self.device)[:, None]
        starts = upload([0, *accumulate(lengths[:-1])], self.device)
        tiles = (starts[:, None] + places) * real
        goals, roundings = [], []
        for part in self.parts:
            manifold: Any = part.weight.constraint.manifold
            root = math.sqrt(part.layout.rows * part.layout.columns)
            goals.append(root * getattr(manifold, "grow_to", 0))
            roundings.append(root * rounding_of(part.weight.parameter.dtype))
        numbers = real.to(self._widest), self.by_matrix(goals), self.by_matrix(roundings)
        all_reduce = alone if self.route is None else self.route.all_reduce
        return Tiling(self._repeated(lengths), tiles, *numbers, all_reduce)

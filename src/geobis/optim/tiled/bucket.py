"""A bucket: matrices of any shapes whose tiles have one size, seen as a single stack of tiles.

It alone knows how each weight is split, stored and sharded. It copies: see `read` and `write`.
"""

import math
from collections.abc import Sequence
from itertools import accumulate, groupby
from typing import Any, NamedTuple

import torch
from torch import Tensor

from geobis.geometry.layout import Layout, local_part
from geobis.kernels import working_type
from geobis.kernels.matrices import is_wrapper
from geobis.kernels.operands import precise
from geobis.kernels.transfers import upload
from geobis.optim.batch import rounding_of
from geobis.optim.binding.checks import Checked
from geobis.optim.binding.passes import Pass
from geobis.optim.tiled.shards import Route, Share
from geobis.optim.tiled.tiles import cut, join
from geobis.updates.muon import Tiling
from geobis.updates.whitening import alone


class Part(NamedTuple):
    """The like matrices of one weight. An uneven `split` gives a weight several parts."""

    member: Checked
    this_pass: Pass
    #: What this process holds of them, if they are sharded and are stepped where they lie.
    share: Share | None

    @property
    def layout(self) -> Layout:
        assert self.this_pass.matrices is not None
        return self.this_pass.matrices

    @property
    def shape(self) -> tuple[int, int, int]:
        """That of `matrices`."""
        return self.layout[:3] if self.share is None else (1, *self.share.shape)

    def entries(self, tensor: Tensor) -> Tensor | None:
        """A view of its entries in a tensor of the weight's shape. None if they must be copied."""
        if self.share is not None:
            return local_part(tensor).narrow(*self.share.span)
        if is_wrapper(tensor) or tensor.is_neg():
            return None
        return tensor.narrow(*self.layout.part) if self.layout.part else tensor

    def matrices(self, tensor: Tensor) -> Tensor:
        entries = self.entries(tensor)
        return self.layout.read(tensor) if entries is None else entries.reshape(self.shape)


class Bucket:
    """On shards its stack has this process's equal pieces of tiles, in place of whole tiles."""

    def __init__(self, parts: Sequence[Part]) -> None:
        self.parts, (member, first, share) = parts, parts[0]
        self.dtype, self.device = working_type(member.parameter.dtype), member.parameter.device
        self._widest = precise(member.parameter)
        self.side = side = first.plan.tile_size
        self.piece = (side, side) if share is None else share.piece
        self.route = None if share is None else Route(parts, self.device)
        #: For each part, the number of tiles that this process whitens, and each such tile's part.
        self.tile_counts = [part.this_pass.tile_count for part in parts]
        if self.route is not None:
            self.tile_counts = [each.count(self.route.rank) for each in self.route.owners]
        self.part_of_tile = self._repeated(self.tile_counts)

        lengths = [self._lengths(part) for part in parts]
        edges = [0, *accumulate(map(sum, lengths))]
        #: Neighbours of one shape are copied together: their places, and their span of the stack.
        self._runs = []
        for _, run in groupby(range(len(parts)), lambda place: parts[place].shape):
            places = list(run)
            if (span := slice(edges[places[0]], edges[places[-1] + 1])).stop > span.start:
                self._runs.append((places, span))
        self._count = edges[-1]
        self.tiling = self._tiling([length for own in lengths for length in own])

    def read(self, *operands: Sequence[Tensor]) -> Tensor:
        """A stack of tiles for each operand: a list with a weight-shaped tensor for each part."""
        shape = len(operands), self._count, *self.piece
        stacks = torch.empty(shape, dtype=self.dtype, device=self.device)
        for places, span in self._runs:
            views = [self.parts[at].matrices(each[at]) for each in operands for at in places]
            tiles = cut(torch.cat(views).unflatten(0, (len(operands), -1)), *self.piece)
            stacks[:, span].view(tiles.shape).copy_(tiles)
        return stacks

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
        """Each part's number for each of its matrices, on the device."""
        pairs = zip(self.parts, numbers, strict=True)
        repeated = [number for part, number in pairs for _ in range(part.layout.count)]
        return upload(repeated, self.device, self._widest)

    def _lengths(self, part: Part) -> list[int]:
        """How much of the stack each of its matrices takes."""
        if part.share is not None:
            return part.share.lengths
        return [part.this_pass.tile_count // part.layout.count] * part.layout.count

    def _repeated(self, counts: Sequence[int]) -> Tensor:
        return upload([at for at, count in enumerate(counts) for _ in range(count)], self.device)

    def _tiling(self, lengths: list[int]) -> Tiling:
        places = torch.arange(max(lengths), device=self.device)
        real = places < upload(lengths, self.device)[:, None]
        starts = upload([0, *accumulate(lengths[:-1])], self.device)
        tiles = (starts[:, None] + places) * real
        goals, roundings = [], []
        for part in self.parts:
            geometry: Any = part.this_pass.geometry
            root = math.sqrt(part.layout.rows * part.layout.columns)
            goals.append(root * getattr(geometry, "grow_to", 0))
            roundings.append(root * rounding_of(part.member.parameter.dtype))
        numbers = real.to(self._widest), self.by_matrix(goals), self.by_matrix(roundings)
        add_up = alone if self.route is None else self.route.add_up
        return Tiling(self._repeated(lengths), tiles, *numbers, add_up)

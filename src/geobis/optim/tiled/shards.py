"""Tiles of sharded weights. Each is whitened by one process, its *owner*, and sent back.

For the rest of the step each process works on the entries that it holds, and the processes exchange
only a few sums for each matrix.
"""

import math
from collections import Counter
from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, distributed

from geobis.kernels.shards import all_reduce
from geobis.layout import Layout, is_sharded
from geobis.optim.tiled.tiles import cut, join

# Below this many entries in a piece, the pieces' addresses would outweigh them.
SMALLEST_PIECE = 8

#: What a process holds of a tensor: a range along each axis.
Box = tuple[range, ...]


class Share(NamedTuple):
    """What this process holds of a layout's matrices, whose rows are numbered consecutively."""

    group: Any
    #: `span` is the axis, start and length of the held entries in the local tensor. `shape` is the
    #: number of their rows and of their columns.
    span: tuple[int, int, int]
    shape: tuple[int, int]
    #: The height and width of a *piece*: the largest block that no edge of a tile, a matrix or a
    #: shard runs through.
    piece: tuple[int, int]
    #: For each process, the indices of its pieces. Pieces are numbered tile after tile.
    places: list[Tensor]
    #: How many pieces of each matrix this process holds.
    lengths: list[int]
    #: For each tile, the processes that hold some of it.
    holders: list[tuple[int, ...]]

    def owners(self, turn: int) -> tuple[int, ...]:
        """Choose each tile's owner among its holders.

        The holders take turns. `turn` shifts who starts, so that the work evens out over the
        weights.
        """
        totals = Counter(self.holders)
        seen = Counter[tuple[int, ...]]()
        owners = []
        for holders in self.holders:
            owners.append(holders[(turn * totals[holders] + seen[holders]) % len(holders)])
            seen[holders] += 1
        return tuple(owners)


def process_group(tensor: Any) -> Any:
    """The processes that hold one copy of a sharded tensor between them, or None."""
    if not is_sharded(tensor) or any(each.is_partial() for each in tensor.placements):
        return None
    mesh = tensor.device_mesh
    axes = [axis for axis, each in enumerate(tensor.placements) if not each.is_replicate()]
    if len(axes) == 1:
        return mesh.get_group(axes[0])
    if not axes or mesh.mesh_dim_names is None:
        return None
    return mesh[tuple(mesh.mesh_dim_names[axis] for axis in axes)]._flatten().get_group()


def box_of(tensor: Any) -> Box | None:
    """This process's box, as a distributed checkpoint sees it. None if it holds several boxes."""
    chunk, *others = tensor.__create_chunk_list__()
    if others or chunk.sizes != tensor.to_local().shape:
        return None
    return tuple(map(range, chunk.offsets, map(sum, zip(chunk.offsets, chunk.sizes, strict=True))))


def share_of(parameter: Any, layout: Layout, side: int) -> Share | None:
    """This process's share. None if the weight is not sharded, or is cut so it must be gathered."""
    if (group := process_group(parameter)) is None:
        return None
    boxes = _boxes(group, parameter.placements, parameter.shape, box_of(parameter))
    return None if None in boxes else _share(group, boxes, parameter.shape, layout, side)


@cache
def _boxes(group: Any, placements: Any, sizes: torch.Size, own: Box | None) -> tuple[Any, ...]:
    # The placements and sizes are in the key so that all processes miss the cache together.
    boxes: list[Any] = [None] * group.size()
    distributed.all_gather_object(boxes, own, group)
    return tuple(boxes)


@cache
def _share(
    group: Any, boxes: tuple[Box, ...], whole: torch.Size, layout: Layout, side: int
) -> Share | None:
    axis, start, length = layout.part or (0, 0, whole[0])
    sizes = (*whole[:axis], length, *whole[axis + 1 :])
    # The axes from this one on make up a row.
    first = next((at for at in range(len(sizes)) if math.prod(sizes[at:]) == layout.columns), None)
    if first is None:
        return None
    inside = [(*box[:axis], _within(box[axis], start, length), *box[axis + 1 :]) for box in boxes]
    rows = [_counted(box[:first], sizes[:first]) for box in inside]
    columns = [_counted(box[first:], sizes[first:]) for box in inside]
    height = math.gcd(side, layout.rows, *(edge for held in rows for edge in _edges(held)))
    width = math.gcd(side, layout.columns, *(edge for held in columns for edge in _edges(held)))
    if height * width < SMALLEST_PIECE:
        return None

    down, across = -(-layout.rows // side), -(-layout.columns // side)
    slots = (side // height) * (side // width)
    places = []
    holders: list[tuple[int, ...]] = [()] * (layout.count * down * across)
    for rank in range(len(boxes)):
        tops = rows[rank][::height, None]
        lefts = columns[rank][::width]
        matrices, tops = tops // layout.rows, tops % layout.rows
        tiles = (matrices * down + tops // side) * across + lefts // side
        within = tops % side // height * (side // width) + lefts % side // width
        places.append((tiles * slots + within).flatten())
        for tile in tiles.unique().tolist():
            holders[tile] += (rank,)

    rank = group.rank()
    lengths = (places[rank] // (slots * down * across)).bincount(minlength=layout.count).tolist()
    held = inside[rank][axis]
    span = axis, held.start + start - boxes[rank][axis].start if held else 0, len(held)
    shape = len(rows[rank]), len(columns[rank])
    return Share(group, span, shape, (height, width), places, lengths, holders)


def _within(held: range, start: int, length: int) -> range:
    """The indices that lie in a span, counted from its start."""
    first = max(held.start - start, 0)
    return range(first, max(min(held.stop - start, length), first))


def _counted(box: Box, sizes: Sequence[int]) -> Tensor:
    """The indices that a box holds, if its axes are flattened into one."""
    indices = torch.zeros(1, dtype=torch.int64, device="cpu")
    for held, size in zip(box, sizes, strict=True):
        along = torch.arange(held.start, held.stop, device="cpu")
        indices = (indices[:, None] * size + along).flatten()
    return indices


def _edges(indices: Tensor) -> list[int]:
    """Where each run of consecutive indices starts and stops."""
    held = set(indices.tolist())
    return list(held ^ {index + 1 for index in held})


class Route:
    """Sends a bucket's pieces to the owners of their tiles, and back."""

    def __init__(self, parts: Sequence[Any], device: torch.device) -> None:
        share = parts[0].share
        self._side = parts[0].plan.tile_size
        self._group = share.group
        self.rank = share.group.rank()
        height, width = share.piece
        self._slots = slots = (self._side // height) * (self._side // width)
        self.all_reduce = partial(all_reduce, share.group)
        #: For each part, the owner of each of its tiles.
        self.owners = [p.share.owners(p.weight.position + p.plan.part) for p in parts]
        owners = torch.tensor([owner for own in self.owners for owner in own], device="cpu")

        start = 0
        everyones = []
        for part, own in zip(parts, self.owners, strict=True):
            everyones.append([places + start for places in part.share.places])
            start += len(own) * slots
        places = [torch.cat(held) for held in zip(*everyones, strict=True)]

        destinations = owners[places[self.rank] // slots]
        self._sent = destinations.bincount(minlength=len(places)).tolist()
        self._order = destinations.argsort(stable=True).to(device)
        mine = owners == self.rank
        arriving = [held[mine[held // slots]] for held in places]
        self._received = list(map(len, arriving))
        arrived = torch.cat(arriving)
        self._places = ((mine.cumsum(0) - 1)[arrived // slots] * slots + arrived % slots).to(device)

    def whiten(
        self, whiten: Callable[..., Any], pieces: Tensor, whiteners: Tensor, draws: Tensor
    ) -> tuple[Tensor, Tensor]:
        """`whiten`, for this process's pieces and for the whiteners of the tiles that it owns."""
        arrived = self._exchange(pieces[self._order], self._sent, self._received)
        if count := len(whiteners):
            padded = pieces.new_zeros(count * self._slots, *pieces.shape[1:])
            tiles = join(padded.index_copy_(0, self._places, arrived), self._side, self._side)
            tiles, whiteners = whiten(tiles, whiteners, draws)
            arrived = cut(tiles, *pieces.shape[1:]).flatten(0, 2)[self._places]
        returned = self._exchange(arrived, self._received, self._sent)
        return torch.empty_like(pieces).index_copy_(0, self._order, returned), whiteners

    def _exchange(self, pieces: Tensor, sent: list[int], received: list[int]) -> Tensor:
        arrived = pieces.new_empty(sum(received), *pieces.shape[1:])
        distributed.all_to_all_single(arrived, pieces, received, sent, self._group)
        return arrived

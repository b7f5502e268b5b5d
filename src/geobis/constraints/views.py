"""The options `shape`, `split` and `dim`: which matrices a tensor holds."""

import math
from collections.abc import Mapping, Sequence
from itertools import accumulate
from numbers import Integral
from typing import Any

import torch

from geobis.layout import Layout
from geobis.manifolds.base import Manifold

STACKED = "To fix the norm of each matrix of a stack, as of experts, use manifold='fixed-norm'."


def views_of(sizes: Sequence[int], options: Mapping[str, Any], manifold: Manifold) -> list[Layout]:
    """A tensor's matrices: in one layout, or in one for each part that no reshape could give."""
    if manifold.flattens and len(sizes) == 3 and options["shape"] is None:
        # Three axes are then a stack of matrices, as of experts.
        options = {**options, "shape": sizes}
    vectors = manifold.rowwise and not manifold.flattens
    viewed = _viewed(tuple(sizes), options["shape"], vectors, manifold.square)
    *batch, rows, columns = (1, 1, *viewed)
    dim, split = options.get("dim"), options.get("split")
    if dim is not None and split is None and not vectors:
        raise ValueError(f"dim={dim!r} is for a table of vectors, or for split. Leave it out.")
    across = _names_columns(dim, viewed)
    if across and rows == 1 and split is None:
        raise ValueError(f"dim={dim} would make vectors of one entry. Leave it out.")
    whole = Layout(math.prod(batch), rows, columns, vectors and across and rows > 1)
    return [whole] if split is None else _split(whole, sizes, split, int(across))


def _ambiguity(sizes: tuple[int, ...], vectors: bool, square: bool) -> str:
    if square:
        return f"a tensor of shape {sizes} needs shape: for a batch of matrices, shape={sizes}."
    # Filters have a short last axis.
    filters = sizes[-1] < 16 and sizes[1:] != (sizes[-1],) * 2
    one = "one (a convolution)" if filters else "one"
    message = (
        f"a tensor of shape {sizes} could be one matrix or a batch of them. Give "
        f"shape=({sizes[0]}, -1) for {one}, or shape={sizes} for a batch. For a model's layers, "
        "geobis.param_groups(model, ...) knows the shapes."
    )
    return f"{message} {STACKED}" if vectors and len(sizes) == 3 else message


def _viewed(sizes: tuple[int, ...], shape: Any, vectors: bool, square: bool) -> torch.Size:
    least = 1 if vectors else 2
    entries = math.prod(sizes)
    if shape is None:
        if len(sizes) > 2:
            raise ValueError(_ambiguity(sizes, vectors, square))
        if len(sizes) < least or not entries:
            raise ValueError(
                f"a tensor of shape {sizes} is not a matrix. Leave it unconstrained with "
                "geobis.param_groups or manifold='euclidean', or give shape to view it as one."
            )
        shape = sizes
    try:
        viewed = torch.empty(entries, device="meta").view(tuple(shape)).shape
    except (RuntimeError, TypeError):
        viewed = torch.Size()
    if len(viewed) < least or not entries:
        raise ValueError(
            f"shape={shape!r} does not view a tensor of shape {sizes} as matrices. Give at "
            f"least {least} integers whose product is {entries}; one of them may be -1."
        )
    return viewed


def _is_integer(value: object) -> bool:
    return isinstance(value, Integral) and not isinstance(value, bool)


def _names_columns(dim: Any, viewed: Sequence[int]) -> bool:
    axes = list(range(len(viewed)))[-2:]
    if dim is not None and not (_is_integer(dim) and dim in (*axes, *range(-len(axes), 0))):
        raise ValueError(
            f"dim={dim!r} is no axis of the matrices in the shape {tuple(viewed)}. Give one of "
            f"{axes}: the last is along the rows, and the one before it along the columns."
        )
    return dim in (-2, len(viewed) - 2) and len(viewed) > 1


def _split(whole: Layout, sizes: Sequence[int], split: Any, axis: int) -> list[Layout]:
    listed = list(split) if isinstance(split, Sequence) else [split]
    if not listed or not all(_is_integer(each) and each > 0 for each in listed):
        raise ValueError(
            f"split={split!r} is not valid. Give a number of equal matrices, such as 3, or their "
            "proportions, such as [32, 8, 8]."
        )
    count, rows, columns = whole[:3]
    if count > 1 and (axis or len(set(listed)) > 1):
        raise ValueError(f"split={split!r} cuts a batch only by rows, and evenly. Give an int.")
    if len(sizes) <= axis:
        raise ValueError(f"dim is no axis of a tensor of shape {tuple(sizes)}. Leave it out.")
    # A single row holds a whole weight, and is cut where that weight's own rows end.
    length = sizes[axis] if rows == 1 and count == 1 else columns if axis or rows == 1 else rows
    if length % (total := sum(listed)):
        raise ValueError(
            f"split={split!r} does not divide {length} {'columns' if axis else 'rows'}. Give a "
            "number that does, or proportions whose sum does."
        )
    shares = listed if isinstance(split, Sequence) else [1] * total

    def cut(share: int) -> Layout:
        if axis or rows == 1:
            return whole._replace(columns=columns * share // total)
        return whole._replace(rows=rows * share // total)

    if not axis and len(set(shares)) == 1:
        return [cut(shares[0])._replace(count=count * len(shares))]
    if rows not in (1, sizes[0]) or sizes[axis] % total:
        raise ValueError(
            f"split={split!r} cuts the tensor's own axes, which shape regroups. Give "
            f"shape=({sizes[0]}, -1), or store the matrices as separate parameters."
        )
    unit = sizes[axis] // total
    starts = accumulate(shares, initial=0)
    return [
        cut(share)._replace(part=(axis, start * unit, share * unit))
        for start, share in zip(starts, shares, strict=False)
    ]


def unflattened(table: Layout, sizes: Sequence[int]) -> Layout | None:
    """The matrices of the tensor that a table's rows hold, or None if each is a plain vector."""
    if table.transposed:
        return None
    if table.part:
        sizes = [table.part[2] if at == table.part[0] else size for at, size in enumerate(sizes)]
    # Several rows that each hold one slice of the tensor are a table, such as of unit filters.
    for axis in range(len(sizes) - 1)[: None if table.rows == 1 else 1]:
        columns = math.prod(sizes[axis + 1 :])
        rows, rest = divmod(table.columns, columns)
        if rows > 1 and not rest:
            return Layout(table.count * table.rows, rows, columns, part=table.part)
    return None

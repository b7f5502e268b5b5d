"""Scoring, evaluating and applying plane rotations."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from geobis.kernels.gpu.parts import kernel
from geobis.kernels.pairs import pair_count

TILE = 32
SPAN = 1024


@triton.jit
def _squares(values: tl.tensor, rows: tl.tensor, end: tl.tensor) -> tl.tensor:
    """In float64, so that they cannot overflow."""
    loaded = tl.load(values + rows, mask=rows < end, other=1.0).to(tl.float64)
    return loaded * loaded


@kernel()
def score_tile(
    source: tl.tensor,
    scales: tl.tensor,
    row_norms: tl.tensor,
    scores: tl.tensor,
    height: tl.tensor,
    PROXY: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    """The scores of one tile of pairs, from the products or from the rows' sizes."""
    matrix = tl.program_id(0).to(tl.int64)
    first = matrix * height
    end = (matrix + 1) * height
    rows = first + tl.program_id(1) * TILE + tl.arange(0, TILE)[:, None]
    columns = first + tl.program_id(2) * TILE + tl.arange(0, TILE)[None, :]
    i, j = rows - first, columns - first
    inside = (i < j) & (j < height)
    own, other = _squares(row_norms, rows, end), _squares(row_norms, columns, end)
    if PROXY:
        sizes = tl.sqrt(_squares(source, rows, end) * other + own * _squares(source, columns, end))
    else:
        forward = tl.load(source + rows * height + j, mask=inside, other=0.0)
        sizes = tl.abs(forward - tl.load(source + columns * height + i, mask=inside, other=0.0))
    divisors = _squares(scales, rows, end) + _squares(scales, columns, end)
    values = sizes * tl.sqrt((own + other) / divisors)
    places = first * (height - 1) // 2 + i * (2 * height - i - 1) // 2 + j - i - 1
    tl.store(scores + places, values.to(tl.float32), mask=inside)


def _score(source: Tensor, scales: Tensor, row_norms: Tensor, proxy: bool) -> Tensor:
    count, height = row_norms.shape
    scores = row_norms.new_empty(count, pair_count(height))
    inputs = [part.contiguous() for part in (source, scales, row_norms)]
    tiles = triton.cdiv(height, TILE)
    score_tile[count, tiles, tiles](*inputs, scores, height, proxy, TILE)
    return scores


def pair_scores(product: Tensor, scales: Tensor, row_norms: Tensor) -> Tensor:
    return _score(product, scales, row_norms, proxy=False)


def proxy_scores(sizes: Tensor, scales: Tensor, row_norms: Tensor) -> Tensor:
    return _score(sizes, scales, row_norms, proxy=True)


@kernel()
def multiply_pair(
    vectors: tl.tensor,
    point: tl.tensor,
    first: tl.tensor,
    second: tl.tensor,
    result: tl.tensor,
    width: tl.tensor,
    SPAN: tl.constexpr,
) -> None:
    """V_i·X_j − X_i·V_j for one pair."""
    i, j = tl.load(first + tl.program_id(0)) * width, tl.load(second + tl.program_id(0)) * width
    total = tl.zeros((SPAN,), tl.float32)
    for left in range(0, width, SPAN):
        columns = left + tl.arange(0, SPAN)
        inside = columns < width
        vector_i = tl.load(vectors + i + columns, mask=inside, other=0.0)
        vector_j = tl.load(vectors + j + columns, mask=inside, other=0.0)
        total += vector_i * tl.load(point + j + columns, mask=inside, other=0.0)
        total -= vector_j * tl.load(point + i + columns, mask=inside, other=0.0)
    tl.store(result + tl.program_id(0), tl.sum(total))


def pair_products(vectors: Tensor, point: Tensor, first: Tensor, second: Tensor) -> Tensor:
    result = point.new_empty(len(first))
    multiply_pair[(len(first),)](vectors, point, first, second, result, point.shape[-1], SPAN)
    return result


@kernel()
def rotate_panel(
    point: tl.tensor,
    first: tl.tensor,
    second: tl.tensor,
    tangents: tl.tensor,
    sines: tl.tensor,
    starts: tl.tensor,
    height: tl.tensor,
    width: tl.tensor,
    TILE: tl.constexpr,
) -> None:
    """Apply every round to one panel of one matrix. The pairs of a round share no row."""
    columns = tl.program_id(1) * TILE + tl.arange(0, TILE)
    for turn in range(height):
        edge = starts + tl.program_id(0).to(tl.int64) * height + turn
        begin, end = tl.load(edge), tl.load(edge + 1)
        while begin < end:
            pairs = begin + tl.arange(0, TILE)
            real = pairs < end
            inside = real[:, None] & (columns[None, :] < width)
            i = tl.load(first + pairs, mask=real, other=0)[:, None] * width + columns[None, :]
            j = tl.load(second + pairs, mask=real, other=0)[:, None] * width + columns[None, :]
            tangent = tl.load(tangents + pairs, mask=real, other=0.0)[:, None]
            lower = tl.load(point + j, mask=inside, other=0.0)
            upper = tl.load(point + i, mask=inside, other=0.0) + tangent * lower
            lower -= tl.load(sines + pairs, mask=real, other=0.0)[:, None] * upper
            tl.store(point + j, lower, mask=inside)
            tl.store(point + i, upper + tangent * lower, mask=inside)
            begin += TILE
        # The next round's threads read what this round's wrote.
        tl.debug_barrier()


def rounds_of(first: Tensor, second: Tensor, height: int) -> Tensor:
    """A round for each pair, counted across the batch. Pairs with one sum mod d are disjoint."""
    return first // height * height + (first + second) % height


def rotate_pairs(point: Tensor, first: Tensor, second: Tensor, angles: Tensor) -> None:
    """As the reference, but round by round: any order of the rotations is a retraction."""
    count, height, width = point.shape
    # Padding has no angle, and goes past the last round, where it cannot race with a real pair.
    rounds = torch.where(angles == 0, count * height, rounds_of(first, second, height))
    rounds, order = rounds.sort(stable=True)
    starts = torch.searchsorted(rounds, torch.arange(count * height + 1, device=point.device))
    shears = (angles[order] / 2).tan().float(), angles[order].sin().float()
    rotate_panel[count, triton.cdiv(width, TILE)](
        point, first[order], second[order], *shears, starts, height, width, TILE
    )

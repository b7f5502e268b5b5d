"""Random numbers, the water level and independent draws, with no wait for the device."""

import math
from collections.abc import Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor

from geobis.kernels import reference
from geobis.kernels.gpu.parts import constant, kernel
from geobis.kernels.transfers import upload

BLOCK = 256
SPAN = 4096
RANKED_TILE = 64
MOST_RANKED = 2**14
# Each pass tries this many levels at once, so five of them find the level to one part in 10⁵.
LEVELS = 32
PASSES = 5
# Logarithms beyond any float32 score, and beyond any sum of them.
LOWEST = -105.0
HIGHEST = 115.0


@triton.jit
def _random_bits(key: tl.tensor, positions: tl.tensor) -> tl.tensor:
    bits = key.to(tl.uint64) + (positions + 1).to(tl.uint64) * 0x9E3779B97F4A7C15
    bits = (bits ^ (bits >> 30)) * 0xBF58476D1CE4E5B9
    bits = (bits ^ (bits >> 27)) * 0x94D049BB133111EB
    return ((bits ^ (bits >> 31)) >> 11).to(tl.int64)


@kernel()
def fill_random(bits: tl.tensor, key: tl.int64, count: tl.tensor, BLOCK: tl.constexpr) -> None:
    """SplitMix64, addressed by position."""
    positions = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    tl.store(bits + positions, _random_bits(key, positions), mask=positions < count)


def random_bits(key: int, count: int, like: Tensor) -> Tensor:
    bits = like.new_empty(count, dtype=torch.int64)
    fill_random[(triton.cdiv(count, BLOCK),)](bits, key, count, BLOCK)
    return bits


@kernel()
def rank_rows(
    keys: tl.tensor,
    turn: tl.tensor,
    orders: tl.tensor,
    count: tl.tensor,
    height: tl.tensor,
    TILE: tl.constexpr,
) -> None:
    """Put some rows in their places in an order, by counting the rows that drew less."""
    blocks = tl.cdiv(height, TILE)
    matrix = tl.program_id(0) // blocks
    rows = tl.program_id(0) % blocks * TILE + tl.arange(0, TILE)
    key = tl.load(keys + matrix // count)
    first = (tl.load(turn).to(tl.int64) * count + matrix % count) * height
    own = _random_bits(key, first + rows)[:, None]
    ranks = tl.zeros((TILE, TILE), tl.int32)
    for begin in range(0, height, TILE):
        others = (begin + tl.arange(0, TILE))[None, :]
        bits = _random_bits(key, first + others)
        earlier = (bits < own) | ((bits == own) & (others < rows[:, None]))
        ranks += (earlier & (others < height)).to(tl.int32)
    tl.store(orders + matrix.to(tl.int64) * height + tl.sum(ranks, 1), rows, mask=rows < height)


def random_orders(
    keys: Sequence[int], count: int, rows: int, like: Tensor, turn: Tensor | None = None
) -> Tensor:
    """Counting is quadratic, but takes one launch where a sort takes many."""
    if rows > MOST_RANKED:
        return reference.random_orders(keys, count, rows, like, turn)
    turn = constant(0.0, torch.float64, like.device) if turn is None else turn.double()
    orders = like.new_empty(len(keys) * count, rows, dtype=torch.int64)
    programs = len(orders) * triton.cdiv(rows, RANKED_TILE)
    rank_rows[(programs,)](upload(keys, like.device), turn, orders, count, rows, RANKED_TILE)
    return orders


@kernel()
def spend(
    scores: tl.tensor,
    levels: tl.tensor,
    partial: tl.tensor,
    floor: tl.tensor,
    count: tl.tensor,
    spans: tl.tensor,
    LEVELS: tl.constexpr,
    BLOCK: tl.constexpr,
    SPAN: tl.constexpr,
) -> None:
    """What one span of scores spends at each of the trial levels."""
    task = tl.program_id(0).to(tl.int64)
    row = task // spans
    trials = tl.arange(0, LEVELS)
    inverses = 1.0 / tl.load(levels + row * LEVELS + trials)
    total = tl.zeros((LEVELS,), tl.float64)
    for left in range(0, SPAN, BLOCK):
        blocks = task % spans * SPAN + left + tl.arange(0, BLOCK)
        values = tl.load(scores + row * count + blocks, mask=blocks < count, other=0.0)
        chances = tl.minimum(tl.maximum(inverses[:, None] * values[None, :], floor), 1.0)
        total += tl.sum(tl.where(blocks[None, :] < count, chances, 0.0), 1)
    tl.store(partial + task * LEVELS + trials, total)


def water_level(scores: Tensor, budget: int, floor: float) -> tuple[Tensor, Tensor]:
    """As the reference, to five digits. A draw is unbiased at any level."""
    rows, count = scores.shape
    spans = triton.cdiv(count, SPAN)
    width = HIGHEST - LOWEST
    low = scores.new_full((rows, 1), LOWEST, dtype=torch.float64)
    partial = low.new_empty(rows, spans, LEVELS)
    rungs = torch.arange(1, LEVELS + 1, dtype=low.dtype, device=low.device)
    for _ in range(PASSES):
        width /= LEVELS
        operands = scores.contiguous(), (low + rungs * width).exp(), partial
        spend[(rows * spans,)](*operands, float(floor), count, spans, LEVELS, BLOCK, SPAN)
        low += (partial.sum(1) > budget).sum(1, keepdim=True, dtype=low.dtype) * width
    return (low[:, 0] + width).exp(), reference.raised_floor(scores, budget, floor)


@kernel()
def mark_drawn(
    scores: tl.tensor,
    levels: tl.tensor,
    floors: tl.tensor,
    drawn: tl.tensor,
    key: tl.int64,
    count: tl.tensor,
    total: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    """Mark the blocks whose uniform number is below their probability."""
    blocks = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    inside = blocks < total
    uniform = _random_bits(key, blocks).to(tl.float64) / 9007199254740992
    level = tl.load(levels + blocks // count, mask=inside, other=1.0)
    below = uniform * level < tl.load(scores + blocks, mask=inside, other=0.0)
    below |= uniform < tl.load(floors + blocks // count, mask=inside, other=0.0)
    tl.store(drawn + blocks, below, mask=inside)


def draw_independently(
    scores: Tensor, level: Tensor, floor: Tensor, key: int, expected: int | None = None
) -> Tensor:
    """As the reference. Given the expected number, the list has a fixed length, padded with −1."""
    drawn = scores.new_empty(scores.numel(), dtype=torch.bool)
    operands = scores.contiguous(), level, floor, drawn, key, scores.shape[1], len(drawn)
    mark_drawn[(triton.cdiv(len(drawn), BLOCK),)](*operands, BLOCK)
    if expected is None:
        return drawn.nonzero()[:, 0]
    # A draw overruns this with a probability below 10⁻²⁰.
    room = min(len(drawn), expected + 10 * math.isqrt(expected) + 50)
    return torch.nonzero_static(drawn, size=room)[:, 0]

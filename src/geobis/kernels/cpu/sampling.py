"""Random numbers, the water level, and independent draws."""

from typing import Any

import numpy as np

from geobis.kernels.cpu.simd import kernel, part

_TINY = np.finfo(np.float64).tiny
# Sums are split across this many independent lanes, in an order that threads do not change.
_LANES = 64


@part
def _random_bits(key: int, position: int) -> Any:
    bits = np.uint64(key) + np.uint64(position + 1) * np.uint64(0x9E3779B97F4A7C15)
    bits = (bits ^ (bits >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    bits = (bits ^ (bits >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return np.int64((bits ^ (bits >> np.uint64(31))) >> np.uint64(11))


@kernel
def random_bits(keys: Any, bits: Any) -> None:
    """SplitMix64, addressed by position. Each key fills a row."""
    for row in range(len(keys)):
        for position in range(bits.shape[1]):
            bits[row, position] = _random_bits(keys[row], position)


@part
def _tally(scores: Any, lower: float, upper: float, sums: Any) -> tuple[int, int, float]:
    """How many scores are at most `lower`, how many at least `upper`, and the sum of the rest."""
    floored = capped = 0
    sums[:] = 0.0
    for base in range(0, len(scores), _LANES):
        piece = scores[base : base + _LANES]
        for lane in range(len(piece)):
            score = np.float64(piece[lane])
            floored += 1 if (score <= lower) & (score < upper) else 0
            capped += 1 if score >= upper else 0
            sums[lane] += score if (score > lower) & (score < upper) else 0.0
    rest = 0.0
    for lane in range(_LANES):
        rest += sums[lane]
    return floored, capped, rest


@kernel
def water_level(
    first_row: int, last_row: int, scores: Any, budget: int, floor: float, levels: Any, floors: Any
) -> None:
    """Solve Σ clip(score / level, floor, 1) = budget without sorting.

    For a fixed capped set, the floored set only grows as the level is refined. Leaving caps out
    can only overstate the level, so a score above it is truly capped, and that set only grows too.
    """
    sums = np.empty(_LANES)
    for row in range(first_row, last_row):
        floors[row], level = floor, np.inf
        zeros, capped, rest = _tally(scores[row], 0.0, level, sums)
        while rest > 0.0 and budget - capped > zeros * floor:
            upper, floored = level, zeros
            level = rest / (budget - capped - floored * floor)
            while floor > 0.0:
                more, _, rest = _tally(scores[row], level * floor, upper, sums)
                if more <= floored or rest == 0.0 or budget - capped <= more * floor:
                    break
                floored = more
                level = rest / (budget - capped - floored * floor)
            _, more, rest = _tally(scores[row], 0.0, level, sums)
            if more <= capped:
                break
            capped = more
        if floor > 0.0 and zeros > 0:
            floors[row] = max(floor, (budget - scores.shape[1] + zeros) / zeros)
        # With room for every nonzero score, take each surely, whatever the rounding above.
        roomy = scores.shape[1] - zeros + zeros * floor <= budget
        levels[row] = _TINY if roomy else max(level, _TINY)


@kernel
def draw_independently(
    first_block: int, last_block: int, scores: Any, levels: Any, floors: Any, key: int, drawn: Any
) -> None:
    """Mark the blocks, counted across rows, whose uniform number is below their probability."""
    count = scores.shape[1]
    for row in range(first_block // count, -(-last_block // count)):
        begin = max(first_block - row * count, 0)
        end = min(last_block - row * count, count)
        piece, marks = scores[row, begin:end], drawn[row, begin:end]
        level = levels[row]
        floor = floors[row]
        base = row * count + begin
        for block in range(len(piece)):
            uniform = _random_bits(key, base + block) * 2.0**-53
            marks[block] = (uniform * level < piece[block]) | (uniform < floor)

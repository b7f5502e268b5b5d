"""Every kernel in plain PyTorch: the definition, the test oracle, and the path for any device."""

import math

import torch
from torch import Tensor

from geobis.kernels.operands import (
    GENERATOR_CAP,
    SINGLE_PRECISION_NORM,
    CellStep,
    MomentumUpdate,
    Scale,
    gated,
    precise,
    widen,
)
from geobis.kernels.pairs import cell_slots
from geobis.kernels.rotations import INCREMENTS

# Whether the host should avoid waiting for this backend's results.
ASYNCHRONOUS = False
# The constants of the SplitMix64 generator, as signed integers.
GOLDEN = 0x9E3779B97F4A7C15 - 2**64
FIRST_MIXER = 0xBF58476D1CE4E5B9 - 2**64
SECOND_MIXER = 0x94D049BB133111EB - 2**64
# Larger cells are rotated by library calls, in the matrix's own precision where that is safe.
LARGEST_SMALL_CELL = 128


def random_bits(key: int, count: int, like: Tensor) -> Tensor:
    """`count` uniform integers below 2⁵³, each a function of `key` and its position alone."""

    def shifted(bits: Tensor, places: int) -> Tensor:
        return (bits >> places) & ((1 << 64 - places) - 1)

    bits = torch.arange(1, count + 1, device=like.device) * GOLDEN + key
    bits = (bits ^ shifted(bits, 30)) * FIRST_MIXER
    bits = (bits ^ shifted(bits, 27)) * SECOND_MIXER
    return shifted(bits ^ shifted(bits, 31), 11)


def random_orders(key: int, count: int, rows: int, like: Tensor) -> Tensor:
    """`count` uniform permutations of `rows` rows."""
    return random_bits(key, count * rows, like).view(count, rows).argsort()


def row_sizes(matrices: Tensor) -> Tensor:
    """The root mean square of each row, without overflow. Not finite where the row is not."""
    norms = torch.linalg.vector_norm(widen(matrices), dim=-1)
    return (norms / math.sqrt(matrices.shape[-1])).to(matrices.real.dtype)


def transpose(source: Tensor, target: Tensor) -> None:
    """Write each matrix of `source`, transposed, to `target`."""
    target.copy_(source.mT)


def update_momentum(momentum: Tensor, update: MomentumUpdate, healthy: Tensor | None) -> Tensor:
    """Apply the update in place, unless `healthy` is false, and return what the step follows."""
    gradient, decay, gain, pace, growth = update
    if update.is_usual and healthy is None:
        return momentum.mul_(decay).add_(gradient, alpha=gain)
    followed = stored = (momentum * decay).add_(gradient, alpha=gain)
    if not update.is_usual:
        weight = pace if isinstance(pace, float) else pace.view(-1, 1, 1).to(momentum.dtype)
        stored = (momentum * growth).lerp_(followed, weight)
    momentum.copy_(gated(healthy, stored, momentum))
    return gated(healthy, followed, momentum)


def denominators(scale: Scale) -> Tensor:
    """The divisor of every generator entry, of shape (..., rows, rows)."""
    outer = scale.spread[..., :, None] * scale.lengths[..., None, :]
    return torch.hypot(outer, outer.mT).add_(scale.offset)


def generators(product: Tensor, scale: Scale) -> Tensor:
    """The skew matrices (P − Pᴴ) / denominators, from the products P = MXᴴ."""
    return (product - product.mH).div_(denominators(scale))


def _pair_values(entries: Tensor, row_norms: Tensor) -> Tensor:
    rows = entries.shape[-1]
    first, second = torch.triu_indices(rows, rows, 1, device=entries.device)
    return entries[:, first, second].abs() * torch.hypot(row_norms[:, first], row_norms[:, second])


def pair_scores(product: Tensor, scale: Scale, row_norms: Tensor) -> Tensor:
    """The norm of each Givens block, of shape (count, pairs)."""
    return _pair_values(generators(product, scale), row_norms)


def proxy_scores(sizes: Tensor, scale: Scale, row_norms: Tensor) -> Tensor:
    """The block norms to expect from momentum rows of these sizes, pointing nowhere special."""
    typical = denominators(Scale(sizes, row_norms, 0.0))
    return _pair_values(typical / denominators(scale), row_norms)


def pair_products(momentum: Tensor, point: Tensor, first: Tensor, second: Tensor) -> Tensor:
    """M_i·X_j − X_i·M_j for the given rows, counted across the batch."""
    momentum, point = momentum.flatten(0, 1), point.flatten(0, 1)
    return (momentum[first] * point[second] - point[first] * momentum[second]).sum(-1)


def rotate_pairs(point: Tensor, first: Tensor, second: Tensor, angles: Tensor) -> None:
    """Turn row `first` towards row `second` by each angle in turn, in place.

    Each rotation is three shears: with (cos, sin), a small angle's cosine rounds to 1, and the
    rows grow.
    """
    rows = point.flatten(0, 1)
    tangents, sines = (angles / 2).tan().to(rows.dtype), angles.sin().to(rows.dtype)
    waiting = torch.arange(len(angles), device=rows.device)
    while len(waiting):
        # Rotations that are next in line on both of their rows commute.
        next_in_line = waiting.new_full((len(rows),), len(angles))
        for side in (first, second):
            next_in_line.scatter_reduce_(0, side[waiting], waiting, "amin")
        ready = next_in_line[first[waiting]].minimum(next_in_line[second[waiting]]) == waiting
        now, waiting = waiting[ready], waiting[~ready]
        upper = rows[first[now]] + tangents[now, None] * rows[second[now]]
        lower = rows[second[now]] - sines[now, None] * upper
        rows[first[now]], rows[second[now]] = upper + tangents[now, None] * lower, lower


def _cell_increments(
    point: Tensor, momentum: Tensor, scale: Scale, step: CellStep, retraction: str
) -> Tensor:
    """R − I for cells of shape (count, cells, size, columns)."""
    generator = generators(momentum @ point.mH, scale)
    weight = step.weight if isinstance(step.weight, float) else step.weight.view(-1, 1, 1)
    if generator.is_complex():
        # Every partition holds the imaginary diagonal, so it takes no sampling weight.
        generator.diagonal(dim1=-2, dim2=-1).div_(weight)
    norms = torch.linalg.vector_norm(widen(generator), dim=(-2, -1)).unsqueeze(-1)
    factors = (GENERATOR_CAP / norms).clamp(max=weight * step.step_size)
    if point.shape[-2] <= LARGEST_SMALL_CELL or (norms * factors).max() > SINGLE_PRECISION_NORM:
        generator = widen(generator)
    generator *= -factors.unsqueeze(-1).to(generator.real.dtype)
    return gated(step.healthy, INCREMENTS[retraction](generator).to(point.dtype), 0.0)


def step_cells(step: CellStep, cells: int, retraction: str) -> None:
    """Rotate each cell of rows by the retraction of its part of the generator."""
    point, momentum, (spread, lengths, offset) = step.point, step.momentum, step.scale
    if step.update is not None:
        momentum = update_momentum(momentum, step.update, step.healthy)
    if cells == 1:
        whole, scale = point[:, None], Scale(spread[:, None], lengths[:, None], offset)
        whole += _cell_increments(whole, momentum[:, None], scale, step, retraction) @ whole
        return
    slots, real = cell_slots(point.shape[1], cells, point.device)
    batch = torch.arange(len(point), device=point.device)[:, None, None]
    rows = step.order[:, slots]
    # A short cell is padded with a zero row, which neither moves nor moves another.
    packed = point[batch, rows] * real[..., None]
    pushes = momentum[batch, rows] * real[..., None]
    scale = Scale(spread[batch, rows], lengths[batch, rows], offset)
    change = _cell_increments(packed, pushes, scale, step, retraction) @ packed
    targets = (batch * point.shape[1] + rows).flatten()
    point.flatten(0, 1).index_add_(0, targets, change.flatten(0, 2))


def fill(scores: Tensor, level: Tensor, floor: Tensor) -> Tensor:
    """The probabilities clip(scores / level, floor, 1)."""
    return (scores / level).clamp_(max=1).clamp_(min=floor)


def raised_floor(scores: Tensor, budget: int, floor: float) -> Tensor:
    """Each row's floor, raised to spend what is left when every nonzero score is capped."""
    zeros = (scores == 0).sum(-1).to(precise(scores))
    spare = (budget - scores.shape[1] + zeros) / zeros.clamp(min=1)
    return (spare * (floor > 0)).clamp(min=floor)


def water_level(scores: Tensor, budget: int, floor: float) -> tuple[Tensor, Tensor]:
    """For each row of scores, the level and floor at which `fill` sums to the budget."""
    limits = torch.finfo(precise(scores))
    scores = widen(scores)
    floors = scores.new_full((len(scores), 1), floor)
    low = torch.full_like(floors, math.log(limits.tiny))
    high = torch.full_like(floors, math.log(limits.max) - 1)
    # Bisection takes a fixed number of passes, so the host never waits for the device.
    for _ in range(62):
        middle = (low + high) / 2
        overspent = fill(scores, middle.exp(), floors).sum(-1, keepdim=True) > budget
        low, high = torch.where(overspent, middle, low), torch.where(overspent, high, middle)
    return high.exp()[:, 0], raised_floor(scores, budget, floor)


def draw_independently(
    scores: Tensor, level: Tensor, floor: Tensor, key: int, expected: int | None = None
) -> Tensor:
    """Flat indices of the blocks whose own uniform number falls below their probability.

    A caller that gives the expected number of them accepts a list padded with −1.
    """
    uniform = random_bits(key, scores.numel(), scores).view_as(scores).to(level.dtype) * 2.0**-53
    return (uniform < fill(scores, level[:, None], floor[:, None])).flatten().nonzero()[:, 0]

"""Every kernel in plain PyTorch: the definition, the test oracle, and the path for any device.

`protocol.Backend` says what each one is for.
"""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from geobis.kernels import is_accelerated
from geobis.kernels.matrices import Matrices
from geobis.kernels.operands import (
    GENERATOR_CAP,
    JUST_GRADIENT,
    LARGEST_SMALL_CELL,
    SINGLE_PRECISION_NORM,
    AllReduce,
    CellStep,
    Direction,
    Mix,
    RowSpace,
    RowStep,
    gated,
)
from geobis.kernels.pairs import cell_slots
from geobis.kernels.rotations import INCREMENTS
from geobis.kernels.signs import matrix_sign, skew_sign
from geobis.kernels.transfers import upload
from geobis.kernels.widths import precise, widen

ASYNCHRONOUS = False
# Entries taken at once where temporaries of the whole size would outweigh the weight.
CHUNK = 2**20
# The constants of the SplitMix64 generator, as signed integers.
GOLDEN = 0x9E3779B97F4A7C15 - 2**64
FIRST_MIXER = 0xBF58476D1CE4E5B9 - 2**64
SECOND_MIXER = 0x94D049BB133111EB - 2**64


def random_bits(key: int | Tensor, count: int, like: Tensor) -> Tensor:
    def shifted(bits: Tensor, places: int) -> Tensor:
        return (bits >> places) & ((1 << 64 - places) - 1)

    bits = torch.arange(1, count + 1, device=like.device) * GOLDEN + key
    bits = (bits ^ shifted(bits, 30)) * FIRST_MIXER
    bits = (bits ^ shifted(bits, 27)) * SECOND_MIXER
    return shifted(bits ^ shifted(bits, 31), 11)


def random_orders(
    keys: Sequence[int], count: int, rows: int, like: Tensor, turn: Tensor | None = None
) -> Tensor:
    skipped = 0 if turn is None else turn.long() * (count * rows) * GOLDEN
    bits = random_bits(upload(keys, like.device)[:, None] + skipped, count * rows, like)
    return bits.view(-1, rows).argsort()


def peaks(tensors: Sequence[Tensor]) -> Tensor:
    real = [torch.view_as_real(t.resolve_conj()) if t.is_complex() else t for t in tensors]
    filled = [tensor if tensor.numel() else tensor.new_zeros(1) for tensor in real]
    return torch.stack(torch._foreach_norm(filled, math.inf))


def row_sizes(matrices: Tensor) -> Tensor:
    norms = torch.linalg.vector_norm(widen(matrices), dim=-1)
    return (norms / math.sqrt(matrices.shape[-1])).to(matrices.real.dtype)


def row_products(left: Matrices, right: Matrices) -> Tensor:
    pairs = _chunks(left.read(), right.read())
    return torch.cat(
        [torch.linalg.vecdot(widen(one), widen(other)).real for one, other in pairs], 1
    )


def combine(
    targets: Matrices,
    keep: Tensor,
    sources: Matrices | None = None,
    gain: Tensor | None = None,
    healthy: Tensor | None = None,
) -> None:
    stack = targets.read()
    real = targets.like.dtype.to_real()
    stack *= gated(healthy, keep, 1.0)[..., None].to(real)
    if sources is not None and gain is not None:
        added = gated(healthy, sources.read(), 0.0)
        stack.addcmul_(added, gated(healthy, gain, 0.0)[..., None].to(real))
    targets.write(stack)


def transpose(sources: Matrices, targets: Matrices) -> None:
    turned = sources.read().mT
    parts = len(targets.parts)
    # A list is copied in one launch only if each pair lies alike in memory.
    torch._foreach_copy_(
        targets.stacks(), (turned.contiguous() if parts > 1 else turned).chunk(parts)
    )


def adopt(masters: Matrices, halves: Matrices) -> Tensor:
    exact, rounded = masters.read(), halves.read()
    differs = exact.to(halves.parts[0].dtype) != rounded
    masters.write(torch.where(differs, rounded, exact))
    return differs.any(2)


def _by_matrix(weight: float | Tensor, dtype: torch.dtype | None = None) -> float | Tensor:
    return weight.view(-1, 1, 1).to(dtype) if isinstance(weight, Tensor) else weight


def mix_tensors(
    momentum: Tensor, gradient: Tensor, followed: Mix, stored: Mix, healthy: Tensor | None
) -> Tensor:
    """`mix`, for tensors of any one shape."""

    def mixed(weights: Mix, out: Tensor | None = None) -> Tensor:
        old, new = (_by_matrix(weight, momentum.dtype) for weight in weights.weights())
        total = torch.mul(momentum, old, out=out)
        return (
            total.add_(gradient * new)
            if isinstance(new, Tensor)
            else total.add_(gradient, alpha=new)
        )

    if stored is followed and healthy is None:
        return mixed(stored, momentum)
    result = mixed(followed)
    momentum.copy_(gated(healthy, mixed(stored), momentum))
    return gated(healthy, result, momentum)


def mix(
    direction: Direction, points: Matrices | None = None, along: Tensor | None = None
) -> Matrices:
    stack = direction.gradient
    if direction.momentum is None and direction.followed is JUST_GRADIENT and points is None:
        return stack
    gradient = stack.stored.read()
    if points is not None and along is not None:
        gradient = gradient.addcmul(points.read(), along[..., None].to(gradient.dtype), value=-1)
    if direction.momentum is None:
        followed = gradient * _by_matrix(direction.followed.weights()[1], gradient.dtype)
    else:
        momentum = direction.momentum.stored.read()
        weights = direction.followed, direction.stored
        followed = mix_tensors(momentum, gradient, *weights, direction.healthy)
        direction.momentum.stored.write(momentum)
        followed = followed.clone() if points and followed is momentum else followed
    return Matrices([followed], stack.shape, stack.transposed)


def probe_generators(
    points: Matrices,
    vectors: Matrices,
    probes: Tensor,
    over_rows: AllReduce | None = None,
    over_columns: AllReduce | None = None,
) -> Tensor:
    point, vector = points.read(), vectors.read()
    columns = probes.T.to(point.dtype)
    sums = torch.stack([(point.mH @ columns).mT, (vector.mH @ columns).mT], 1)
    sums = (over_rows(sums) if over_rows else sums).mT
    products = vector @ sums[:, 0] - point @ sums[:, 1]
    return row_sizes(over_columns(products) if over_columns else products)


def generators(product: Tensor, scales: Tensor) -> Tensor:
    """The skew matrices (P − Pᴴ)_ij / hypot(s_i, s_j), from the products P = VXᴴ."""
    return (product - product.mH).div_(torch.hypot(scales[..., None], scales[..., None, :]))


def _pair_values(entries: Tensor, row_norms: Tensor) -> Tensor:
    rows = entries.shape[-1]
    first, second = torch.triu_indices(rows, rows, 1, device=entries.device)
    return entries[:, first, second].abs() * torch.hypot(row_norms[:, first], row_norms[:, second])


def pair_scores(product: Tensor, scales: Tensor, row_norms: Tensor) -> Tensor:
    return _pair_values(generators(product, scales), row_norms)


def proxy_scores(sizes: Tensor, scales: Tensor, row_norms: Tensor) -> Tensor:
    outer = sizes[..., None] * row_norms[..., None, :]
    typical = torch.hypot(outer, outer.mT) / torch.hypot(scales[..., None], scales[..., None, :])
    return _pair_values(typical, row_norms)


def pair_products(vectors: Tensor, point: Tensor, first: Tensor, second: Tensor) -> Tensor:
    vectors, point = vectors.flatten(0, 1), point.flatten(0, 1)
    pairs = zip(
        *(rows.split(max(CHUNK // point.shape[1], 1)) for rows in (first, second)), strict=True
    )
    return torch.cat([(vectors[i] * point[j] - point[i] * vectors[j]).sum(-1) for i, j in pairs])


def rotate_pairs(point: Tensor, first: Tensor, second: Tensor, angles: Tensor) -> None:
    """In the order given, each as three shears: a small angle's cosine would round to 1."""
    rows = point.flatten(0, 1)
    tangents, sines = (angles / 2).tan().to(rows.dtype), angles.sin().to(rows.dtype)
    waiting = torch.arange(len(angles), device=rows.device)
    while len(waiting):
        # Rotations that are next in line on both of their rows commute.
        next_in_line = waiting.new_full((len(rows),), len(angles))
        for side in (first, second):
            next_in_line.scatter_reduce_(0, side[waiting], waiting, "amin")
        ready = next_in_line[first[waiting]].minimum(next_in_line[second[waiting]]) == waiting
        now = waiting[ready]
        waiting = waiting[~ready]
        upper = rows[first[now]] + tangents[now, None] * rows[second[now]]
        lower = rows[second[now]] - sines[now, None] * upper
        rows[first[now]], rows[second[now]] = upper + tangents[now, None] * lower, lower


class _Cells:
    """Takes stacks of rows apart into cells, of shape (count, cells, size, ...)."""

    def __init__(self, order: Tensor, cells: int, ordered: bool = False) -> None:
        # The order of a single cell matters only to `CellStep.on_products`.
        self.whole = cells == 1 and not ordered
        if not self.whole:
            (count, rows), device = order.shape, order.device
            slots, self.real = cell_slots(rows, cells, device)
            firsts = torch.arange(count, device=device) * rows
            self.rows = order[:, slots] + firsts[:, None, None]

    def take(self, stack: Tensor) -> Tensor:
        return stack[:, None] if self.whole else stack.flatten(0, 1)[self.rows]

    def take_padded(self, stack: Tensor) -> Tensor:
        """A short cell is padded with a zero row, which neither moves nor moves another."""
        return self.take(stack) if self.whole else self.take(stack) * self.real[..., None]

    def add(self, stack: Tensor, change: Tensor) -> None:
        if self.whole:
            stack += change[:, 0]
        else:
            stack.flatten(0, 1).index_add_(0, self.rows.flatten(), change.flatten(0, 2))


def _solve_cells(products: Tensor, scales: Tensor, step: CellStep) -> Tensor:
    """R − I for each cell."""
    generator = generators(step.on_products(products) if step.on_products else products, scales)
    if step.signed:
        generator = skew_sign(generator)
    weight = _by_matrix(step.weight)
    if generator.is_complex():
        # Every partition holds the imaginary diagonal, so it takes no sampling weight.
        generator.diagonal(dim1=-2, dim2=-1).div_(weight)
    norms = torch.linalg.vector_norm(widen(generator), dim=(-2, -1)).unsqueeze(-1)
    factors = (GENERATOR_CAP / norms).clamp(max=weight * _by_matrix(step.step_size))
    if step.cell_size <= LARGEST_SMALL_CELL or (norms * factors).max() > SINGLE_PRECISION_NORM:
        generator = widen(generator)
    generator *= -factors.unsqueeze(-1).to(generator.real.dtype)
    increments = INCREMENTS[step.retraction](generator).to(products.dtype)
    return gated(step.direction.healthy, increments, 0.0)


def turn_cells(step: CellStep) -> None:
    cells = _Cells(step.order, step.cells, bool(step.on_products))
    followed = mix(step.direction).read()
    products = cells.take_padded(followed) @ cells.take_padded(step.points.read()).mH
    increments = _solve_cells(products, cells.take(step.scales), step)
    for matrices in (step.points, *step.direction.carried):
        cells.add(stack := matrices.read(), increments @ cells.take_padded(stack))
        matrices.write(stack)


def sign_cells(vectors: Tensor, order: Tensor, cell_count: int) -> None:
    cells = _Cells(order, cell_count, ordered=True)
    tiny = torch.finfo(vectors.dtype).tiny
    taken = cells.take_padded(vectors)
    taken /= taken.abs().amax((1, 2, 3), keepdim=True).clamp_(min=tiny)
    cells.add(vectors.zero_(), matrix_sign(taken.flatten(0, 1)).view_as(taken))


def _chunks(*stacks: Tensor) -> Iterator[tuple[Tensor, ...]]:
    entries = CHUNK * (16 if is_accelerated(stacks[0]) else 1)
    rows = max(entries // stacks[0][:, 0].numel(), 1)
    return zip(*(stack.split(rows, 1) for stack in stacks), strict=True)


def frame_sizes(space: RowSpace, points: Matrices, gradient: Matrices) -> Tensor:
    chunks = _chunks(points.points(), gradient.read())
    return torch.cat([row_sizes(space.coordinates(*chunk)) for chunk in chunks], 1)


def mix_in_frame(space: RowSpace, points: Matrices, direction: Direction) -> Tensor:
    followed = points.like.new_empty(points.shape)
    momenta = (direction.momentum or points).read()
    for point, gradient, momentum, target in _chunks(
        points.points(), direction.gradient.read(), momenta, followed
    ):
        slope = space.coordinates(point, gradient)
        if direction.momentum is None:
            target.copy_(slope * _by_matrix(direction.followed.weights()[1]))
        else:
            momentum.copy_(space.tangent(point, momentum))
            target.copy_(mix_tensors(momentum, slope, direction.followed, direction.stored, None))
    if direction.momentum is not None:
        direction.momentum.write(momenta)
    return followed


def retract_rows(space: RowSpace, rows: Tensor, radii: Tensor, *step: Any) -> Tensor:
    """`RowSpace.retract`, for rows that are multiples of points. One that stays keeps its bits."""
    points = rows / radii[..., None]
    arrived = space.retract(points, *step)
    return rows.where(arrived == points, arrived * radii[..., None])


def move_rows(step: RowStep) -> None:
    space, points, direction, scales = step[:4]
    table = points.read()
    followed = mix_in_frame(space, points, direction).div_(scales[..., None])
    radii = points.row_radii()
    for rows, own, tangent in _chunks(table, radii, followed):
        rows.copy_(retract_rows(space, rows, own, tangent, step.step_size, step.retraction))
    points.write(table)


def fill(scores: Tensor, level: Tensor, floor: Tensor) -> Tensor:
    """The probabilities clip(scores / level, floor, 1)."""
    return (scores / level).clamp_(max=1).clamp_(min=floor)


def raised_floor(scores: Tensor, budget: int, floor: float) -> Tensor:
    """Each row's floor, raised to spend what is left when every nonzero score is capped."""
    zeros = (scores == 0).sum(-1).to(precise(scores))
    spare = (budget - scores.shape[1] + zeros) / zeros.clamp(min=1)
    return (spare * (floor > 0)).clamp(min=floor)


def water_level(scores: Tensor, budget: int, floor: float) -> tuple[Tensor, Tensor]:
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
    uniform = random_bits(key, scores.numel(), scores).view_as(scores).to(level.dtype) * 2.0**-53
    return (uniform < fill(scores, level[:, None], floor[:, None])).flatten().nonzero()[:, 0]


def advance_states(tape: Tensor, weights: Tensor, bias: Tensor, signed: bool) -> None:
    for entering, state in zip(tape, tape[1:, :, : len(bias)], strict=False):
        with torch.autocast(tape.device.type, enabled=False):
            total = entering @ weights.T
        state.copy_(total.sign() * (total.abs() + bias).relu() if signed else (total + bias).relu())


def retrace_states(tape: Tensor, recurrent: Tensor, upstream: Tensor) -> tuple[Tensor, Tensor]:
    signs = tape[1:, :, : len(recurrent)].sign()
    errors = torch.zeros_like(signs)
    errors[-len(upstream) :] = upstream
    for time in reversed(range(len(errors))):
        # Both activations have the slope 1 wherever their output is not 0.
        errors[time].mul_(signs[time].abs())
        if time:
            errors[time - 1].addmm_(errors[time], recurrent)
    return errors, (errors * signs).sum((0, 1))

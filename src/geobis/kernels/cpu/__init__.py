"""Launchers for the Numba kernels. `geobis.kernels.reference` says what each one computes."""

import math
from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor

from geobis.kernels import reference
from geobis.kernels.cpu import (
    dense,
    givens,
    mixing,
    partition,
    recurrence,
    rows,
    sampling,
    tables,
    whitening,
)
from geobis.kernels.cpu.memory import (
    ELEMENTS,
    address_table,
    array,
    by_row,
    mix_weights,
    storage,
    widened,
)
from geobis.kernels.cpu.simd import STRIP_BYTES
from geobis.kernels.cpu.threads import GRAIN, in_parallel
from geobis.kernels.matrices import Matrices
from geobis.kernels.operands import (
    GENERATOR_CAP,
    LARGEST_SMALL_CELL,
    SINGLE_PRECISION_NORM,
    CellStep,
    Direction,
    RowSpace,
    RowStep,
)
from geobis.kernels.pairs import pair_count
from geobis.kernels.signs import skew_sign

ASYNCHRONOUS = False
# For each size of float, the unsigned integer that masks its sign.
_SIGN_MASKS = {size: np.dtype(f"u{size}").type(2 ** (8 * size - 1) - 1) for size in (2, 4, 8)}

probe_generators = partition.probe_generators


def random_bits(key: int, count: int, like: Tensor) -> Tensor:
    sampling.random_bits(np.array([key], np.int64), bits := np.empty((1, count), np.int64))
    return torch.from_numpy(bits[0])


def random_orders(
    keys: Sequence[int], count: int, rows: int, like: Tensor, turn: Tensor | None = None
) -> Tensor:
    if turn is not None:
        return reference.random_orders(keys, count, rows, like, turn)
    sampling.random_bits(
        np.array(keys, np.int64), bits := np.empty((len(keys), count * rows), np.int64)
    )
    return torch.from_numpy(bits.reshape(-1, rows).argsort())


def peaks(tensors: Sequence[Tensor]) -> Tensor:
    dtype = tensors[0].dtype
    sizes = [tensor.numel() for tensor in tensors]
    table = np.array([[tensor.data_ptr() for tensor in tensors], sizes], np.int64)
    entries = sum(sizes)
    mask = _SIGN_MASKS[dtype.itemsize]
    # Each share of the work has a row of its own.
    shares = torch.get_num_threads() if entries > GRAIN else 1
    found = np.zeros((shares, len(sizes)), mask.dtype)
    in_parallel(rows.peaks, shares, entries, table, entries, mask, found)
    largest = found[0] if shares == 1 else found.max(0)
    return torch.from_numpy(largest).view(dtype)


def row_sizes(matrices: Tensor) -> Tensor:
    source = array(matrices)
    sizes = np.empty(source.shape[:-1], source.dtype)
    in_parallel(
        rows.row_sizes,
        sizes.size,
        source.size,
        source.ctypes.data,
        source.shape[-1],
        sizes.reshape(-1),
    )
    return torch.from_numpy(sizes)


def row_products(left: Matrices, right: Matrices) -> Tensor:
    pair = widened(left), widened(right)
    sums = np.empty((left.count, left.rows, -(-left.columns // rows.RUN)))
    arguments = address_table(*pair), left.columns, ELEMENTS[left.like.dtype], sums
    in_parallel(rows.row_products, sums.size, math.prod(left.shape), *arguments)
    return torch.from_numpy(sums.sum(2))


def combine(
    targets: Matrices,
    keep: Tensor,
    sources: Matrices | None = None,
    gain: Tensor | None = None,
    healthy: Tensor | None = None,
) -> None:
    count, height, width = targets.shape
    like = ELEMENTS[targets.like.dtype]
    numbers = by_row(keep, count), by_row(gain, count) * (sources is not None)
    arguments = address_table(targets, sources or targets), height, width, like, *numbers
    tasks = count * height * -(-width // rows.RUN)
    in_parallel(rows.combine, tasks, count * height * width, *arguments)


def transpose(sources: Matrices, targets: Matrices) -> None:
    count, height, width = sources.shape
    sources = widened(sources)
    arguments = address_table(sources, targets), height, width, ELEMENTS[sources.like.dtype]
    in_parallel(rows.transpose, count * -(-width // rows.BAND), count * height * width, *arguments)


def adopt(masters: Matrices, halves: Matrices) -> Tensor:
    if halves.parts[0].dtype is not torch.bfloat16:
        return reference.adopt(masters, halves)
    entries = masters.rows * masters.columns
    places = address_table(masters, halves)
    changed = np.empty((masters.count, -(-entries // rows.RUN)), np.bool_)
    in_parallel(rows.adopt, changed.size, masters.count * entries, places, entries, changed)
    return torch.from_numpy(changed)


def _transposed(squares: Tensor) -> Tensor:
    result = squares.new_empty(squares.shape)
    transpose(Matrices.of(squares.contiguous()), Matrices.of(result))
    return result


def mix(
    direction: Direction, points: Matrices | None = None, along: Tensor | None = None
) -> Matrices:
    gradient = widened(direction.gradient, torch.bfloat16)
    momentum = direction.momentum
    if momentum is None:
        return reference.mix(direction, points, along)
    count, height, width = gradient.stored.shape
    followed = momentum
    if direction.stored is not direction.followed or points:
        followed = Matrices(
            [momentum.like.new_empty(gradient.shape)], gradient.shape, gradient.transposed
        )
    places = address_table(gradient, momentum, followed, points)
    kinds = gradient.parts[0], momentum.like
    numbers = mix_weights(direction), by_row(along, count), height, width
    tasks = count * height * -(-width // rows.RUN)
    elements = (ELEMENTS[k.dtype] for k in kinds)
    in_parallel(mixing.mix_rows, tasks, count * height * width, places, *numbers, *elements)
    return followed


def _score_pairs(kernel: Callable[..., None], *operands: Tensor) -> Tensor:
    count, height = operands[-1].shape
    scores = operands[-1].new_empty(count, pair_count(height))
    in_parallel(kernel, count * height, 4 * scores.numel(), *map(array, operands), scores.numpy())
    return scores


def pair_scores(product: Tensor, scales: Tensor, row_norms: Tensor) -> Tensor:
    return _score_pairs(givens.pair_scores, product, _transposed(product), scales, row_norms)


def proxy_scores(sizes: Tensor, scales: Tensor, row_norms: Tensor) -> Tensor:
    return _score_pairs(givens.proxy_scores, sizes, scales, row_norms)


def pair_products(vectors: Tensor, point: Tensor, first: Tensor, second: Tensor) -> Tensor:
    result = point.new_empty(len(first))
    arguments = storage(vectors), storage(point), array(first), array(second), result.numpy()
    in_parallel(givens.pair_products, len(first), len(first) * point.shape[-1], *arguments)
    return result


def rotate_pairs(point: Tensor, first: Tensor, second: Tensor, angles: Tensor) -> None:
    shears = torch.stack([(angles / 2).tan(), angles.sin()]).to(point.dtype)
    panels = -(-point.shape[-1] * point.itemsize // STRIP_BYTES)
    work = point.numel() + len(first) * point.shape[-1]
    arguments = storage(point), array(first), array(second), shears.numpy()
    in_parallel(givens.rotate_pairs, panels, work, *arguments)


def turn_cells(step: CellStep) -> None:
    size = -(-step.points.rows // step.cells)
    if step.retraction == "cayley" and size <= LARGEST_SMALL_CELL:
        partition.turn_cells(step, size)
    elif step.retraction == "cayley" and step.cells == 1 and not step.on_products:
        _turn_large_matrices(step)
    else:
        reference.turn_cells(step)


def _turn_large_matrices(step: CellStep) -> None:
    generator = mix(step.direction).read() @ step.points.tensor.mT
    arrays = [array(part) for part in (generator, _transposed(generator), step.scales)]
    in_parallel(dense.skew, step.scales.numel(), 4 * generator.numel(), *arrays)
    del arrays
    if step.signed:
        generator = skew_sign(generator)
    step_sizes = torch.as_tensor(step.weight, dtype=torch.float64, device="cpu") * step.step_size
    norms = row_sizes(row_sizes(generator)).double() * generator.shape[1]
    factors = (GENERATOR_CAP / norms).minimum(step_sizes)
    stacks = [matrices.tensor for matrices in (step.points, *step.direction.carried)]
    for half, norm, factor, *turned in zip(
        generator, norms, factors.tolist(), *stacks, strict=True
    ):
        dtype = torch.float64 if norm * factor > SINGLE_PRECISION_NORM else half.dtype
        dense.factor_(half := half.to(dtype).mul_(factor / 2))
        for matrix in turned:
            dense.cayley_(moved := matrix.to(dtype), half)
            matrix.copy_(moved)


def sign_cells(vectors: Tensor, order: Tensor, cell_count: int) -> None:
    count, height, width = vectors.shape
    size = -(-vectors.shape[1] // cell_count)
    if size > LARGEST_SMALL_CELL:
        reference.sign_cells(vectors, order, cell_count)
        return
    stack = storage(vectors).reshape(vectors.shape)
    work = count * height * (width + 8 * size) * (1 + size // 8)
    arguments = stack, array(order), partition.QUINTICS, cell_count
    in_parallel(whitening.sign_cells, count * cell_count, work, *arguments)


def _tables(space: RowSpace, points: Matrices, direction: Direction) -> tuple[object, ...]:
    assert not direction.gradient.is_half
    places = address_table(direction.gradient, direction.momentum, points)
    return tables.SPACES[space.kernel_name], places, by_row(points.radii, points.count)


def mix_in_frame(space: RowSpace, points: Matrices, direction: Direction) -> Tensor:
    if space.kernel_name not in tables.SPACES:
        return reference.mix_in_frame(space, points, direction)
    followed = points.like.new_empty(points.shape)
    arguments = *_tables(space, points, direction), mix_weights(direction), followed.numpy()
    in_parallel(tables.mix_in_frame, points.count * points.rows, 2 * followed.numel(), *arguments)
    return followed


def frame_sizes(space: RowSpace, points: Matrices, gradient: Matrices) -> Tensor:
    if space.kernel_name not in tables.SPACES:
        return reference.frame_sizes(space, points, gradient)
    sizes = np.empty(points.shape[:2], ELEMENTS[points.like.dtype].dtype)
    width = points.columns
    operands = _tables(space, points, Direction(gradient))
    blocks = points.count * -(-points.rows // tables.BLOCK)
    in_parallel(tables.frame_sizes, blocks, 2 * sizes.size * width, *operands, width, sizes)
    return torch.from_numpy(sizes)


def move_rows(step: RowStep) -> None:
    space, points, direction, scales, step_size, retraction = step
    if space.kernel_name not in tables.SPACES:
        reference.move_rows(step)
        return
    numbers = points.columns, step_size, *space.limits(points.like.dtype)
    operands = *_tables(space, points, direction), mix_weights(direction), array(scales)
    blocks = points.count * -(-points.rows // tables.BLOCK)
    work = 4 * math.prod(points.shape)
    in_parallel(
        tables.move_rows, blocks, work, *operands, tables.RETRACTIONS.index(retraction), *numbers
    )


def water_level(scores: Tensor, budget: int, floor: float) -> tuple[Tensor, Tensor]:
    levels, floors = np.empty(len(scores)), np.empty(len(scores))
    arguments = array(scores), budget, float(floor), levels, floors
    in_parallel(sampling.water_level, len(scores), scores.numel(), *arguments)
    return torch.from_numpy(levels), torch.from_numpy(floors)


def draw_independently(
    scores: Tensor, level: Tensor, floor: Tensor, key: int, expected: int | None = None
) -> Tensor:
    drawn = np.empty(scores.shape, np.bool_)
    arguments = array(scores), array(level), array(floor), key, drawn
    in_parallel(sampling.draw_independently, drawn.size, drawn.size, *arguments)
    return torch.from_numpy(np.flatnonzero(drawn))


def advance_states(tape: Tensor, weights: Tensor, bias: Tensor, signed: bool) -> None:
    tasks = -(-tape.shape[1] // recurrence.GROUP)
    operands = tape.numpy(), recurrence.packed(weights.T), array(bias), signed
    in_parallel(recurrence.advance_states, tasks, tape.numel(), *operands)


def retrace_states(tape: Tensor, recurrent: Tensor, upstream: Tensor) -> tuple[Tensor, Tensor]:
    errors = tape.new_empty(len(tape) - 1, *upstream.shape[1:])
    bias_gradients = tape.new_zeros(upstream.shape[1:])
    tasks = -(-tape.shape[1] // recurrence.GROUP)
    operands = tape.numpy(), recurrence.packed(recurrent), array(upstream)
    results = errors.numpy(), bias_gradients.numpy()
    in_parallel(recurrence.retrace_states, tasks, tape.numel(), *operands, *results)
    return errors, bias_gradients.sum(0)

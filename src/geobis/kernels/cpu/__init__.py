"""Launchers for the Numba kernels. `geobis.kernels.reference` says what each one computes."""

from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor

from geobis.kernels import reference
from geobis.kernels.cpu import cells, dense, givens, mixing, partition, rows, sampling, tables
from geobis.kernels.cpu.memory import (
    address_table,
    addresses,
    array,
    empty,
    is_addressable,
    mix_weights,
    storage,
)
from geobis.kernels.cpu.simd import STRIP_BYTES
from geobis.kernels.cpu.threads import in_parallel
from geobis.kernels.matrices import Matrices
from geobis.kernels.operands import (
    GENERATOR_CAP,
    LARGEST_SMALL_CELL,
    SINGLE_PRECISION_NORM,
    Blend,
    CellStep,
    RowSpace,
    RowStep,
)
from geobis.kernels.pairs import pair_count
from geobis.kernels.signs import skew_sign

ASYNCHRONOUS = False

probe_generators = partition.probe_generators


def _random_array(keys: Sequence[int], count: int) -> np.ndarray:
    bits = np.empty((len(keys), count), np.int64)
    sampling.random_bits(np.array(keys, np.int64), bits)
    return bits


def random_bits(key: int, count: int, like: Tensor) -> Tensor:
    return torch.from_numpy(_random_array([key], count)[0])


def random_orders(
    keys: Sequence[int], count: int, rows: int, like: Tensor, turn: Tensor | None = None
) -> Tensor:
    if turn is not None:
        return reference.random_orders(keys, count, rows, like, turn)
    return torch.from_numpy(_random_array(keys, count * rows).reshape(-1, rows).argsort())


def peaks(tensors: Sequence[Tensor]) -> Tensor:
    dtype, table, runs, entries = tensors[0].dtype, [], 0, 0
    for tensor in tensors:
        if not is_addressable(tensor, dtype):
            return reference.peaks(tensors)
        table.append((tensor.data_ptr(), size := tensor.numel(), runs))
        runs, entries = runs - (-size // rows.RUN), entries + size
    found, places = np.empty(runs, f"u{dtype.itemsize}"), np.array(table)
    magnitude = found.dtype.type(2 ** (8 * dtype.itemsize - 1) - 1)
    in_parallel(rows.peaks, runs, entries, places, magnitude, found)
    return torch.from_numpy(np.maximum.reduceat(found, places[:, 2])).view(dtype)


def row_sizes(matrices: Tensor) -> Tensor:
    source, sizes = array(matrices), empty(matrices.shape[:-1], matrices)
    arguments = source.ctypes.data, source.shape[-1], sizes.reshape(-1)
    in_parallel(rows.row_sizes, sizes.size, source.size, *arguments)
    return torch.from_numpy(sizes)


def row_products(left: Matrices, right: Matrices) -> Tensor:
    products, like = np.empty(left.shape[:2]), empty([0], left.like)
    arguments = address_table([left, right], left), left.columns, like, products
    in_parallel(rows.row_products, products.size, products.size * left.columns, *arguments)
    return torch.from_numpy(products)


def _scale_rows(sources: Matrices, numbers: Tensor, divide: bool, targets: Matrices) -> None:
    each = empty(sources.shape[:2], sources.like)
    each[:] = numbers.numpy()
    arguments = address_table([sources, targets], sources), sources.columns, each, divide
    in_parallel(rows.scale_rows, each.size, each.size * sources.columns, *arguments)


def divide_rows(sources: Matrices, divisors: Tensor) -> Tensor:
    _scale_rows(
        sources, divisors, True, Matrices.of(result := sources.like.new_empty(sources.shape))
    )
    return result


def scale_rows(
    sources: Matrices, factors: Tensor, targets: Matrices, healthy: Tensor | None = None
) -> None:
    _scale_rows(sources, factors, False, targets)


def transpose(sources: Matrices, targets: Matrices) -> None:
    count, height, width = sources.shape
    places = addresses(sources, sources), addresses(targets, sources)
    arguments = *places, height, width, empty([0], sources.like)
    in_parallel(rows.transpose, count * -(-width // rows.BAND), count * height * width, *arguments)


def adopt(masters: Matrices, halves: Matrices) -> Tensor:
    if halves.parts[0].dtype is not torch.bfloat16:
        return reference.adopt(masters, halves)
    entries, places = (
        masters.rows * masters.columns,
        address_table([masters, halves], masters, True),
    )
    changed = np.empty((masters.count, -(-entries // rows.RUN)), np.bool_)
    in_parallel(rows.adopt, changed.size, masters.count * entries, places, entries, changed)
    return torch.from_numpy(changed)


def _transposed(squares: Tensor) -> Tensor:
    result = squares.new_empty(squares.shape)
    transpose(Matrices.of(squares.contiguous()), Matrices.of(result))
    return result


def mix(blend: Blend) -> Tensor:
    momentum = blend.momentum
    if momentum is None:
        return reference.mix(blend)
    in_place = blend.stored is blend.followed
    followed = momentum.joined() if in_place else momentum.like.new_empty(momentum.shape)
    places = addresses(momentum, momentum), addresses(blend.gradient, momentum)
    arguments = *places, mix_weights(blend), followed.numpy()
    in_parallel(mixing.mix_rows, momentum.count * momentum.rows, followed.numel(), *arguments)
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
    if step.retraction == "cayley" and step.cell_size <= LARGEST_SMALL_CELL:
        partition.turn_cells(step)
    elif step.retraction == "cayley" and step.cells == 1 and not step.seam:
        _turn_large_matrices(step)
    else:
        reference.turn_cells(step)


def _turn_large_matrices(step: CellStep) -> None:
    generator = step.blend.settle() @ step.points.joined().mT
    arrays = [array(part) for part in (generator, _transposed(generator), step.scales)]
    in_parallel(dense.skew, step.scales.numel(), 4 * generator.numel(), *arrays)
    del arrays
    if step.signed:
        generator = skew_sign(generator)
    step_sizes = torch.as_tensor(step.weight, dtype=torch.float64, device="cpu") * step.step_size
    norms = row_sizes(row_sizes(generator)).double() * generator.shape[1]
    factors = (GENERATOR_CAP / norms).minimum(step_sizes)
    stacks = [matrices.joined() for matrices in (step.points, *step.blend.carried)]
    for half, norm, factor, *turned in zip(
        generator, norms, factors.tolist(), *stacks, strict=True
    ):
        dtype = torch.float64 if norm * factor > SINGLE_PRECISION_NORM else half.dtype
        dense.factor_(half := half.to(dtype).mul_(factor / 2))
        for matrix in turned:
            dense.cayley_(moved := matrix.to(dtype), half)
            matrix.copy_(moved)


def sign_cells(vectors: Tensor, order: Tensor, cell_count: int) -> Tensor:
    (count, height, width), size = vectors.shape, -(-vectors.shape[1] // cell_count)
    if size > LARGEST_SMALL_CELL:
        return reference.sign_cells(vectors, order, cell_count)
    arguments = (
        storage(vectors).reshape(vectors.shape),
        array(order),
        cell_count,
        partition.QUINTICS,
    )
    work = count * height * (width + 8 * size) * (1 + size // 8)
    in_parallel(cells.sign_cells, count * cell_count, work, *arguments)
    return vectors


def mix_in_frame(space: RowSpace, points: Matrices, blend: Blend) -> Tensor:
    if space.name not in tables.SPACES:
        return reference.mix_in_frame(space, points, blend)
    followed = points.like.new_empty(points.shape)
    places = address_table([blend.gradient, blend.momentum, points], points)
    arguments = tables.SPACES[space.name], places, mix_weights(blend), followed.numpy()
    in_parallel(tables.mix_in_frame, points.count * points.rows, 2 * followed.numel(), *arguments)
    return followed


def frame_sizes(space: RowSpace, points: Matrices, gradient: Matrices) -> Tensor:
    if space.name not in tables.SPACES:
        return reference.frame_sizes(space, points, gradient)
    sizes, width = empty(points.shape[:2], points.like), points.columns
    operands = tables.SPACES[space.name], *address_table([points, gradient], points)
    blocks = points.count * -(-points.rows // tables.BLOCK)
    in_parallel(tables.frame_sizes, blocks, sizes.size * width, *operands, width, sizes)
    return torch.from_numpy(sizes)


def move_rows(step: RowStep) -> None:
    space, points, blend, scales = step[:4]
    if space.name not in tables.SPACES:
        reference.move_rows(step)
        return
    kinds = tables.SPACES[space.name], tables.RETRACTIONS.index(step.retraction)
    places = address_table([blend.gradient, blend.momentum, points], points)
    numbers = points.columns, step.step_size, *space.limits(points.like.dtype)
    arguments = *kinds, places, mix_weights(blend), array(scales), *numbers
    blocks = points.count * -(-points.rows // tables.BLOCK)
    in_parallel(tables.move_rows, blocks, 4 * scales.numel() * points.columns, *arguments)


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

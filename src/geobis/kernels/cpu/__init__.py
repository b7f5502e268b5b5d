"""Launchers for the Numba kernels. `geobis.kernels.reference` says what each one computes."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from geobis.kernels import reference
from geobis.kernels.cpu import dense, givens, momentum, rows, sampling
from geobis.kernels.cpu.cells import rotate_in_parallel
from geobis.kernels.cpu.fused import is_addressable, starts
from geobis.kernels.cpu.simd import STRIP_BYTES
from geobis.kernels.cpu.threads import in_parallel
from geobis.kernels.operands import (
    GENERATOR_CAP,
    SINGLE_PRECISION_NORM,
    CellStep,
    MomentumUpdate,
    Scale,
)
from geobis.kernels.pairs import pair_count

ASYNCHRONOUS = False


def _array(tensor: Tensor) -> np.ndarray:
    """A tensor that is only read, as a contiguous array."""
    return tensor.contiguous().numpy()


def _storage(matrices: Tensor) -> np.ndarray:
    """A tensor that is written, as an array of rows. It refuses to be a silent copy."""
    return matrices.view(-1).numpy().reshape(-1, matrices.shape[-1])


def _addresses(*operands: Tensor) -> np.ndarray:
    """Where each matrix of these equal-shaped batches starts, of shape (count, operands)."""
    like = operands[0]
    if not all(is_addressable(operand, like.numel(), like.dtype) for operand in operands):
        raise RuntimeError(
            "A weight and its state differ in type or device. Build a new optimizer."
        )
    starts = np.arange(0, like.nbytes, like.nbytes // len(like))
    return starts[:, None] + [operand.data_ptr() for operand in operands]


def _rates(update: MomentumUpdate) -> np.ndarray:
    rates = np.empty((len(update.gradient), 4))
    for position, rate in enumerate(update[1:]):
        rates[:, position] = rate
    return rates


def update_momentum(average: Tensor, update: MomentumUpdate, healthy: Tensor | None) -> Tensor:
    if update.is_usual or healthy is not None:
        return reference.update_momentum(average, update, healthy)
    followed, gradient = average.new_empty(average.shape), update.gradient.contiguous()
    arguments = _addresses(average, gradient), _rates(update), followed.numpy()
    in_parallel(momentum.update_rows, average[..., 0].numel(), average.numel(), *arguments)
    return followed


def _random_array(key: int, count: int) -> np.ndarray:
    bits = np.empty(count, np.int64)
    sampling.random_bits(key, bits)
    return bits


def random_bits(key: int, count: int, like: Tensor) -> Tensor:
    return torch.from_numpy(_random_array(key, count))


def random_orders(key: int, count: int, rows: int, like: Tensor) -> Tensor:
    return torch.from_numpy(_random_array(key, count * rows).reshape(count, rows).argsort())


def row_sizes(matrices: Tensor) -> Tensor:
    source = matrices.contiguous()
    sizes = np.empty(source.shape[:-1], f"f{source.itemsize}")
    places = np.array([(source.data_ptr(), source.shape[-1], 0, sizes.size)])
    in_parallel(rows.row_sizes, sizes.size, source.numel(), places, sizes.reshape(-1))
    return torch.from_numpy(sizes)


def transpose(source: Tensor, target: Tensor) -> None:
    read, written = _array(source), _storage(target).reshape(target.shape)
    _, height, width = source.shape
    rows.transpose_in_parallel(starts(read), starts(written), height, width, written)


def _transposed(squares: Tensor) -> Tensor:
    result = squares.new_empty(squares.shape)
    transpose(squares, result)
    return result


def measure_together(
    tensors: list[Tensor], widths: list[int]
) -> tuple[list[Tensor], Tensor] | None:
    """In one launch, the sizes of each tensor's rows and the largest; if all are addressable."""
    dtype, table, heights, first = tensors[0].dtype, [], [], 0
    for tensor, width in zip(tensors, widths, strict=True):
        entries = tensor.numel()
        if not entries or not is_addressable(tensor, entries, dtype):
            return None
        heights.append(entries // width)
        table.append((tensor.data_ptr(), width, first, first + heights[-1]))
        first += heights[-1]
    sizes, places = np.empty(first, f"f{dtype.itemsize}"), np.array(table)
    work = sum(height * width for height, width in zip(heights, widths, strict=True))
    in_parallel(rows.row_sizes, first, work, places, sizes)
    peaks = np.maximum.reduceat(sizes, places[:, 2])
    return list(torch.from_numpy(sizes).split_with_sizes(heights)), torch.from_numpy(peaks)


def _score_pairs(
    kernel: Callable[..., None], inputs: list[Tensor], scale: Scale, row_norms: Tensor
) -> Tensor:
    count, height = row_norms.shape
    scores = row_norms.new_empty(count, pair_count(height))
    arrays = [_array(tensor) for tensor in (*inputs, scale.spread, scale.lengths)]
    arguments = (*arrays, scale.offset, _array(row_norms), scores.numpy())
    in_parallel(kernel, count * height, 4 * scores.numel(), *arguments)
    return scores


def pair_scores(product: Tensor, scale: Scale, row_norms: Tensor) -> Tensor:
    return _score_pairs(givens.pair_scores, [product, _transposed(product)], scale, row_norms)


def proxy_scores(sizes: Tensor, scale: Scale, row_norms: Tensor) -> Tensor:
    return _score_pairs(givens.proxy_scores, [sizes], scale, row_norms)


def pair_products(momentum: Tensor, point: Tensor, first: Tensor, second: Tensor) -> Tensor:
    result = point.new_empty(len(first))
    arguments = _storage(momentum), _storage(point), _array(first), _array(second), result.numpy()
    in_parallel(givens.pair_products, len(first), len(first) * point.shape[-1], *arguments)
    return result


def rotate_pairs(point: Tensor, first: Tensor, second: Tensor, angles: Tensor) -> None:
    shears = torch.stack([(angles / 2).tan(), angles.sin()]).to(point.dtype)
    panels = -(-point.shape[-1] * point.itemsize // STRIP_BYTES)
    work = point.numel() + len(first) * point.shape[-1]
    arguments = _storage(point), _array(first), _array(second), shears.numpy()
    in_parallel(givens.rotate_pairs, panels, work, *arguments)


def step_cells(step: CellStep, cells: int, retraction: str) -> None:
    small = -(-step.point.shape[1] // cells) <= reference.LARGEST_SMALL_CELL
    if retraction == "cayley" and small:
        _step_small_cells(step, cells)
    elif retraction == "cayley" and cells == 1:
        _step_large_matrices(step)
    else:
        reference.step_cells(step, cells, retraction)


def _step_small_cells(step: CellStep, cells: int) -> None:
    point, (spread, lengths, offset) = step.point, step.scale
    addresses, numbers = np.zeros((len(point), 3), np.int64), np.zeros((len(point), 6))
    numbers[:, 0], numbers[:, 1] = np.asarray(step.weight) * step.step_size, offset
    if step.update is None:
        addresses[:, :2] = _addresses(point, step.momentum)
    else:
        addresses[:] = _addresses(point, step.momentum, step.update.gradient)
        numbers[:, 2:] = _rates(step.update)
    tables = _array(step.order), _array(spread.to(point.dtype)), _array(lengths.to(point.dtype))
    rotate_in_parallel(addresses, numbers, *tables, cells, point.shape[2])


def _step_large_matrices(step: CellStep) -> None:
    followed = step.momentum
    if step.update is not None:
        followed = update_momentum(followed, step.update, None)
    generator = followed @ step.point.mT
    del followed
    spread, lengths, offset = step.scale
    arrays = [_array(part) for part in (generator, _transposed(generator), spread, lengths)]
    in_parallel(dense.skew, spread.numel(), 4 * generator.numel(), *arrays, offset)
    del arrays
    step_sizes = torch.as_tensor(step.weight, dtype=torch.float64) * step.step_size
    norms = row_sizes(row_sizes(generator)).double() * generator.shape[1]
    factors = (GENERATOR_CAP / norms).minimum(step_sizes)
    for point, half, norm, factor in zip(
        step.point, generator, norms, factors.tolist(), strict=True
    ):
        dtype = torch.float64 if norm * factor > SINGLE_PRECISION_NORM else point.dtype
        moved = point.to(dtype)
        dense.cayley_(moved, half.to(dtype).mul_(factor / 2))
        point.copy_(moved)


def water_level(scores: Tensor, budget: int, floor: float) -> tuple[Tensor, Tensor]:
    levels, floors = np.empty(len(scores)), np.empty(len(scores))
    arguments = _array(scores), budget, float(floor), levels, floors
    in_parallel(sampling.water_level, len(scores), scores.numel(), *arguments)
    return torch.from_numpy(levels), torch.from_numpy(floors)


def draw_independently(
    scores: Tensor, level: Tensor, floor: Tensor, key: int, expected: int | None = None
) -> Tensor:
    drawn = np.empty(scores.shape, np.bool_)
    arguments = _array(scores), _array(level), _array(floor), key, drawn
    in_parallel(sampling.draw_independently, drawn.size, drawn.size, *arguments)
    return torch.from_numpy(np.flatnonzero(drawn))

"""Launchers for the Numba kernels. `geobis.kernels.reference` says what each one computes."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from geobis.kernels import reference
from geobis.kernels.cpu import cells as cell_kernels
from geobis.kernels.cpu import givens, rows, sampling
from geobis.kernels.cpu.simd import STRIP_BYTES
from geobis.kernels.cpu.threads import in_parallel
from geobis.kernels.operands import GENERATOR_CAP, CellStep, Scale
from geobis.kernels.pairs import pair_count

ASYNCHRONOUS = False

update_momentum = reference.update_momentum


def _array(tensor: Tensor) -> np.ndarray:
    """A tensor that is only read, as a contiguous array."""
    return tensor.contiguous().numpy()


def _storage(matrices: Tensor) -> np.ndarray:
    """A tensor that is written, as an array of rows. It refuses to be a silent copy."""
    return matrices.view(-1).numpy().reshape(-1, matrices.shape[-1])


def _random_array(key: int, count: int) -> np.ndarray:
    bits = np.empty(count, np.int64)
    sampling.random_bits(key, bits)
    return bits


def random_bits(key: int, count: int, like: Tensor) -> Tensor:
    return torch.from_numpy(_random_array(key, count))


def random_orders(key: int, count: int, rows: int, like: Tensor) -> Tensor:
    return torch.from_numpy(_random_array(key, count * rows).reshape(count, rows).argsort())


def row_sizes(matrices: Tensor) -> Tensor:
    source = _array(matrices)
    sizes = np.empty(source.shape[:-1], source.dtype)
    flat = source.reshape(sizes.size, source.shape[-1])
    in_parallel(rows.row_sizes, sizes.size, source.size, flat, sizes.reshape(-1))
    return torch.from_numpy(sizes)


def transpose(source: Tensor, target: Tensor) -> None:
    tasks = len(source) * -(-source.shape[2] // rows.BAND)
    written = _storage(target).reshape(target.shape)
    in_parallel(rows.transpose, tasks, source.numel(), _array(source), written)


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
    transposed = product.new_empty(product.shape)
    transpose(product, transposed)
    return _score_pairs(givens.pair_scores, [product, transposed], scale, row_norms)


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


def step_cells(steps: list[CellStep], cells: int, retraction: str) -> None:
    count, height, width = steps[0].point.shape
    size = -(-height // cells)
    if retraction != "cayley" or size > reference.LARGEST_SMALL_CELL:
        reference.step_cells(steps, cells, retraction)
        return
    addresses = np.zeros((len(steps), count, 3), np.int64)
    numbers = np.zeros((len(steps), count, 4))
    for index, step in enumerate(steps):
        operands = [step.point, step.momentum]
        numbers[index, :, 0] = np.asarray(step.weight) * step.step_size
        numbers[index, :, 1] = step.scale.offset
        if step.update is not None:
            operands.append(step.update.gradient)
            numbers[index, :, 2:] = step.update.decay, step.update.gain
        for position, operand in enumerate(operands):
            addresses[index, :, position] = _matrix_addresses(operand, steps[0].point)
    tables = zip(
        *((step.order, step.scale.spread, step.scale.lengths) for step in steps), strict=True
    )
    order, spread, lengths = (np.concatenate([_array(part) for part in table]) for table in tables)
    work = len(order) * height * (width + size) * (1 + size // 8)
    arguments = addresses.reshape(-1, 3), numbers.reshape(-1, 4), order, spread, lengths
    in_parallel(
        cell_kernels.rotate_cells, len(order) * cells, work, *arguments, cells, width, GENERATOR_CAP
    )


def _matrix_addresses(matrices: Tensor, like: Tensor) -> np.ndarray:
    # The kernel works on raw addresses, so a mismatch here would corrupt memory.
    if not (
        matrices.is_cpu
        and matrices.is_contiguous()
        and (matrices.shape, matrices.dtype) == (like.shape, like.dtype)
    ):
        raise RuntimeError("The operands of a cell step must be contiguous and alike.")
    first = matrices.data_ptr()
    return np.arange(first, first + matrices.nbytes, matrices.nbytes // len(matrices))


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

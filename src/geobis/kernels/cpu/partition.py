"""Launchers for the default step, which takes matrices as they are stored."""

import numpy as np
import torch
from torch import Tensor

from geobis.kernels import reference, signs
from geobis.kernels.cpu import bands, cells
from geobis.kernels.cpu import probes as probing
from geobis.kernels.cpu.memory import ELEMENTS, address_table, mix_weights, widened
from geobis.kernels.cpu.simd import STRIP_BYTES, VECTOR_BYTES
from geobis.kernels.cpu.threads import in_parallel
from geobis.kernels.matrices import Matrices
from geobis.kernels.operands import GENERATOR_CAP, AllReduce, CellStep

QUINTICS = np.array(signs.QUINTICS)


def _spans(width: int) -> int:
    """The partial sums over columns. Their number must not depend on the threads, or bits would."""
    return min(2 ** (width // 256).bit_length(), 8)


def probe_generators(
    points: Matrices,
    vectors: Matrices,
    probes: Tensor,
    over_rows: AllReduce | None = None,
    over_columns: AllReduce | None = None,
) -> Tensor:
    if over_rows if points.transposed else over_columns:
        return reference.probe_generators(points, vectors, probes, over_rows, over_columns)
    count, height, width = points.shape
    dtype = ELEMENTS[probes.dtype].dtype
    vectors = widened(vectors, torch.bfloat16) if vectors.is_half else vectors
    operands = address_table(points, vectors), ELEMENTS[vectors.parts[0].dtype]
    number = probes.shape[0]
    strip = STRIP_BYTES // dtype.itemsize
    work = count * height * width * number // 2
    if points.transposed:
        padded = np.zeros((number, height + -height % strip), dtype)
        padded[:, :height] = probes.numpy()
        spans = np.zeros((count, _spans(width), *padded.shape), dtype)
        arguments = *operands, padded, height, width, spans
        in_parallel(probing.probe_transposed, count * spans.shape[1], work, *arguments)
        products = spans.sum(1)[..., :height]
        if over_columns:
            products = over_columns(torch.from_numpy(products)).numpy()
        squares = np.square(products, dtype=np.float64).sum(1)
        return torch.from_numpy(np.sqrt(squares / number).astype(dtype))
    sizes = np.empty((count, height), dtype)
    strips = -(-width // strip)
    sums = np.zeros((count, 2, number, strips * strip), dtype)
    table = probes.data_ptr(), probes.stride(0)
    in_parallel(probing.sum_rows, count * strips, work, *operands, *table, height, width, sums)
    if over_rows:
        sums[..., :width] = over_rows(torch.from_numpy(sums[..., :width]))
    in_parallel(probing.measure_rows, count * -(-height // 2), work, *operands, width, sums, sizes)
    return torch.from_numpy(sizes)


def _cross(step: CellStep, products: np.ndarray) -> None:
    assert step.on_products is not None
    real = torch.from_numpy(products[..., : step.cell_size, : step.cell_size])
    real.copy_(step.on_products(real))


def turn_cells(step: CellStep, size: int) -> None:
    """The Cayley step of cells of at most this size."""
    points = step.points
    direction = step.direction
    gradient = step.direction.gradient
    gradient = widened(gradient, torch.bfloat16) if gradient.is_half else gradient
    places = address_table(gradient, direction.momentum, points, *direction.carried)
    count, height, width = points.shape
    kind = ELEMENTS[gradient.parts[0].dtype]
    step_sizes = np.empty(count)
    weights = mix_weights(direction)
    step_sizes[:] = step.weight * step.step_size
    order, scales = step.order.contiguous().numpy(), step.scales.contiguous().numpy()
    tasks = count * step.cells
    work = count * height * (width + size) * (1 + size // 8)
    depth = VECTOR_BYTES // scales.itemsize
    pitch = size + -size % max(depth, 8)
    solving = GENERATOR_CAP, QUINTICS if step.signed else None
    if points.transposed:
        products = np.empty((count, _spans(width), step.cells, pitch, pitch), scales.dtype)
        arguments = places, weights, order, width, kind, products
        in_parallel(bands.multiply, count * products.shape[1], work, *arguments)
        if step.on_products:
            products = products.sum(1, keepdims=True)
            _cross(step, products[:, 0])
        effort = 8 * tasks * size * size
        in_parallel(bands.solve, tasks, effort, products, step_sizes, order, scales, *solving)
        in_parallel(bands.update, count * -(-width // depth), work, places, order, width, products)
        return
    held = np.zeros((count if step.on_products else 0, step.cells, pitch, pitch), scales.dtype)
    operands = places, weights, step_sizes, order, scales, step.cells, width, *solving, kind, held
    in_parallel(cells.turn_cells, tasks, work, *operands, False)
    if step.on_products:
        _cross(step, held)
        in_parallel(cells.turn_cells, tasks, work, *operands, True)

"""Launchers for the default step, which takes matrices as they are stored."""

import numpy as np
import torch
from torch import Tensor

from geobis.kernels import reference, signs
from geobis.kernels.cpu import bands, cells
from geobis.kernels.cpu import probes as probing
from geobis.kernels.cpu.memory import address_table, array, element, empty, mix_weights, readable
from geobis.kernels.cpu.simd import STRIP_BYTES, VECTOR_BYTES
from geobis.kernels.cpu.threads import in_parallel
from geobis.kernels.matrices import Matrices, stored_alike
from geobis.kernels.operands import GENERATOR_CAP, CellStep, Seam

QUINTICS = np.array(signs.QUINTICS)


def _spans(width: int) -> int:
    """The partial sums over columns. Their number must not depend on the threads, or bits would."""
    return min(2 ** (width // 256).bit_length(), 8)


def _padded(length: int, size: int, like: Tensor) -> int:
    return length + -length % max(size // like.itemsize, 8)


def probe_generators(
    points: Matrices,
    vectors: Matrices,
    probes: Tensor,
    over_rows: Seam | None = None,
    over_columns: Seam | None = None,
) -> Tensor:
    (count, height, width), like = points.shape, points.like
    transposed = stored_alike(points, readable(vectors))
    if over_rows if transposed else over_columns:
        return reference.probe_generators(points, vectors, probes, over_rows, over_columns)
    operands = address_table([points, vectors], points, as_stored=True), element(vectors)
    number, work = probes.shape[0], count * height * width * probes.shape[0] // 2
    if transposed:
        padded = np.zeros((number, _padded(height, STRIP_BYTES, like)), empty([0], like).dtype)
        padded[:, :height] = probes.numpy()
        spans = np.zeros((count, _spans(width), *padded.shape), padded.dtype)
        arguments = *operands, padded, height, width, spans
        in_parallel(probing.probe_transposed, count * _spans(width), work, *arguments)
        products = spans.sum(1)[..., :height]
        if over_columns:
            products = over_columns(torch.from_numpy(products)).numpy()
        squares = np.square(products, dtype=np.float64).sum(1)
        return torch.from_numpy(np.sqrt(squares / number).astype(padded.dtype))
    sizes = empty((count, height), like)
    sums = np.zeros((count, 2, number, _padded(width, STRIP_BYTES, like)), sizes.dtype)
    strips, table = (
        sums.shape[3] * like.itemsize // STRIP_BYTES,
        (probes.data_ptr(), probes.stride(0)),
    )
    in_parallel(probing.sum_rows, count * strips, work, *operands, *table, height, width, sums)
    if over_rows:
        sums[..., :width] = over_rows(torch.from_numpy(sums[..., :width]))
    in_parallel(probing.measure_rows, count * -(-height // 2), work, *operands, width, sums, sizes)
    return torch.from_numpy(sizes)


def _cross(step: CellStep, products: np.ndarray) -> None:
    assert step.seam is not None
    real = torch.from_numpy(products[..., : step.cell_size, : step.cell_size])
    real.copy_(step.seam(real))


def turn_cells(step: CellStep) -> None:
    """The Cayley step of small cells."""
    points, blend, size = step.points, step.blend, step.cell_size
    readable(blend.gradient)
    transposed, kind = stored_alike(*step.operands), element(blend.gradient)
    places, weights = address_table(step.operands, points, as_stored=True), mix_weights(blend)
    step_sizes = np.full(points.count, float(step.step_size) * np.asarray(step.weight))
    order, scales = array(step.order), array(step.scales)
    count, width, tasks = points.count, points.columns, points.count * step.cells
    work = count * points.rows * (width + size) * (1 + size // 8)
    pitch = _padded(size, VECTOR_BYTES, points.like)
    solving = GENERATOR_CAP, QUINTICS if step.signed else None
    if transposed:
        products = empty((count, _spans(width), step.cells, pitch, pitch), points.like)
        arguments = places, weights, order, width, kind, products
        in_parallel(bands.multiply, count * _spans(width), work, *arguments)
        if step.seam:
            products = products.sum(1, keepdims=True)
            _cross(step, products[:, 0])
        effort = 8 * tasks * size * size
        in_parallel(bands.solve, tasks, effort, products, step_sizes, order, scales, *solving)
        depth = VECTOR_BYTES // points.like.itemsize
        in_parallel(bands.update, count * -(-width // depth), work, places, order, width, products)
        return
    held = np.zeros((count if step.seam else 0, step.cells, pitch, pitch), scales.dtype)
    operands = places, weights, step_sizes, order, scales, step.cells, width, *solving, kind, held
    in_parallel(cells.turn_cells, tasks, work, *operands, False)
    if step.seam:
        _cross(step, held)
        in_parallel(cells.turn_cells, tasks, work, *operands, True)

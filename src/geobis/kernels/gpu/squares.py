"""What happens between the two passes over a cell: one program takes its square matrix."""

import triton
import triton.language as tl

from geobis.kernels.gpu.parts import kernel, own


@triton.jit
def cell_rows(order: tl.tensor, height: tl.tensor, cells: tl.tensor, slots: tl.tensor) -> tl.tuple:
    """The rows in these slots of this program's cell, and which of the slots are real."""
    matrix = tl.program_id(0) // cells
    cell = (tl.program_id(0) % cells).to(tl.int64)
    places = cell * height // cells + slots
    real = places < (cell + 1) * height // cells
    return tl.load(order + matrix.to(tl.int64) * height + places, mask=real, other=0), real


@triton.jit
def square(index: tl.tensor, SIZE: tl.constexpr) -> tl.tensor:
    """The offsets of one square matrix in a stack of them."""
    slots = tl.arange(0, SIZE)
    return (index.to(tl.int64) * SIZE + slots[:, None]) * SIZE + slots[None, :]


@triton.jit
def _identity(SIZE: tl.constexpr) -> tl.tensor:
    slots = tl.arange(0, SIZE)
    return (slots[:, None] == slots[None, :]).to(tl.float32)


@triton.jit
def _inverse(system: tl.tensor, SIZE: tl.constexpr) -> tl.tensor:
    """Gauss–Jordan in registers. A positive definite symmetric part makes pivoting needless."""
    slots = tl.arange(0, SIZE)
    for pivot in range(SIZE):
        chosen = slots == pivot
        row = tl.sum(tl.where(chosen[:, None], system, 0.0), 0)
        column = tl.sum(tl.where(chosen[None, :], system, 0.0), 1)
        value = tl.sum(tl.where(chosen, row, 0.0))
        row = tl.where(chosen, 1.0, row) / value
        others = tl.where(chosen[None, :], 0.0, system) - column[:, None] * row[None, :]
        system = tl.where(chosen[:, None], row[None, :], others)
    return system


@triton.jit
def _whitening(
    gram: tl.tensor, quintics: tl.tensor, SIZE: tl.constexpr, STEPS: tl.constexpr
) -> tl.tensor:
    """The Q for which QF is the sign of F, from FFᵀ."""
    identity = _identity(SIZE)
    bound = tl.sqrt(tl.sum(gram.to(tl.float64) * gram.to(tl.float64)))
    bound = tl.where(bound > 1e-36, bound, 1.0).to(tl.float32)
    gram = gram / bound
    whole = identity / tl.sqrt(bound)
    for step in range(STEPS):
        factor = tl.load(quintics + 3 * step + 2) * tl.dot(gram, gram, input_precision="ieee")
        factor += tl.load(quintics + 3 * step + 1) * gram + tl.load(quintics + 3 * step) * identity
        whole = tl.dot(factor, whole, input_precision="ieee")
        gram = tl.dot(tl.dot(factor, gram, input_precision="ieee"), factor, input_precision="ieee")
    return whole


@kernel("grams", "increment")
def whiten(
    grams: tl.tensor,
    increment: tl.tensor,
    quintics: tl.tensor,
    SIZE: tl.constexpr,
    STEPS: tl.constexpr,
) -> None:
    """Write Q − I for a cell's Gram matrix."""
    places = square(tl.program_id(0), SIZE)
    whole = _whitening(tl.load(grams + places), quintics, SIZE, STEPS)
    tl.store(increment + places, whole - _identity(SIZE))


@kernel("partial", "increment")
def cayley(
    partial: tl.tensor,
    increment: tl.tensor,
    order: tl.tensor,
    scales: tl.tensor,
    step_sizes: tl.tuple,
    quintics: tl.tensor,
    cap: tl.tensor,
    height: tl.tensor,
    cells: tl.tensor,
    spans: tl.tensor,
    SIZE: tl.constexpr,
    STEPS: tl.constexpr,
) -> None:
    """Add up a cell's products, and write R − I, solving in float64.

    If there are any `STEPS`, that many quintics take the generator to its sign first.
    """
    matrix = tl.program_id(0) // cells
    slots = tl.arange(0, SIZE)
    rows, real = cell_rows(order, height, cells, slots)
    generator = tl.zeros((SIZE, SIZE), tl.float32)
    for span in range(spans):
        corner = partial + (tl.program_id(0).to(tl.int64) * spans + span) * SIZE * SIZE
        forward = tl.load(corner + slots[:, None] * SIZE + slots[None, :])
        generator += forward - tl.load(corner + slots[:, None] + slots[None, :] * SIZE)
    squares = tl.load(scales + matrix.to(tl.int64) * height + rows, mask=real, other=1.0)
    squares = squares.to(tl.float64) * squares.to(tl.float64)
    generator = generator.to(tl.float64) / tl.sqrt(squares[:, None] + squares[None, :])
    norm = tl.sqrt(tl.sum(generator * generator))
    if STEPS:
        unit = (generator / tl.where(norm > 0, norm, 1.0)).to(tl.float32)
        gram = tl.dot(unit, tl.trans(unit), input_precision="ieee")
        unit = tl.dot(_whitening(gram, quintics, SIZE, STEPS), unit, input_precision="ieee")
        generator = (0.5 * (unit - tl.trans(unit))).to(tl.float64)
        norm = tl.sqrt(tl.sum(generator * generator))
    step_size = own(step_sizes, matrix)
    identity = _identity(SIZE).to(tl.float64)
    system = identity + generator * (0.5 * step_size / tl.maximum(norm * step_size / cap, 1.0))
    change = 2.0 * (_inverse(system, SIZE) - identity)
    tl.store(increment + square(tl.program_id(0), SIZE), change.to(tl.float32))

"""The Triton kernels compile for an H100, with the arguments that their launchers give them."""

import os

import pytest
import torch

from geobis.kernels.matrices import Matrices
from geobis.kernels.operands import Blend, CellStep, Mix
from tests.kernels.launches import compiling_for_sm90
from tests.kernels.twins import apart

pytest.importorskip("triton")
gpu = pytest.importorskip("geobis.kernels.gpu")

pytestmark = pytest.mark.skipif(
    os.environ.get("TRITON_INTERPRET") == "1", reason="the interpreter compiles nothing"
)


def default_step(shape, cells, transposed=False, dtype=torch.float32, signed=False):
    (count, rows, _), zeros = shape, torch.zeros(shape)
    points, momentum, gradient = (apart(z, transposed) for z in (zeros, zeros, zeros.to(dtype)))
    each, healthy = torch.ones(count), torch.tensor(True)
    blend = Blend(
        gradient, momentum, mix := Mix(0.9, 0.1, Mix(1.0, 0.0), each), mix, [momentum], healthy
    )
    gpu.probe_generators(points, gradient, torch.ones(4, rows))
    order = gpu.random_orders(range(count), 1, rows, each, each[0].double() if transposed else None)
    scales, step_size = torch.ones(count, rows), each[0] if transposed else 0.1
    gpu.turn_cells(CellStep(points, blend, scales, order, cells, 1.0, step_size, "cayley", signed))


def passes_over_rows(shape):
    stack = torch.zeros(shape)
    gpu.row_sizes(stack)
    gpu.row_products(apart(stack), apart(stack.bfloat16()))
    gpu.adopt(apart(stack), apart(stack.bfloat16()))
    gpu.probe_generators(apart(stack), apart(stack), torch.ones(4, shape[1]), None, lambda s: s)


def whitened_signs():
    grams = gpu.sign_cells(torch.ones(1, 128, 9), order := torch.arange(128)[None], 2)
    gpu.shrink_cells(torch.eye(128)[None], grams.zero_(), order, 0.4)


def sampled_step(rows):
    square, each = torch.ones(1, rows, rows), torch.ones(1, rows)
    first = torch.zeros(rows, dtype=torch.int64)
    scores = gpu.pair_scores(square, each, each)
    gpu.proxy_scores(each, each, each)
    gpu.draw_independently(scores, *gpu.water_level(scores, 1, 0.0), 2**62, 1)
    gpu.pair_products(square, square, first, first + 1)
    gpu.rotate_pairs(square, first, first + 1, each[0])
    gpu.random_bits(2**62, rows, each)


def plain_cells_of_one_column():
    # A launch turns each size that equals 1 into a constant.
    stack, order = Matrices.of(torch.ones(1, 2, 1)), torch.arange(2)[None]
    gpu.turn_cells(CellStep(stack, Blend(stack), torch.ones(1, 2), order, 1, 1.0, 0.1, "cayley"))


CASES = {
    "the default": (6, lambda: default_step((3, 96, 96), 3)),
    "cells of 128, wide and bfloat16": (
        6,
        lambda: default_step((2, 256, 50), 2, True, torch.bfloat16),
    ),
    "signed cells of 64": (6, lambda: default_step((3, 192, 96), 3, signed=True)),
    "whitened signs": (4, whitened_signs),
    "rows": (5, lambda: passes_over_rows((2, 100, 32))),
    "rows of one entry": (5, lambda: passes_over_rows((1, 1, 1))),
    "one column": (3, plain_cells_of_one_column),
    "sampled pairs": (11, lambda: sampled_step(33)),
    "one sampled pair": (11, lambda: sampled_step(2)),
}


@pytest.mark.filterwarnings("ignore:TRITON_DEFAULT_FP_FUSION")
@pytest.mark.parametrize("case", CASES)
def test_compiles_for_sm90_without_tf32(case):
    launches, run = CASES[case]
    with compiling_for_sm90() as compiled:
        run()
    assert len(compiled) == launches
    for kernel in compiled:
        assert kernel.asm["cubin"]
        assert kernel.metadata.shared <= 99 * 1024, kernel.name
        assert "tf32" not in kernel.asm["ptx"]

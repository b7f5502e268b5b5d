"""The Triton kernels compile, and fit each card's shared memory.

`make test` takes the card with the least for the extremes, and one that has TF32 for each kernel's
usual variant. `make compiles` takes every card for both.
"""

import os
from itertools import product

import pytest
import torch

from geobis.kernels import trials
from geobis.kernels.variants import VARIANTS, Form
from tests.kernels.launches import CPU, Dry, as_on_a_gpu, compiling_for
from tests.kernels.models import RULES, llama_step

pytest.importorskip("triton")
gpu = pytest.importorskip("geobis.kernels.gpu")

# The KiB that one program may take.
SHARED_MEMORY = {"sm75": 64, "sm80": 163, "sm86": 99, "sm90": 227, "gfx942": 64}
EVERY = os.environ.get("GEOBIS_EVERY_GPU") == "1"
pytestmark = [
    pytest.mark.skipif(
        os.environ.get("TRITON_INTERPRET") == "1", reason="the interpreter compiles nothing"
    ),
    pytest.mark.filterwarnings("ignore:TRITON_DEFAULT_FP_FUSION"),
]

WIDE, WIDE_HALF = Form(transposed=True), Form(torch.bfloat16, True, aligned=False)
# The largest cells of each kind, and sizes of 1, which a launch turns into constants.
EXTREMES = [
    ("turn_cells", (80, 128)),
    ("turn_cells", (80, 64, True)),
    ("turn_cells", (1, 16, False, WIDE, WIDE_HALF, None, (WIDE,))),
    ("sign_cells", (80, 64)),
    ("row_products", (1,)),
    ("probe_generators", (1, WIDE, WIDE_HALF, True)),
    ("combine", (1, Form(), torch.float64, None, None)),
    ("mix", (1, Form(), Form(), None, None)),
]


def assert_fits(architecture, name, variant):
    with compiling_for(architecture) as compiled:
        getattr(gpu, name)(*getattr(trials._Scratch(CPU), name)(*variant))
    assert compiled
    for kernel in compiled:
        assert kernel.kernel
        assert kernel.metadata.shared <= 1024 * SHARED_MEMORY[architecture], kernel.name
        code = kernel.asm["amdgcn" if architecture.startswith("gfx") else "ptx"]
        assert not any(rough in code for rough in ("tf32", "xf32")), kernel.name


USUAL = [(name, ()) for name in VARIANTS]
CASES = [*product(["sm90"], USUAL), *product(["sm75"], EXTREMES)]


@pytest.mark.parametrize(
    ("architecture", "case"),
    list(product(SHARED_MEMORY, USUAL + EXTREMES)) if EVERY else CASES,
    ids=str,
)
def test_each_kernel_fits_and_keeps_full_precision(architecture, case):
    assert_fits(architecture, *case)


@pytest.mark.skipif(not EVERY, reason="these are slow, and differ little from the others")
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("rule", RULES)
@pytest.mark.parametrize("architecture", SHARED_MEMORY)
def test_so_do_those_of_a_llama(monkeypatch, architecture, rule, dtype):
    dry = as_on_a_gpu(monkeypatch, Dry())
    llama_step(rule, dtype, 2)
    for case in dry.variants:
        assert_fits(architecture, *case)

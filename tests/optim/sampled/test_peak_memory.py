"""What a step allocates, by the process's own peak: PyTorch's counters miss NumPy and Numba.

The test starts this same file in a process of its own.
"""

import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

import geobis

DESIGNS = "auto dense partition matching weighted-partition uniform bernoulli pivotal sampford dpp"
# Tall weights, for which anything over pairs of rows is out of proportion.
GROWING = [
    *({"design": design} for design in DESIGNS.split()),
    *(
        {"design": design, "manifold": "isospectral", "side": "output"}
        for design in ("auto", "dense", "weighted-partition", "uniform", "bernoulli")
    ),
    {"design": "uniform", "blocks": "givens"},
    {"design": "partition", "statistics": True},
    {"statistics": True},
    {"block_size": 10**9},
    {"block_size": 10**9, "manifold": "sphere"},
    {"design": "pivotal", "manifold": "sphere"},
]


def extra_bytes(action):
    def resident(field):
        return 1024 * int(Path("/proc/self/status").read_text().split(f"{field}:")[1].split()[0])

    # The first call compiles, and makes the state.
    action()
    Path("/proc/self/clear_refs").write_text("5")
    before = resident("VmRSS")
    action()
    return resident("VmHWM") - before


def copies_in_a_step(shape, optimizer=geobis.Adam, **options):
    start = torch.randn(shape) / shape[1] if "manifold" in options else torch.eye(*shape)
    weight = nn.Parameter(
        geobis.project_(start, options["manifold"]) if "manifold" in options else start
    )
    weight.grad = torch.randn(shape)
    return extra_bytes(optimizer([weight], **options).step) / weight.nbytes


def copies_or_refusal(shape, options):
    try:
        budget = {"budget": 8} if options.get("design") == "dpp" else {}
        return copies_in_a_step(shape, lr=1e-9, **options, **budget)
    except ValueError as error:
        return str(error)


@pytest.fixture(scope="module")
def copies():
    if sys.platform != "linux":
        pytest.skip("the peak is read from /proc")
    # Otherwise the allocator would hide an array in pages that it kept from the last one.
    environment = {**os.environ, "MALLOC_MMAP_THRESHOLD_": "65536", "MALLOC_TRIM_THRESHOLD_": "0"}
    return json.loads(subprocess.check_output([sys.executable, __file__], env=environment))


def test_a_step_forms_no_generator_and_copies_no_weight(copies):
    assert copies["an array of NumPy's"] > 0.9, "the measure itself is blind"
    assert copies["square"] < 0.2
    assert copies["square, momentum"] < 0.2
    assert copies["tall"] < 0.2
    assert copies["wide"] < 0.5
    assert copies["thin"] < 8


@pytest.mark.parametrize("manifold", ["sphere", "lorentz", "poincare"])
def test_a_dense_step_makes_no_copy_of_a_table(copies, manifold):
    assert copies[manifold] < 0.5


@pytest.mark.parametrize("options", GROWING, ids=str)
def test_at_ten_times_the_size_memory_grows_with_the_weight_or_is_refused(copies, options):
    small, large = copies[str(options)]
    if isinstance(large, str):
        assert "array" in large
        assert "Use design=" in large
    else:
        # The small reading is a few dozen pages, and may miss a copy or two. An array over pairs
        # of rows would be hundreds of copies.
        assert large < 1.5 * small + 3


def test_the_default_keeps_half_of_adams_state():
    weight = nn.Parameter(torch.eye(200))
    optimizer = geobis.Adam([weight])
    weight.grad = torch.randn(200, 200)
    optimizer.step()
    state = optimizer.state[weight].values()
    assert sum(torch.as_tensor(value).numel() for value in state) == 40202


if __name__ == "__main__":
    found = {
        "an array of NumPy's": extra_bytes(lambda: np.ones(2**20)) / 2**23,
        "square": copies_in_a_step((1024, 1024)),
        "square, momentum": copies_in_a_step((1024, 1024), geobis.SGD, momentum=0.9),
        "tall": copies_in_a_step((2048, 512)),
        "wide": copies_in_a_step((512, 2048)),
        "thin": copies_in_a_step((32768, 32)),
    }
    for manifold in ("sphere", "lorentz", "poincare"):
        found[manifold] = copies_in_a_step((100_000, 32), manifold=manifold)
    for options in GROWING:
        found[str(options)] = [copies_or_refusal((rows, 32), options) for rows in (2400, 24_000)]
    print(json.dumps(found))

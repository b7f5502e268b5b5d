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
    weight = nn.Parameter(torch.eye(*shape))
    weight.grad = torch.randn(shape)
    return extra_bytes(optimizer([weight], **options).step) / weight.nbytes


@pytest.fixture(scope="module")
def copies():
    if sys.platform != "linux":
        pytest.skip("the peak is read from /proc")
    # Otherwise the allocator would hide an array in pages that it kept from the last one.
    environment = {**os.environ, "MALLOC_MMAP_THRESHOLD_": "65536", "MALLOC_TRIM_THRESHOLD_": "0"}
    return json.loads(subprocess.check_output([sys.executable, __file__], env=environment))


def test_a_step_forms_no_generator_and_copies_only_a_wide_weight(copies):
    assert copies["an array of NumPy's"] > 0.9, "the measure itself is blind"
    assert copies["square"] < 0.2
    assert copies["square, momentum"] < 0.2
    assert copies["tall"] < 0.2
    assert copies["wide"] < 2.2
    assert copies["thin"] < 8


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
    print(json.dumps(found))

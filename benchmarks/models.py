"""The default step on whole models, and how near each CPU kernel is to the machine's limits."""

import time
from collections import Counter
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path
from statistics import median
from typing import Any
from unittest.mock import patch

import numba
import numpy as np
import torch

import geobis
from benchmarks.page import figure, publish, table
from benchmarks.timing import Step, correction_each, milliseconds, stepper
from geobis.kernels import cpu
from geobis.kernels.cpu import simd
from geobis.kernels.cpu.threads import in_parallel
from geobis.optim.planning.plans import CELL_SIZE

GPT2 = [(2304, 768), (768, 768), (3072, 768), (768, 3072)] * 12
MODELS = [
    (f"GPT-2, {manifold}, {name}", GPT2, manifold, getattr(torch, name))
    for manifold in ("orthogonal", "isospectral")
    for name in ("float32", "bfloat16")
]
SHAPES = [
    *((f"{size}×{size}", [(size, size)]) for size in (64, 256, 1024)),
    ("2048×512", [(2048, 512)]),
    ("512×2048", [(512, 2048)]),
    ("32 of 256×256", [(256, 256)] * 32),
    ("32 of 64×64", [(64, 64)] * 32),
]
# For each entry of a weight: the float32 numbers read or written, and the operations.
KERNELS = {
    "peaks": ("Check the gradient", 1, 1),
    "sum_rows": ("Probes, first pass", 2, 16),
    "measure_rows": ("Probes, second pass", 2, 16),
    "turn_cells": ("Cells of rows", 5, 6 * CELL_SIZE + 6),
    "probe_transposed": ("Probes of a wide weight", 2, 32),
    "multiply": ("Cells of columns: products", 4, 2 * CELL_SIZE + 6),
    "update": ("Cells of columns: rotation", 4, 4 * CELL_SIZE),
}
PEERS = partial(torch.optim.Adam, fused=True), torch.optim.Adam


def _ours(manifold: str) -> Any:
    return partial(geobis.Adam, manifold=manifold)


def _model_rows(cases: Sequence[tuple[Any, ...]], device: str) -> Iterator[list[str]]:
    """Of cases that are timed in turns."""
    steps = {
        (label, side): stepper(build, *shapes, dtype=dtype, device=device)
        for label, shapes, manifold, dtype in cases
        for side, build in enumerate((_ours(manifold), *PEERS))
    }
    times = milliseconds(steps, 0.5, device)
    for label, *_ in cases:
        ours, *others = (times[label, side] for side in range(3))
        # The bursts are too short to meet a correction at this size.
        ours += correction_each(steps[label, 0], device) if ours > 20 else 0
        yield [label, *map(figure, (ours, *others)), *(figure(ours / o) + "×" for o in others)]


def model_table(device: str) -> str:
    rows = list(_model_rows([(*each, "orthogonal", torch.float32) for each in SHAPES], device))
    large = [("4096×4096", [(4096, 4096)], "orthogonal", torch.float32), *MODELS]
    rows += (row for model in large for row in _model_rows([model], device))
    header = ["Default step (ms)", "geobis", "fused Adam", "default Adam"]
    return table([*header, "geobis / fused", "geobis / default"], rows)


@numba.njit(nogil=True, fastmath={"contract"})
def _multiply_and_add(first: int, last: int, rounds: int, numbers: Any) -> None:
    """Three strips of independent sums, which keep every unit busy and touch no memory."""
    base = simd.advance(simd.start(numbers), first * numbers.shape[1])
    factor, width = simd.splat_strip(base, base[0]), simd.strip_lanes(base)
    a, b = simd.load_strip(base, 0), simd.load_strip(base, width)
    c = simd.load_strip(base, 2 * width)
    for _ in range(rounds * (last - first)):
        a, b, c = a * factor + factor, b * factor + factor, c * factor + factor
    simd.store(base, 0, a + b + c)


def _peaks() -> tuple[float, float]:
    """The bytes and the operations in a millisecond, at best."""
    threads, lanes, rounds = torch.get_num_threads(), simd.STRIP_BYTES // 4, 10**6
    numbers, (left, right) = np.zeros((threads, 3 * lanes), np.float32), torch.ones(2, 2**26)
    loops: dict[str, Step] = {
        "memory": lambda: left.add_(right),
        "arithmetic": lambda: in_parallel(_multiply_and_add, threads, 10**9, rounds, numbers),
    }
    memory, arithmetic = milliseconds(loops).values()
    return 3 * left.nbytes / memory, 6 * lanes * rounds * threads / arithmetic


def _profile(step: Step) -> dict[str, float]:
    """The milliseconds of a step in each kernel, and in the rest."""
    spent: Counter[str] = Counter()

    def timed(kernel: Any, *arguments: Any) -> None:
        begin = time.perf_counter()
        in_parallel(kernel, *arguments)
        spent[kernel.__name__] += time.perf_counter() - begin

    steps = []
    with patch.object(cpu, "in_parallel", timed), patch.object(cpu.partition, "in_parallel", timed):
        for _ in range(21):
            spent.clear()
            begin = time.perf_counter()
            step()
            named = {name: spent[name] for name in KERNELS if name in spent}
            steps.append({**named, "rest": time.perf_counter() - begin - sum(named.values())})
    return {name: 1e3 * median(each[name] for each in steps) for name in steps[0]}


def _kernel_table() -> str:
    shapes, (bandwidth, arithmetic) = [(3072, 768)] * 12, _peaks()
    entries, rows = sum(height * width for height, width in shapes), []
    for label, turn in (("tall", 1), ("wide", -1)):
        times = _profile(stepper(geobis.Adam, *(shape[::turn] for shape in shapes)))
        for name, spent in times.items():
            job, numbers, operations = KERNELS.get(name, ("The rest", 0, 0))
            shares = 4 * numbers / bandwidth, operations / arithmetic
            rows.append([f"{job}, {label}" if name in ("peaks", "rest") else job, figure(spent)])
            rows[-1] += [f"{share * entries / spent:.0%}" if share else "" for share in shares]
    peaks = f"Of {bandwidth / 1e6:.0f} GB/s", f"Of {arithmetic / 1e6:.0f} GFlop/s"
    return table(["Twelve of 3072×768, or their transposes", "ms", *peaks], rows)


def main(data_dir: Path | None) -> None:
    publish("models", model_table("cpu"), _kernel_table())

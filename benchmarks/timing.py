"""Timing optimizer steps against each other."""

import time
from collections.abc import Callable
from statistics import median
from typing import Any

import torch
from torch import nn

Step = Callable[[], object]
# Adam's first steps take more probes.
WARM_UP = 8


def stepper(
    build: Any, *shapes: tuple[int, ...], dtype: torch.dtype = torch.float32, device: str = "cpu"
) -> Step:
    """The step of a fresh optimizer, on random orthonormal weights with random gradients."""
    starts = {}
    for shape in set(shapes):
        start = torch.linalg.qr(torch.randn(*shape[:-2], max(shape[-2:]), min(shape[-2:]))).Q
        starts[shape] = (start if start.shape == shape else start.mT).contiguous()
    optimizer = build(
        [nn.Parameter(starts[shape].to(device, dtype, copy=True)) for shape in shapes]
    )
    for weight in optimizer.param_groups[0]["params"]:
        weight.grad = torch.randn(weight.shape, dtype=dtype, device=device) / weight.numel() ** 0.5
    for _ in range(WARM_UP if "plans" in optimizer.param_groups[0] else 0):
        optimizer.step()
    return optimizer.step


def milliseconds(
    steps: dict[Any, Step], seconds: float = 0.4, device: str = "cpu"
) -> dict[Any, float]:
    """Each step's mean time in a burst, as the median of bursts that are taken in turns.

    Means include what is done only now and then, such as the correction of drift.
    """
    wait = torch.cuda.synchronize if device == "cuda" else lambda: None
    times: dict[Any, list[float]] = {name: [] for name in steps}
    for step in steps.values():
        step()
    for turn in range(9):
        for name, step in steps.items():
            # Three are enough of a step that outlasts a burst.
            if turn >= 3 and min(times[name]) > 1e3 * seconds:
                continue
            wait()
            begin, count = time.perf_counter(), 0
            while not count or time.perf_counter() - begin < seconds / 3:
                step()
                count += 1
            wait()
            times[name].append(1e3 * (time.perf_counter() - begin) / count)
    return {name: median(bursts) for name, bursts in times.items()}


def correction_each(step: Any, device: str) -> float:
    """A geobis step that corrects the drift, in milliseconds, over the steps between two such."""
    optimizer = step.__self__
    (interval,) = {plan["correction_interval"] for (plan,) in optimizer.param_groups[0]["plans"]}
    if not interval:
        return 0.0
    for state in optimizer.state.values():
        state["step"] = interval - 1
    begin = time.perf_counter()
    step()
    if device == "cuda":
        torch.cuda.synchronize()
    return 1e3 * (time.perf_counter() - begin) / interval

"""The partition step in one kernel, for many equal-shaped parameters at once.

It stands in for `geobis.optim.step` with Givens blocks and a uniform partition, or a single cell,
and folds the momentum's update into the pass that rotates. The composed step is its oracle.
"""

import importlib
from collections import defaultdict
from collections.abc import Mapping, Sequence
from functools import cache
from typing import Any

import torch

from geobis.designs.base import Allowance
from geobis.designs.partitions import draw_partition, partition_weight
from geobis.geometry.givens import Givens
from geobis.geometry.layout import working_type
from geobis.kernels import backend
from geobis.kernels.operands import CellStep
from geobis.kernels.reference import LARGEST_SMALL_CELL
from geobis.optim.rules import Rule
from geobis.optim.screening import Screening
from geobis.optim.tracks import State, Track, Work


def fits(track: Track, rule: Rule, group: Mapping[str, Any]) -> bool:
    """Whether the fused step computes this track's step."""
    _, rows, columns = track.layout.oriented
    # SGD on a tall orthogonal matrix rotates by a projection of the updated momentum.
    direct = rule.adaptive or rows == columns or group["manifold"] == "isospectral"
    return (
        track.plan.design in ("dense", "partition", "matching")
        and track.plan.blocks == "givens"
        and rows > 1
        and direct
        and rule.lr > 0
        and not group["statistics"]
    )


def has_small_cayley_cells(track: Track) -> bool:
    """Whether the cell kernels take this track, rather than library calls."""
    return track.plan.retraction == "cayley" and track.plan.cell_size <= LARGEST_SMALL_CELL


def step(
    members: Sequence[tuple[Track, State]],
    screening: Screening,
    rule: Rule,
    group: Mapping[str, Any],
) -> None:
    """Step tracks that `fits` accepts."""
    seed, alike = group["seed"], defaultdict(list)
    for track, state in members:
        parameter, gradient = track.parameter, track.parameter.grad
        on_cpu = parameter.is_cpu and not parameter.is_complex() and screening.healthy is None
        if not (on_cpu and group["manifold"] == "orthogonal" and has_small_cayley_cells(track)):
            _step_anywhere(Work(track, state, rule.averaging, screening), rule, seed)
            continue
        momentum = state.get("momentum") if rule.averaging else gradient
        stored = parameter, momentum, gradient, screening.sizes[parameter]
        in_place = not track.plan.transposed and not track.corrects_at(state["step"])
        if in_place and (job := _job(track, state, stored, rule, seed)):
            alike[track.layout, track.plan, parameter.dtype].append((track, job))
        else:
            # What needs copies, new state or a correction goes alone, to keep the peak memory low.
            _step_alone(Work(track, state, rule.averaging, screening), rule, seed)
    for together in alike.values():
        _launch(together[0][0], [job for _, job in together], rule)
        torch.autograd.graph.increment_version([track.parameter for track, _ in together])


def _job(track: Track, state: State, operands: Sequence[Any], rule: Rule, seed: int) -> Any:
    """The CPU kernel's view of (point, momentum, gradient, row sizes), if it can address them."""
    count, rows, columns = track.layout.oriented
    needed = {
        name: (matrices, count * rows * columns)
        for name, matrices in zip(("point", "momentum", "gradient"), operands, strict=False)
    }
    if rule.adaptive:
        needed["sizes"] = operands[3], count * rows
        needed["roots"] = state.get("gradient_rms"), count * rows if rows == columns else count
    if "pace" in state:
        needed["pace"] = state["pace"], count
    kernels, dtype, addresses = _kernels(), working_type(track.parameter.dtype), {}
    for name, (tensor, entries) in needed.items():
        if not kernels.is_addressable(tensor, entries, dtype):
            return None
        addresses[name] = tensor.data_ptr()
    key = 0 if track.plan.design == "dense" else track.stream(seed, state["step"]).key()
    return kernels.Job(state["step"], key, **addresses)


@cache
def _kernels() -> Any:
    # Importing geobis must not load Numba.
    return importlib.import_module("geobis.kernels.cpu.orthogonal")


def _launch(track: Track, jobs: list[Any], rule: Rule) -> None:
    kernels, shape = _kernels(), track.layout.oriented
    cells, weight = partition_weight(shape[1], track.plan.cell_size)
    rates = kernels.Rates(rule.lr * weight, rule.decay, rule.gain, rule.second_decay, rule.eps)
    kernels.step(jobs, shape, working_type(track.parameter.dtype), cells, rates)


def _step_alone(work: Work, rule: Rule, seed: int) -> None:
    if rule.adaptive:
        work.roots()
    operands = work.point, work.momentum, work.gradient, work.sizes
    if not (job := _job(work.track, work.state, operands, rule, seed)):
        raise RuntimeError(
            f"{work.track.name} and its state differ in type or device. Build a new optimizer."
        )
    _launch(work.track, [job], rule)
    work.store(moved=True)


def _step_anywhere(work: Work, rule: Rule, seed: int) -> None:
    track, plan = work.track, work.track.plan
    blocks = track.geometry.blocks(work.point, rule.direction(work), plan.split)
    assert isinstance(blocks, Givens)
    if plan.design == "dense":
        order, cells, weight = blocks.single_cell()
    else:
        stream = track.stream(seed, work.state["step"])
        order, cells, weight = draw_partition(
            blocks, Allowance(0, cell_size=plan.cell_size), stream
        )
    moments = work.momentum, blocks.scale
    cell_step = CellStep(
        work.point, *moments, order, weight, rule.lr, rule.update(work), work.healthy
    )
    backend(work.point).step_cells(cell_step, cells, plan.retraction)
    work.store(moved=True)

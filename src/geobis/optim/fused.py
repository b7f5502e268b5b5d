"""The partition step in one kernel, for many equal-shaped parameters at once.

It stands in for `geobis.optim.step` with Givens blocks and a uniform partition, or a single cell,
and folds the momentum's update into the pass that rotates. The composed step is its oracle.
"""

import importlib
from collections import defaultdict
from collections.abc import Mapping, Sequence
from functools import cache
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

from geobis.designs.base import Allowance
from geobis.designs.partitions import draw_partition, partition_weight
from geobis.geometry.givens import Givens
from geobis.geometry.layout import is_sharded, working_type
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
    alike = defaultdict(list)
    for track, state in members:
        parameter, gradient = track.parameter, track.parameter.grad
        on_cpu = parameter.is_cpu and not parameter.is_complex() and screening.healthy is None
        one_sided = track.last and not track.side
        if not (on_cpu and one_sided and has_small_cayley_cells(track)):
            _step_anywhere(Work(track, state, rule.averaging, screening), rule, group["seed"])
            continue
        momentum = _turned_momentum(track, state) if rule.averaging else gradient
        sizes = None if track.layout.transposed else screening.sizes[parameter]
        job = _job(track, state, (parameter, momentum, gradient), sizes, rule, group)
        if job and not track.corrects_at(state["step"]):
            alike[track.layout, track.plan, parameter.dtype].append((track, job))
        else:
            # What needs casts, new state or a correction goes alone, to keep the peak memory low.
            _step_alone(Work(track, state, rule.averaging, screening), rule, group)
    for (layout, _, _), together in alike.items():
        launch = _kernels().step_transposed if layout.transposed else _kernels().step
        tracks, jobs = zip(*together, strict=True)
        for batch in _batches(jobs, tracks[0].parameter.nbytes):
            launch(batch, *_settings(tracks[0], rule, group))
        torch.autograd.graph.increment_version([track.parameter for track in tracks])


def _batches(jobs: Sequence[Any], size: int) -> Sequence[Sequence[Any]]:
    """All the jobs at once, unless weights of `size` bytes share memory and so must take turns."""
    starts = sorted(job.point for job in jobs)
    overlapping = any(later - earlier < size for earlier, later in pairwise(starts))
    return [[job] for job in jobs] if overlapping else [jobs]


def _turned_momentum(track: Track, state: State) -> Tensor | None:
    """The momentum as it is stepped, if that is a view."""
    momentum = state.get("momentum")
    if momentum is None or not track.layout.transposed or is_sharded(momentum):
        return momentum
    turned = momentum.reshape(track.layout[:3]).mT
    return turned if turned.data_ptr() == momentum.data_ptr() else None


def _job(
    track: Track,
    state: State,
    matrices: Sequence[Any],
    sizes: Tensor | None,
    rule: Rule,
    group: Mapping[str, Any],
) -> Any:
    """The CPU kernel's view of (point, momentum, gradient), if it can address them."""
    count, rows, columns = track.layout.oriented
    needed = {
        name: (tensor, count * rows * columns)
        for name, tensor in zip(("point", "momentum", "gradient"), matrices, strict=True)
    }
    if sizes is not None:
        needed["sizes"] = sizes, count * rows
    if rule.adaptive:
        pooled = rows != columns and group["manifold"] == "orthogonal"
        needed["roots"] = state.get("gradient_rms"), count if pooled else count * rows
    if "pace" in state:
        needed["pace"] = state["pace"], count
    kernels, dtype, addresses = _kernels(), working_type(track.parameter.dtype), {}
    for name, (tensor, entries) in needed.items():
        if not kernels.is_addressable(tensor, entries, dtype):
            return None
        addresses[name] = tensor.data_ptr()
    key = 0 if track.plan.design == "dense" else track.stream(group["seed"], state["step"]).key()
    return kernels.Job(state["step"], key, **addresses)


@cache
def _kernels() -> Any:
    # Importing geobis must not load Numba.
    return importlib.import_module("geobis.kernels.cpu.fused")


def _settings(track: Track, rule: Rule, group: Mapping[str, Any]) -> tuple[Any, Any]:
    """The form and the rates of a launch."""
    kernels, shape = _kernels(), track.layout.oriented
    cells, weight = partition_weight(shape[1], track.plan.cell_size)
    dtype, orthogonal = working_type(track.parameter.dtype), group["manifold"] == "orthogonal"
    rates = kernels.Rates(rule.lr * weight, rule.decay, rule.gain, rule.second_decay, rule.eps)
    return kernels.Form(shape, dtype, cells, orthogonal), rates


def _step_alone(work: Work, rule: Rule, group: Mapping[str, Any]) -> None:
    sizes = None
    if rule.adaptive:
        work.roots()
        sizes = work.sizes
    matrices = work.point, work.momentum, work.gradient
    if not (job := _job(work.track, work.state, matrices, sizes, rule, group)):
        raise RuntimeError(
            f"{work.track.name} and its state differ in type or device. Build a new optimizer."
        )
    _kernels().step([job], *_settings(work.track, rule, group))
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

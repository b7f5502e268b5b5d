"""The partition step in one kernel, for many equal-shaped parameters at once.

It stands in for `geobis.optim.step` with Givens blocks and a uniform partition, or a single cell,
and folds the momentum's update into the pass that rotates. The composed step is its oracle.
"""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from geobis.designs.base import Allowance
from geobis.designs.partitions import draw_partition, partition_weight
from geobis.geometry.givens import Givens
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
        parameter = track.parameter
        on_cpu = parameter.is_cpu and not parameter.is_complex() and screening.healthy is None
        if not (on_cpu and group["manifold"] == "orthogonal" and has_small_cayley_cells(track)):
            _step_anywhere(Work(track, state, rule.averaging, screening), rule, group["seed"])
            continue
        gradient, sizes = parameter.grad, screening.sizes[parameter]
        operands = [parameter, state.get("momentum") if rule.averaging else gradient, gradient]
        if (
            not track.plan.transposed
            and not track.corrects_at(state["step"])
            and (job := _job(track, state, operands, sizes, rule, group["seed"]))
        ):
            alike[track.layout, track.plan, parameter.dtype].append((track, job))
            continue
        # What needs copies, new state or a correction goes alone, to keep the peak memory low.
        work = Work(track, state, rule.averaging, screening)
        if rule.adaptive:
            work.roots()
        job = _job(
            track,
            state,
            [work.point, work.momentum, work.gradient],
            work.sizes,
            rule,
            group["seed"],
        )
        if job is None:
            raise RuntimeError(
                f"{track.name} and its state differ in type or device. Build a new optimizer."
            )
        _step_on_cpu(track, [job], rule)
        work.store(moved=True)
    for together in alike.values():
        _step_on_cpu(together[0][0], [job for _, job in together], rule)
        torch.autograd.graph.increment_version([track.parameter for track, _ in together])


def _job(
    track: Track, state: State, operands: list[Any], sizes: Tensor | None, rule: Rule, seed: int
) -> Any:
    """The CPU kernel's view of a parameter, if it can address every tensor."""
    from geobis.kernels.cpu.orthogonal import Job, is_addressable

    count, rows, columns = track.layout.oriented
    dtype, lengths = operands[0].dtype, [count * rows * columns] * 3
    if rule.adaptive:
        operands += [sizes, state.get("gradient_rms")]
        lengths += [count * rows, count * rows if rows == columns else count]
    if dtype.itemsize < 4 or not all(map(is_addressable, operands, lengths, [dtype] * 5)):
        return None
    key = 0 if track.plan.design == "dense" else track.stream(seed, state["step"]).key()
    return Job._make([*(operands * 2)[:5], key, state["step"]])


def _step_on_cpu(track: Track, jobs: list[Any], rule: Rule) -> None:
    from geobis.kernels.cpu import orthogonal

    shape = track.layout.oriented
    cells, weight = partition_weight(shape[1], track.plan.cell_size)
    rates = orthogonal.Rates(rule.lr * weight, rule.decay, rule.gain, rule.second_decay, rule.eps)
    orthogonal.step(jobs, shape, cells, rates)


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

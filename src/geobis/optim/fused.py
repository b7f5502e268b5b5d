"""The partition step in one kernel, for many equal-shaped parameters at once.

It stands in for `geobis.optim.step` with Givens blocks and a uniform partition, or a single cell,
and folds the momentum's update into the pass that rotates. The composed step is its oracle.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import torch

from geobis.designs.base import Allowance
from geobis.designs.partitions import draw_partition
from geobis.geometry.givens import Givens
from geobis.kernels import backend
from geobis.kernels.operands import CellStep
from geobis.optim.rules import Rule
from geobis.optim.tracks import Track, Work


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


def step(works: Sequence[Work], rule: Rule, group: Mapping[str, Any]) -> None:
    """Step tracks that have one plan, shape, type and device."""
    plan, steps, cells = works[0].track.plan, [], 1
    allowance = Allowance(0, cell_size=plan.cell_size)
    for work in works:
        blocks = work.track.geometry.blocks(work.point, rule.direction(work), plan.split)
        assert isinstance(blocks, Givens)
        if plan.design == "dense":
            order = torch.arange(blocks.rows, device=work.point.device).expand(blocks.matrices, -1)
            weight: float | torch.Tensor = 1.0
        else:
            order, cells, weight = draw_partition(blocks, allowance, work.stream(group["seed"]))
        update = rule.update(work)
        steps.append(
            CellStep(
                work.point,
                work.momentum,
                blocks.scale,
                order,
                weight,
                rule.lr,
                update,
                work.healthy,
            )
        )
    backend(works[0].point).step_cells(steps, cells, plan.retraction)
    for work in works:
        work.store(moved=True)

"""The default step on matrices whose stored rows are cut evenly among processes. None is gathered.

If the matrices are stored transposed, each process has a share of every row, and the processes add
up their cells' products. Otherwise each process has whole rows, and lends a few to the others: see
`lending`.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, distributed

from geobis.kernels import lending
from geobis.kernels.matrices import Matrices
from geobis.kernels.operands import AllReduce, Direction


def all_reduce(group: Any, sums: Tensor) -> Tensor:
    """The sum over a group's processes. A contiguous tensor takes it in place."""
    distributed.all_reduce(sums := sums.contiguous(), group=group)
    return sums


class Shards(Matrices):
    """A stack with the shape of the whole, of which this process holds the stack `local`."""

    def __init__(self, local: Matrices, group: Any, cuts_rows: bool) -> None:
        count, rows, columns = local.shape
        size = group.size()
        shape = (count, rows * size, columns) if cuts_rows else (count, rows, columns * size)
        super().__init__(local.parts, shape, radii=local.radii)
        self._local = local
        self.group = group
        self.cuts_rows = cuts_rows
        self.kernels: Any = _Kernels(group)

    @property
    def local(self) -> Matrices:
        return self._local

    def at(self, radii: Tensor | None) -> Matrices:
        return Shards(self.local.at(radii), self.group, self.cuts_rows)

    def read(self) -> Tensor:
        raise AssertionError("Only the default step may be given shards.")

    def correct(
        self, correct: Callable[[Tensor, AllReduce | None], None], healthy: Tensor | None
    ) -> None:
        for stack in self.local.stacks():
            if self.cuts_rows:
                correct(stack, self.kernels.all_reduce)
                continue
            # Gram–Schmidt between shards: each shard in turn is corrected, and then projected out
            # of the later shards.
            for rank in range(self.group.size()):
                panel = stack.new_empty(stack.shape)
                if rank == self.group.rank():
                    correct(stack, None)
                    panel.copy_(stack)
                distributed.broadcast(panel, group=self.group, group_src=rank)
                if rank < self.group.rank():
                    stack -= panel @ (panel.mT @ stack)


def _local_direction(direction: Any) -> Direction:
    momentum = direction.momentum and direction.momentum.local
    carried = [each.local for each in direction.carried]
    return direction._replace(gradient=direction.gradient.local, momentum=momentum, carried=carried)


def _once(summed: AllReduce) -> AllReduce:
    """An all-reduce that runs only once, and returns the same result if it is called again.

    If a kernel fails after its all-reduce, its twin in plain PyTorch asks for the sum again. No
    other process would join a second all-reduce.
    """
    found: list[Tensor] = []

    def remembered(sums: Tensor) -> Tensor:
        if not found:
            found.append(summed(sums))
        return found[0]

    return remembered


class _Kernels:
    """The kernels that the default step needs. Each runs locally, and sums across the shards."""

    def __init__(self, group: Any) -> None:
        self.group = group
        self.all_reduce = partial(all_reduce, group)

    def row_products(self, left: Shards, right: Shards) -> Tensor:
        return self.all_reduce(left.local.inner(right.local))

    def combine(self, targets: Shards, keep: Tensor, healthy: Tensor | None) -> None:
        targets.local.scale(keep, healthy)

    def probe_generators(self, points: Shards, vectors: Shards, probes: Tensor) -> Tensor:
        local = points.local
        summed = _once(self.all_reduce)
        if not points.cuts_rows:
            return local.kernels.probe_generators(local, vectors.local, probes, None, summed)
        own = probes.narrow(1, self.group.rank() * local.rows, local.rows)
        sizes = local.kernels.probe_generators(local, vectors.local, own, summed)
        everyones = [torch.empty_like(sizes) for _ in range(self.group.size())]
        distributed.all_gather(everyones, sizes, self.group)
        return torch.cat(everyones, 1)

    def mix(self, direction: Any) -> Matrices:
        followed = direction.gradient.local.kernels.mix(_local_direction(direction))
        return Shards(followed, self.group, direction.gradient.cuts_rows)

    def turn_cells(self, step: Any) -> None:
        local = step.points.local
        direction = _local_direction(step.direction)
        if step.points.cuts_rows:
            lending.turn_cells(step, local, direction, self.group)
        else:
            summed = _once(self.all_reduce)
            local.kernels.turn_cells(
                step._replace(points=local, direction=direction, on_products=summed)
            )

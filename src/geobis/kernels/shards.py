"""The default step on matrices whose stored rows are cut evenly among processes. None is gathered.

If the matrices are stored transposed, each process has a share of every row, and they add up their
cells' products. Otherwise each has whole rows, and they lend each other a few: see `lending`.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, distributed

from geobis.kernels import backend, lending
from geobis.kernels.matrices import Matrices
from geobis.kernels.operands import Blend, CellStep, Seam


def _local(shards: Matrices) -> Matrices:
    assert isinstance(shards, Shards)
    return shards.local


def _local_blend(blend: Blend) -> Blend:
    momentum, carried = blend.momentum and _local(blend.momentum), list(map(_local, blend.carried))
    return replace(blend, gradient=_local(blend.gradient), momentum=momentum, carried=carried)


class Shards(Matrices):
    """A stack with the shape of the whole, of which this process holds the stack `local`."""

    def __init__(self, local: Matrices, group: Any, cuts_rows: bool) -> None:
        (count, rows, columns), size = local.shape, group.size()
        shape = (count, rows * size, columns) if cuts_rows else (count, rows, columns * size)
        super().__init__(local.parts, shape)
        self.local, self.group, self.cuts_rows = local, group, cuts_rows

    def joined(self) -> Tensor:
        raise AssertionError("Only the default step may be given shards.")

    def _add_up(self, sums: Tensor) -> Tensor:
        distributed.all_reduce(sums := sums.contiguous(), group=self.group)
        return sums

    def inner(self, other: Matrices) -> Tensor:
        return self._add_up(self.local.inner(_local(other)))

    def over(self, divisors: Tensor) -> Matrices:
        return Shards(self.local.over(divisors), self.group, self.cuts_rows)

    def assign_scaled(self, sources: Matrices, factors: Tensor, healthy: Tensor | None) -> None:
        self.local.assign_scaled(_local(sources), factors, healthy)

    def probe(self, vectors: Matrices, probes: Tensor) -> Tensor:
        kernels, pair = backend(self.like), (self.local, _local(vectors))
        if not self.cuts_rows:
            return kernels.probe_generators(*pair, probes, over_columns=self._add_up)
        own = probes.narrow(1, self.group.rank() * self.local.rows, self.local.rows)
        sizes = kernels.probe_generators(*pair, own, over_rows=self._add_up)
        everyones = [torch.empty_like(sizes) for _ in range(self.group.size())]
        distributed.all_gather(everyones, sizes, self.group)
        return torch.cat(everyones, 1)

    def settle(self, blend: Blend) -> Tensor:
        return _local_blend(blend).settle()

    def turn(self, step: CellStep) -> None:
        blend = _local_blend(step.blend)
        if self.cuts_rows:
            lending.turn_cells(step, self.local, blend, self.group)
        else:
            self.local.turn(step._replace(points=self.local, blend=blend, seam=self._add_up))

    def correct(
        self, correct: Callable[[Tensor, Seam | None], None], healthy: Tensor | None
    ) -> None:
        for stack in self.local.stacks():
            if self.cuts_rows:
                correct(stack, self._add_up)
                continue
            # Gram–Schmidt between shards: each in turn is corrected, and taken out of later ones.
            for rank in range(self.group.size()):
                panel = stack.new_empty(stack.shape)
                if rank == self.group.rank():
                    correct(stack, None)
                    panel.copy_(stack)
                distributed.broadcast(panel, group=self.group, group_src=rank)
                if rank < self.group.rank():
                    stack -= panel @ (panel.mT @ stack)

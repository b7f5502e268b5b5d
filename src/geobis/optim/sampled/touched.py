"""A stack, such as a table of matrices or a layer's experts, cut down to those with a gradient.

This is water-filling at the budget that caps every score but the zeros, so it adds no noise.
"""

from collections.abc import Sequence

from torch import Tensor

from geobis.designs.catalogue import DESIGNS
from geobis.designs.stream import Stream
from geobis.kernels import is_accelerated
from geobis.kernels.matrices import Matrices, is_worth_cutting, nonzero_matrices
from geobis.optim.sampled.bucket import Bucket
from geobis.optim.weights import Weight


def may_be_cut(weight: Weight) -> bool:
    """Whether it is a stack whose matrices rest while they have no gradient."""
    plan, *others = weight.plans
    return (
        weight.options.get("momentum") == 0
        and is_worth_cutting(plan.layout.count)
        and DESIGNS[plan.design].batched
        and not (others or weight.options["statistics"] or weight.constraint.manifold.rowwise)
        and not is_accelerated(weight.parameter)
    )


class _CutStream(Stream):
    """Deals each chosen matrix the cells that it would get in the whole stack."""

    def __init__(self, name: tuple[int, ...], step: int, count: int, chosen: Tensor) -> None:
        super().__init__(name, step=step)
        self._count = count
        self._chosen = chosen

    def orders(self, matrices: int, rows: int, like: Tensor) -> Tensor:
        return super().orders(self._count, rows, like)[self._chosen]


class TouchedBucket(Bucket):
    """It holds one weight."""

    #: The matrices of this step, or None for all.
    _chosen: Tensor | None

    def stream(self) -> Stream:
        if self._chosen is None:
            return super().stream()
        return _CutStream(self._seeds[0], self.step, self.plan.layout.count, self._chosen)

    def _gather_gradient(self, gradients: Sequence[Tensor]) -> Matrices:
        self._chosen = None
        gradient = super()._gather_gradient(gradients)
        interval = self.plan.correction_interval
        # Drift is taken out of all the matrices, or one might always miss its turn.
        corrects = interval and self.states[0]["step"] % interval == 0
        if self.inputs.rules[self.weights[0].group].takes_sparse and not corrects:
            self._chosen = nonzero_matrices(gradient.stored.stacks()[0])
        return self._cut(gradient, changes=False)

    def _gather(self, name: str, tensors: Sequence[Tensor], changes: bool) -> Matrices:
        return self._cut(super()._gather(name, tensors, changes), changes)

    def _gather_numbers(self, joined: Tensor, changes: bool) -> Tensor:
        return joined if self._chosen is None else self._selected(joined, 0, self._chosen, changes)

    def _cut(self, stack: Matrices, changes: bool) -> Matrices:
        if self._chosen is None:
            return stack
        copy = self._selected(stack.stored.stacks()[0], 0, self._chosen, changes)
        return Matrices([copy], (len(copy), stack.rows, stack.columns), stack.transposed)

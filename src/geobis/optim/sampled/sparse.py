"""A table with a sparse gradient, cut down to the rows that the gradient touches."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from geobis.kernels.matrices import Matrices
from geobis.optim.sampled.bucket import Bucket
from geobis.optim.weights import Weight


def has_sparse_rows(weight: Weight) -> bool:
    """Whether the weight is a table, and its gradient lists some of that table's rows."""
    gradient: Any = weight.parameter.grad
    if not (gradient.is_sparse and gradient.sparse_dim() == 1):
        return False
    layout = weight.plans[0].layout
    is_table = weight.constraint.manifold.rowwise and not layout.transposed
    return is_table and weight.parameter.shape == (layout.rows, layout.columns)


class SparseBucket(Bucket):
    """It holds one table. The other rows, and their state, rest."""

    def _gather_gradient(self, gradients: Sequence[Tensor]) -> Matrices:
        self._rows = gradients[0].indices()[0]
        values = gradients[0].values()
        return Matrices.of(self._layout._replace(rows=len(values)).read(values))

    def _gather(self, name: str, tensors: Sequence[Tensor], changes: bool) -> Matrices:
        table = super()._gather(name, tensors, changes).tensor[0]
        return Matrices.of(self._selected(table, 0, self._rows, changes)[None])

    def _gather_numbers(self, joined: Tensor, changes: bool) -> Tensor:
        return self._selected(joined, 1, self._rows, changes)

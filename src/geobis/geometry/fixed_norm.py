"""Matrices of a fixed Frobenius norm.

SGD and Adam step each as one long row of a table on the sphere. Muon's step is `updates.muon`.
"""

from dataclasses import dataclass

from torch import Tensor

from geobis.geometry.base import Geometry
from geobis.geometry.factors import dot
from geobis.geometry.layout import Layout
from geobis.geometry.sphere import Sphere


@dataclass(frozen=True)
class FixedNorm(Sphere):
    """With `grow_to`, a matrix is free until its entries' root mean square has reached that."""

    grow_to: float = 0.0

    dtypes = Geometry.dtypes
    flattens, takes_zero_row = True, False

    @property
    def name(self) -> str:
        return "sphere"

    def passes(self, layout: Layout) -> list[Layout]:
        return [layout._replace(rows=1, columns=layout.rows * layout.columns)]

    def error(self, matrices: Tensor) -> Tensor:
        squares = dot(matrices, matrices)
        return (squares - 1).abs().masked_fill((squares == 0) & bool(self.grow_to), 0).max()

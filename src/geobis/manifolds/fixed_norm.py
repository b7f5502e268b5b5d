"""Matrices of a fixed Frobenius norm.

`SGD`, `Adam` and `LBFGS` step each as one long row on the sphere. Muon's step is `updates.muon`.
"""

from dataclasses import dataclass

from torch import Tensor

from geobis.layout import Layout
from geobis.manifolds.base import Manifold
from geobis.manifolds.sphere import Sphere
from geobis.numerics.norms import dot


@dataclass(frozen=True)
class FixedNorm(Sphere):
    """With `grow_to`, a matrix is free until its entries' root mean square has reached that."""

    grow_to: float = 0.0

    dtypes = Manifold.dtypes
    options = (*Sphere.options, "grow_to", "tile_size", "half_state")
    geoopt_name = None
    flattens = True
    takes_zero_row = False

    @property
    def kernel_name(self) -> str:
        return "sphere"

    @classmethod
    def has_maps(cls) -> bool:
        return False

    def sides(self, layout: Layout) -> list[Layout]:
        return [layout._replace(rows=1, columns=layout.rows * layout.columns)]

    def error(self, matrices: Tensor) -> Tensor:
        squares = dot(matrices, matrices)
        errors = (squares - 1).abs()
        # A matrix that is to grow may start at zero.
        return errors.masked_fill(squares == 0, 0).max() if self.grow_to else errors.max()

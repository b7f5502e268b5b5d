"""What the two models of hyperbolic space share. A curvature of −c is −1 at the radius 1/√c."""

from typing import ClassVar

import torch
from torch import Tensor

from geobis.manifolds.base import FLOAT_TYPES
from geobis.manifolds.table import TableManifold
from geobis.numerics.norms import row_norms
from geobis.numerics.smooth import ratio, root

# No point travels further than this in one step, where cosh is already 11,000.
LONGEST_STEP = 10.0


class Hyperbolic(TableManifold):
    """Rows at curvature −1, which move along geodesics."""

    retractions = ("exp",)
    dtypes = FLOAT_TYPES
    options = ("curvature",)
    #: Beyond this norm, a type can no longer tell a point from infinity.
    largest_norms: ClassVar[dict[torch.dtype, float]]

    def limits(self, dtype: torch.dtype) -> tuple[float, float]:
        return LONGEST_STEP, self.largest_norms[dtype]

    def bounded(self, rows: Tensor, dtype: torch.dtype) -> Tensor:
        """The rows, shortened where they are too long for this type."""
        return rows * (self.largest_norms[dtype] / row_norms(rows)).clamp(max=1)


def distance_from(squares: Tensor) -> Tensor:
    """The distance d, from a column of sinh²(d/2)."""
    return 2 * root(squares[..., 0]).asinh()


def over_sinh(squares: Tensor) -> Tensor:
    """d / sinh d, from sinh²(d/2)."""
    return ratio(torch.asinh, squares) * (1 + squares).rsqrt()

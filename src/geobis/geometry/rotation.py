"""Orthogonal matrices of determinant +1."""

import torch
from torch import Tensor

from geobis.geometry.layout import Layout
from geobis.geometry.orthogonal import Orthogonal
from geobis.kernels.operands import decomposed, widen


def _reflects(matrices: Tensor) -> Tensor:
    # The product of the pivots itself underflows on the way.
    return decomposed(lambda each: torch.linalg.slogdet(each).sign, matrices) < 0


class Rotation(Orthogonal):
    """No step on the orthogonal group changes the determinant, so only the start differs."""

    dtypes = tuple(dtype for dtype in Orthogonal.dtypes if not dtype.is_complex)

    def advice(self, dtype: torch.dtype) -> str:
        return "A determinant of −1 is refused: negate one row, or use manifold='orthogonal'."

    def passes(self, layout: Layout) -> list[Layout]:
        if layout.rows != layout.columns:
            raise ValueError(
                f"a {layout.rows}×{layout.columns} matrix has no determinant. Use "
                "manifold='orthogonal', or give a shape that ends in two equal sizes."
            )
        return [layout]

    def project(self, matrices: Tensor) -> Tensor:
        def nearest(wide: Tensor) -> Tensor:
            left, _, right = torch.linalg.svd(wide)
            # Reversing the weakest direction costs the least.
            left[..., -1] *= 1 - 2 * _reflects(left @ right)[:, None]
            return left @ right

        return decomposed(nearest, widen(matrices)).to(matrices.dtype)

    def error(self, matrices: Tensor) -> Tensor:
        return super().error(matrices) + 2 * _reflects(matrices).any()

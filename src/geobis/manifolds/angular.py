"""What the maps of rotations and of subspaces share: a path turns the columns by some angles."""

from abc import abstractmethod
from typing import ClassVar

import torch
from torch import Tensor
from torch.linalg import svdvals

from geobis.kernels import HALF_TYPES
from geobis.kernels.rotations import identity_like
from geobis.manifolds.base import Manifold, tolerance_of
from geobis.manifolds.orthogonal import Orthogonal
from geobis.numerics.refusals import anywhere, is_recording, refuse
from geobis.numerics.smooth import root

# With a cosine below this, the direction of a path is lost in float64.
LEAST_COSINE = 1e-7


class Angular(Orthogonal):
    """Real orthonormal columns, with maps. At the *cut locus* several paths are equally short."""

    dtypes = Manifold.dtypes
    #: How two points at the cut locus lie to each other, in the words of an error.
    cut_locus: ClassVar[str]

    @abstractmethod
    def cosines(self, x: Tensor, y: Tensor) -> Tensor:
        """A matrix whose least singular value falls to zero at the cut locus."""

    @abstractmethod
    def angles(self, x: Tensor, y: Tensor) -> Tensor:
        """The angles, from singular values. They have no second derivative where they repeat."""

    def is_cut(self, x: Tensor, y: Tensor, least: float = LEAST_COSINE) -> Tensor:
        """Which pairs are at the cut locus."""
        return svdvals(self.cosines(x, y).detach())[..., -1] < least

    def check_points(self, name: str, points: Tensor, dtype: torch.dtype) -> None:
        errors = (points.mT @ points - identity_like(points)).abs()
        message = f"{name} is not orthonormal. Call geobis.project_({name})."
        refuse(~(errors <= tolerance_of(dtype)), message)

    def exact(self, points: Tensor, dtype: torch.dtype) -> Tensor:
        # Each step of Newton and Schulz squares the error.
        for _ in range(4 if dtype in HALF_TYPES else 3):
            points = points - points @ (points.mT @ points - identity_like(points)) / 2
        return points

    def check_path(self, x: Tensor, y: Tensor, dtype: torch.dtype) -> None:
        cut = self.is_cut(x, y, max(LEAST_COSINE, 2 * torch.finfo(dtype).eps))
        refuse(cut, f"x and y {self.cut_locus}, so no one path between them is shortest. Move one.")

    def distance(self, x: Tensor, y: Tensor) -> Tensor:
        cut = self.is_cut(x, y)
        tangent = self.logmap(x, x.where(cut[..., None, None], y))
        squares = tangent.square().sum((-2, -1))
        if not (is_recording() or anywhere(cut)):
            return root(squares)
        # The other pairs go in as constants, whose derivatives cannot be NaN.
        far = (each.where(cut[..., None, None], each.detach()) for each in (x, y))
        return root(self.angles(*far).square().sum(-1).where(cut, squares))

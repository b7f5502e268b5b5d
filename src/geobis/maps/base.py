"""What the maps need of a manifold."""

from abc import ABC, abstractmethod

import torch
from torch import Tensor


class Geodesics(ABC):
    """Points and tangents lie along the last axis, or for matrices the last two, at radius 1.

    Each formula is a smooth function of squared lengths, so that its derivatives are right where
    points meet.
    """

    def check(self, name: str, points: Tensor, dtype: torch.dtype) -> None:  # noqa: B027
        """Refuse what stands for no point. It was rounded to this type."""

    def check_path(self, x: Tensor, y: Tensor, dtype: torch.dtype) -> None:  # noqa: B027
        """Refuse points that have no one shortest path."""

    @abstractmethod
    def distance(self, x: Tensor, y: Tensor) -> Tensor: ...

    @abstractmethod
    def expmap(self, x: Tensor, u: Tensor) -> Tensor:
        """It ignores the part of u that is not tangent."""

    @abstractmethod
    def logmap(self, x: Tensor, y: Tensor) -> Tensor: ...

    @abstractmethod
    def coordinates(self, x: Tensor, u: Tensor) -> Tensor:
        """Real numbers along the last axis, whose length is the tangent's."""

    def pull(self, x: Tensor, points: Tensor, weights: Tensor) -> tuple[Tensor, Tensor]:
        """A tangent at x towards the points' mean, and its coordinates in any orthonormal frame."""
        total = (self.logmap(x, points) * weights).sum(0)
        return total, self.coordinates(x.detach(), total.detach())

    def centre(self, points: Tensor, weights: Tensor) -> Tensor:
        """A point near their mean along the first axis. The weights have as many axes."""
        return (points * weights).sum(0)

    def represent(self, mean: Tensor, points: Tensor) -> Tensor:
        """The mean as a smooth function of the points, where several tensors stand for it."""
        return mean

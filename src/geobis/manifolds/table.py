"""The base of the manifolds of vectors. Their weight is a table, with a point in each row."""

import math
from abc import abstractmethod

import torch
from torch import Tensor

from geobis.blocks.base import Blocks
from geobis.blocks.plan import Plan
from geobis.blocks.probes import Count
from geobis.blocks.rows import Factors
from geobis.kernels.matrices import Matrices
from geobis.kernels.operands import Direction
from geobis.kernels.widths import widen
from geobis.manifolds.base import Manifold
from geobis.numerics.norms import row_norms
from geobis.updates.scales import positive

# This is far past any useful step, and its square cannot overflow.
LONGEST_TURN = 1e15


class TableManifold(Manifold):
    """Its step follows from its frame, and can leave rows out. The momentum is held as coordinates.

    A subclass gives `project`, `error`, `coordinates` and `travel`. It gives `tangent` too, unless
    a tangent's coordinates stand for a tangent at every other point. Its frame is the points.
    """

    block_kinds = ("factors",)
    rowwise = True

    @property
    def kernel_name(self) -> str:
        """The name under which a backend may have kernels for it. A subclass has another."""
        return type(self).__name__.lower()

    def limits(self, dtype: torch.dtype) -> tuple[float, float]:
        """The longest step, and the largest norm of a row."""
        return LONGEST_TURN, math.inf

    @abstractmethod
    def travel(self, point: Tensor, heading: Tensor, distance: Tensor, retraction: str) -> Tensor:
        """Where each row arrives along its unit heading. The result is projected afterwards."""

    def retract(
        self, point: Tensor, tangent: Tensor, step_sizes: float | Tensor, retraction: str
    ) -> Tensor:
        """Where each row arrives along −step_sizes·tangent."""
        lengths = row_norms(widen(tangent))
        heading = tangent / -positive(lengths)
        longest, _ = self.limits(point.dtype)
        distance = (lengths * step_sizes).clamp(max=longest)
        arrived = self.travel(widen(point), heading, distance, retraction).to(point.dtype)
        # A row with nothing to follow keeps its bits.
        return torch.where(lengths > 0, self.project(arrived), point)

    def descend(self, frame: Tensor, tangent: Tensor, step_sizes: float | Tensor) -> Tensor:
        return self.retract(frame, tangent, step_sizes, self.retractions[0])

    def operands(self, points: Matrices, gradient: Matrices) -> tuple[Matrices, Matrices]:
        # The kernels for tables read no half precision.
        return points, Matrices.of(gradient.read()) if gradient.is_half else gradient

    def tangent_sizes(self, points: Matrices, vectors: Matrices, step: Count) -> Tensor:
        return vectors.kernels.row_sizes(vectors.read())

    def gradient_sizes(self, points: Matrices, gradient: Matrices, step: Count) -> Tensor:
        return points.kernels.frame_sizes(self, points, gradient)

    def fuses(self, plan: Plan) -> bool:
        return not plan.signed

    def update_momentum(self, points: Matrices, direction: Direction, plan: Plan) -> Direction:
        followed = points.kernels.mix_in_frame(self, points, direction)
        return direction.updated(Matrices.of(followed))

    def blocks(self, points: Matrices, direction: Direction, plan: Plan) -> Blocks:
        return Factors(points, direction, plan, self)

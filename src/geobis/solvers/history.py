"""The curvature that L-BFGS has seen, and the direction that follows from it."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

# A pair whose step and change of gradient are nearer to a right angle than this is skipped.
LEAST_COSINE = 1e-8
# Two pairs are taken for a quadratic's while their products are this near to symmetric.
ASYMMETRY = 0.1
# A pair is not made conjugate if that would cancel all but this share of its curvature.
LEAST_REMAINDER = 1e-3


class History(NamedTuple):
    """Pairs, the oldest first. None is moved to a new tangent space: only the direction is."""

    steps: Tensor
    changes: Tensor
    #: Entry (i, j) is step i times change j, for i ≤ j.
    products: Tensor

    @classmethod
    def empty(cls, like: Tensor) -> "History":
        return cls(*(like.new_empty(0, length) for length in (len(like), len(like), 0)))

    def conjugated(self, step: Tensor, change: Tensor) -> tuple[Tensor, Tensor]:
        """The pair as if the last search had been exact, which costs no evaluation."""
        if not len(self.steps):
            return step, change
        last_step, last_change = self.steps[-1], self.changes[-1]
        last, own = float(self.products[-1, -1]), float(step.dot(change))
        forward, backward = float(step.dot(last_change)) / last, float(change.dot(last_step)) / last
        gap, remainder = forward - backward, own - forward * backward * last
        if gap * gap * last < ASYMMETRY**2 * own and remainder > LEAST_REMAINDER * own:
            return step.sub(last_step, alpha=forward), change.sub(last_change, alpha=backward)
        return step, change

    def with_pair(self, step: Tensor, change: Tensor, size: int) -> "History":
        """The latest `size` pairs. One that shows no positive curvature is left out."""
        squares = float(step.dot(step)) * float(change.dot(change))
        if not float(step.dot(change)) > LEAST_COSINE * math.sqrt(squares):
            return self
        if surplus := max(len(self.steps) + 1 - size, 0):
            steps, changes, products = (part[surplus:] for part in self)
            self = History(steps, changes, products[:, surplus:])
        steps = torch.cat([self.steps, step[None]])
        products = torch.constant_pad_nd(self.products, (0, 1, 0, 1))
        torch.mv(steps, change, out=products[:, -1])
        return History(steps, torch.cat([self.changes, change[None]]), products)

    def applied(self, gradient: Tensor) -> Tensor:
        """The estimate of the inverse Hessian, times a gradient. With no pair, its heading."""
        steps, changes, products = self
        if not len(steps):
            heading = gradient / gradient.abs().max()
            return heading / heading.norm()
        # The two loops of the usual recursion are two triangular solves.
        back = _solved(products, steps.mv(gradient), upper=True)
        curvatures, last = products.diagonal(), changes[-1]
        scale = float((curvatures[-1] / last.dot(last)).nan_to_num_())
        rest = gradient.addmv(changes.T, back, beta=scale, alpha=-scale)
        lacking = (curvatures * back).addmv_(changes, rest, alpha=-1)
        return rest.addmv_(steps.T, _solved(products.T, lacking, upper=False))


def _solved(triangle: Tensor, vector: Tensor, upper: bool) -> Tensor:
    return torch.linalg.solve_triangular(triangle, vector.unsqueeze(1), upper=upper).squeeze(1)

"""The curvature that L-BFGS has seen, and the direction that follows from it."""

import math
from collections.abc import Callable
from typing import Any

from torch import Tensor

# A pair whose step and change of gradient are nearer to a right angle than this is skipped.
LEAST_COSINE = 1e-8
# Two pairs are taken for a quadratic's while their products are this near to symmetric.
ASYMMETRY = 0.1
# A pair is not made conjugate if that would cancel all but this share of its curvature.
LEAST_REMAINDER = 1e-3
# By default it keeps as many pairs as stay in a processor's cache, within these bounds.
FEWEST = 5
MOST = 20
CACHED_ENTRIES = 2**16

Preconditioner = Callable[[Tensor], Tensor]


def default_size(length: int) -> int:
    """The number of pairs for this many coordinates."""
    return min(max(CACHED_ENTRIES // length, FEWEST), MOST)


class History:
    """A ring of pairs. None is moved to a new tangent space: only the direction is.

    It lives in a parameter's state, whose keys and shapes never change. The two loops of the usual
    recursion solve with the triangle of products sᵢ·yⱼ, for i no later than j. `inverse` is that
    triangle's inverse, which needs no order, and loses its oldest pair with its row and column.
    """

    def __init__(self, state: dict[str, Any]) -> None:
        self.state = state
        self.pairs = state["pairs"]
        self.inverse = state["inverse"]
        self.size = len(self.inverse)
        self._take_views()

    @staticmethod
    def empty(like: Tensor, size: int) -> dict[str, Any]:
        """The state for gradients like this one."""
        tensors = {
            "pairs": like.new_zeros(2, size, len(like)),
            "inverse": like.new_zeros(size, size),
        }
        return tensors | {"count": 0, "scale": 1.0}

    def __len__(self) -> int:
        return min(self.state["count"], self.size)

    def _take_views(self) -> None:
        # Slicing takes longer than a small problem's arithmetic.
        count = len(self)
        self._steps = self.pairs[0, :count]
        self._changes = self.pairs[1, :count]
        self._inverse = self.inverse[:count, :count]
        self._turned = self._steps.T, self._changes.T, self._inverse.T, self._inverse.diagonal()

    def clear(self) -> None:
        """Forget every pair."""
        self.state["count"] = 0
        self.inverse.zero_()
        self._take_views()

    def _slot(self, back: int) -> int:
        return (self.state["count"] - back) % self.size

    def conjugate_(self, step: Tensor, change: Tensor) -> None:
        """Make the pair as if the last search had been exact, which costs no evaluation."""
        if not len(self):
            return
        slot = self._slot(1)
        last_step, last_change = self._steps[slot], self._changes[slot]
        last = 1 / float(self.inverse[slot, slot])
        own = float(step.dot(change))
        forward, backward = float(step.dot(last_change)) / last, float(change.dot(last_step)) / last
        gap = forward - backward
        remainder = own - forward * backward * last
        if gap * gap * last < ASYMMETRY**2 * own and remainder > LEAST_REMAINDER * own:
            step.sub_(last_step, alpha=forward)
            change.sub_(last_change, alpha=backward)

    def add(
        self, step: Tensor, change: Tensor, preconditioner: Preconditioner | None = None
    ) -> None:
        """Put a pair in place of the oldest, unless it shows no positive curvature."""
        own, squares = float(step.dot(change)), float(change.dot(change))
        if not own > LEAST_COSINE * math.sqrt(squares * float(step.dot(step))) > 0:
            return
        squares = float(change.dot(preconditioner(change))) if preconditioner else squares
        slot = self._slot(0)
        state = self.state
        self.pairs[0, slot], self.pairs[1, slot] = step, change
        state.update(count=state["count"] + 1, scale=own / squares)
        if state["count"] <= self.size:
            self._take_views()
        # The oldest pair's column holds nothing but its diagonal.
        self._inverse[slot].zero_()
        column = self._inverse.mv(self._steps.mv(change)).mul_(-1 / own)
        column[slot] = 1 / own
        self._inverse[:, slot] = column

    def applied(self, gradient: Tensor, preconditioner: Preconditioner | None = None) -> Tensor:
        """The estimate of the inverse Hessian, times a gradient. With no pair, its heading."""
        if not len(self):
            if preconditioner:
                return preconditioner(gradient)
            heading = gradient / gradient.abs().max()
            return heading.div_(heading.norm())
        steps, changes, inverse, reciprocals = self._turned
        scale = self.state["scale"]
        back = self._inverse.mv(self._steps.mv(gradient))
        rest = gradient.addmv(changes, back, beta=scale, alpha=-scale)
        rest = preconditioner(rest) if preconditioner else rest
        lacking = back.div_(reciprocals).addmv_(self._changes, rest, alpha=-1)
        return rest.addmv_(steps, inverse.mv(lacking))

"""The iteration of L-BFGS, from a start to a reason to stop."""

import math
from collections.abc import Callable, Mapping
from contextlib import nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor

from geobis.kernels.precision import full_precision, is_lowered
from geobis.solvers.history import History
from geobis.solvers.position import Parts, Piece, Position, write
from geobis.solvers.search import Trial, search

# A loss is taken to be off by this many rounding units.
ROUNDING = 8
# It gives up after this many iterations that bring no new low, of the loss or of the gradient.
PATIENCE = 10


class Run:
    """One call of `step`. The parameters hold whatever point was last evaluated."""

    def __init__(
        self,
        closure: Callable[[], Any],
        pieces: list[Piece],
        settings: Mapping[str, Any],
        kept: Mapping[str, Tensor] | None,
    ) -> None:
        self.settings, self.iterations, self.evaluations = settings, 0, 0
        self._closure = closure
        # The closure keeps the user's own precision.
        self._exactly = full_precision if is_lowered() else nullcontext
        self._rounding = ROUNDING * max(torch.finfo(each.parameter.dtype).eps for each in pieces)
        self.first_loss, self.start = self._evaluate(pieces)
        if all(piece.parameter.grad is None for piece in pieces):
            raise ValueError("closure left no gradient. Call backward() on the loss inside it.")
        if not math.isfinite(self.start.loss + self.start.peak):
            raise ValueError("closure gives a loss or a gradient that is not finite at the start.")
        self.here, gradient = self.start, self.start.gradient
        self.history = History.empty(gradient)
        if kept and kept["steps"].shape[1] == len(gradient):
            self.history = History(*(kept[name].to(gradient) for name in History._fields))

    def _evaluate(self, pieces: list[Piece]) -> tuple[Any, Position]:
        for piece in pieces:
            piece.parameter.grad = None
        self.evaluations += 1
        with torch.enable_grad():
            loss = self._closure()
        if loss is None or (isinstance(loss, Tensor) and loss.numel() != 1):
            found = loss if loss is None else f"a tensor of shape {tuple(loss.shape)}"
            raise ValueError(f"closure returned {found}. Return the loss, as one number.")
        with self._exactly():
            return loss, Position(pieces, float(loss))

    def _attempt(self, direction: Tensor, parts: Parts, size: float) -> Trial[Position] | None:
        if self.evaluations == self.settings["max_eval"]:
            return None
        with self._exactly():
            write(pieces := self.here.descended(parts, size))
        _, there = self._evaluate(pieces)
        # The gradient is tangent, so it sees only the part of the direction that still is.
        return Trial(size, there.loss, -float(there.gradient.dot(direction)), there)

    def _advance(self) -> bool:
        """Take one iteration, unless no lower point is found."""
        here = self.here
        with self._exactly():
            direction, parts = here.tangent(self.history.applied(here.gradient))
        start = Trial(0.0, here.loss, -float(here.gradient.dot(direction)), here)
        if not -math.inf < start.slope < 0:
            return False
        attempt = partial(self._attempt, direction, parts)
        size, _, _, there = search(start, attempt, self._rounding * abs(here.loss))
        if there is here:
            return False
        with self._exactly():
            pair = self.history.conjugated(direction * -size, there.gradient - here.gradient)
            self.history = self.history.with_pair(*pair, self.settings["history_size"])
        self.here, self.iterations = there, self.iterations + 1
        return True

    def iterate(self) -> str:
        """Go on until there is a reason to stop, and return that."""
        settings, idle, change = self.settings, 0, math.inf
        least_loss = least_peak = math.inf
        while True:
            loss, peak = self.here.loss, self.here.peak
            idle = 0 if loss < least_loss or peak < least_peak else idle + 1
            least_loss, least_peak = min(least_loss, loss), min(least_peak, peak)
            for reason, holds in (
                ("tolerance_grad", peak <= settings["tolerance_grad"]),
                ("tolerance_change", change < settings["tolerance_change"]),
                ("max_iter", self.iterations == settings["max_iter"]),
                ("max_eval", self.evaluations == settings["max_eval"]),
                ("stalled", idle > PATIENCE),
            ):
                if holds:
                    return reason
            if self._advance():
                change = abs(loss - self.here.loss)
            elif len(self.history.steps) and self.evaluations != settings["max_eval"]:
                self.history = History.empty(self.here.gradient)
            else:
                idle = PATIENCE

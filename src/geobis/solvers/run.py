"""The iteration of L-BFGS, from a start to a reason to stop."""

import math
import time
from collections.abc import Callable, Mapping
from contextlib import nullcontext
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from geobis.kernels.precision import full_precision, is_lowered
from geobis.solvers.history import History
from geobis.solvers.position import Chart, Piece, Position, write
from geobis.solvers.replicas import Replicas
from geobis.solvers.search import Trial, search

# A loss is taken to be off by this many rounding units.
ROUNDING = 8
# It gives up after this many iterations that bring no new low, of the loss or of the gradient.
PATIENCE = 10
# It has then converged, if these shares are left: of the loss to gain, and of the largest gradient.
SETTLED_LOSS = 1e-12
SETTLED_GRADIENT = 1e-4


class Result(NamedTuple):
    """How a step ended, or how it stands."""

    reason: str
    loss: float
    gradient: float
    iterations: int
    evaluations: int


class Run:
    """One call of `step`. The parameters hold whatever point was last evaluated."""

    def __init__(
        self,
        closure: Callable[[], Any],
        pieces: list[Piece],
        settings: Mapping[str, Any],
        preconditioner: Callable[[list[Tensor]], Any] | None,
    ) -> None:
        self.settings = settings
        self.iterations = 0
        self.evaluations = 0
        self._closure = closure
        self._preconditioner = preconditioner
        self._began = time.monotonic()
        # The closure keeps the user's own precision.
        self._exactly = full_precision if is_lowered() else nullcontext
        self._rounding = ROUNDING * max(torch.finfo(each.parameter.dtype).eps for each in pieces)
        self._replicas = Replicas([p.parameter for p in pieces])
        self._chart = Chart(pieces)
        with self._replicas.watching():
            self.first_loss, self.here = self._evaluate(pieces)
        if all(piece.parameter.grad is None for piece in pieces):
            raise ValueError("closure left no gradient. Call backward() on the loss inside it.")
        if not math.isfinite(self.here.loss + self.here.peak):
            raise ValueError("closure gives a loss or a gradient that is not finite at the start.")
        self.start_loss = self.here.loss
        #: What the last iteration promised to take off the loss.
        self._gain = math.inf

    def result(self, reason: str) -> Result:
        return Result(reason, self.here.loss, self.here.peak, self.iterations, self.evaluations)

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
            return loss, Position(pieces, self._chart, self._replicas.mean(float(loss)))

    def _spent(self) -> str | None:
        """The limit that allows no more evaluations."""
        if self.evaluations == self.settings["max_eval"]:
            return "max_eval"
        limit = self.settings["max_time"]
        late = limit is not None and self._replicas.mean(time.monotonic() - self._began) >= limit
        return "max_time" if late else None

    def _attempt(self, direction: Tensor, size: float) -> Trial[Position] | None:
        if self._spent():
            return None
        with self._exactly():
            write(pieces := self.here.descended(direction, size))
        _, there = self._evaluate(pieces)
        # The gradient is tangent, so it sees only the part of the direction that still is.
        return Trial(size, there.loss, -float(there.gradient.dot(direction)), there)

    def _inverse(self) -> Any:
        return self._preconditioner and partial(self.here.preconditioned, self._preconditioner)

    def _advance(self, history: History) -> bool:
        """Take one iteration, unless no lower point is found."""
        here, state = self.here, history.state
        with self._exactly():
            direction = here.tangent(history.applied(here.gradient, self._inverse()))
        start = Trial(0.0, here.loss, -float(here.gradient.dot(direction)), here)
        if not -math.inf < start.slope < 0:
            return False
        attempt = partial(self._attempt, direction)
        rounding = self._rounding * abs(here.loss)
        (size, _, _, there), state["size"] = search(start, attempt, rounding, state["size"])
        if there is here:
            return False
        self.here = there
        self.iterations = self.iterations + 1
        self._gain = -size * start.slope
        with self._exactly():
            change = torch.sub(there.gradient, here.gradient, out=here.gradient)
            history.conjugate_(direction.mul_(-size), change)
            history.add(direction, change, self._inverse())
        return True

    def iterate(self, history: History, observer: Callable[[Result], Any] | None) -> str:
        """Go on until there is a reason to stop, and return that."""
        settings = self.settings
        state = history.state
        idle = 0
        change = math.inf
        least_loss = least_peak = math.inf
        while True:
            loss, peak = self.here.loss, self.here.peak
            idle = 0 if loss < least_loss or peak < least_peak else idle + 1
            least_loss, least_peak = min(least_loss, loss), min(least_peak, peak)
            state["steepest"] = max(state["steepest"], peak)
            if peak <= settings["tolerance_grad"]:
                return "tolerance_grad"
            if change < settings["tolerance_change"]:
                return "tolerance_change"
            if reason := "max_iter" if self.iterations == settings["max_iter"] else self._spent():
                return reason
            if idle > PATIENCE:
                return "tolerance_change" if self._has_settled(state["steepest"]) else "stalled"
            if self._advance(history):
                change = abs(loss - self.here.loss)
                if observer:
                    write(self.here.pieces)
                    if self._replicas.mean(bool(observer(self.result("running")))):
                        return "callback"
            elif len(history) and not self._spent():
                history.clear()
            else:
                idle = PATIENCE

    def _has_settled(self, steepest: float) -> bool:
        """Whether a run that finds nothing lower has found a minimum to twelve digits."""
        slopes = (piece.parameter.grad for piece in self.here.pieces)
        sizes = [float(each.to_dense().abs().max()) for each in slopes if each is not None]
        fall = self.here.peak / max(steepest, *sizes, 0)
        scale = max(abs(self.here.loss), self._rounding * abs(self.start_loss))
        # With no iteration to tell what is left to gain, the gradient must fall twice as far.
        gainless = self._gain <= SETTLED_LOSS * scale or fall <= SETTLED_GRADIENT**2
        return self._rounding < SETTLED_LOSS and fall <= SETTLED_GRADIENT and gainless

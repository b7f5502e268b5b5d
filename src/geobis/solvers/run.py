"""The iteration of L-BFGS, from a start to a reason to stop."""

import math
import time
from collections.abc import Callable, Mapping
from contextlib import nullcontext
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from geobis.kernels.precision import full_precision, is_lowered
from geobis.solvers.boundary import off_boundary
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
# `tolerance_grad` is meant for a loss whose gradient has been at least this large.
USUAL_GRADIENT = 0.1
# These reasons say that the run can get no further.
ENDS = ("tolerance_grad", "tolerance_change", "stalled")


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
        if self.iterations == self.settings["max_iter"]:
            return "max_iter"
        if self.evaluations == self.settings["max_eval"]:
            return "max_eval"
        limit = self.settings["max_time"]
        late = limit is not None and self._replicas.mean(time.monotonic() - self._began) >= limit
        return "max_time" if late else None

    def _visit(self, pieces: list[Piece]) -> Position | None:
        """Evaluate at these points, unless a limit forbids it."""
        if self._spent():
            return None
        write(pieces)
        return self._evaluate(pieces)[1]

    def _attempt(self, direction: Tensor, size: float) -> Trial[Position] | None:
        with self._exactly():
            pieces = self.here.descended(direction, size)
        if (there := self._visit(pieces)) is None:
            return None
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
        self.iterations += 1
        self._gain = -size * start.slope
        with self._exactly():
            change = torch.sub(there.gradient, here.gradient, out=here.gradient)
            history.conjugate_(direction.mul_(-size), change)
            history.add(direction, change, self._inverse())
        return True

    def iterate(self, history: History, observer: Callable[[Result], Any] | None) -> str:
        """Go on until there is a reason to stop, and return that."""
        # A start on a boundary would crawl for long before it counted as stuck.
        reason = self._leave_boundary(history, observer) if not history.state["steepest"] else None
        while reason in (None, "running"):
            end = self._descend(history, observer)
            reason = (self._leave_boundary(history, observer) if end in ENDS else None) or end
        return str(reason)

    def _leave_boundary(
        self, history: History, observer: Callable[[Result], Any] | None
    ) -> str | None:
        """None if no point is stuck. Otherwise `"running"`, or the reason to stop."""
        least = self._tolerance(history.state["steepest"])
        rounding = self._rounding * abs(self.here.loss)
        there = off_boundary(self.here, self._visit, least, rounding)
        if there is self.here:
            return None
        if there is None:
            return self._spent()
        self.here = there
        self.iterations += 1
        history.clear()
        return "callback" if self._is_stopped_by(observer) else "running"

    def _descend(self, history: History, observer: Callable[[Result], Any] | None) -> str:
        state = history.state
        idle = 0
        change = least_loss = least_peak = math.inf
        while True:
            loss, peak = self.here.loss, self.here.peak
            idle = 0 if loss < least_loss or peak < least_peak else idle + 1
            least_loss, least_peak = min(least_loss, loss), min(least_peak, peak)
            state["steepest"] = max(state["steepest"], peak)
            if peak <= self._tolerance(state["steepest"]):
                return "tolerance_grad"
            if change < self.settings["tolerance_change"]:
                return "tolerance_change"
            if reason := self._spent():
                return reason
            if idle > PATIENCE:
                return self._verdict(state["steepest"])
            if self._advance(history):
                change = abs(loss - self.here.loss)
                if self._is_stopped_by(observer):
                    return "callback"
            elif len(history) and not self._spent():
                history.clear()
            else:
                idle = PATIENCE

    def _tolerance(self, scale: float) -> float:
        """`tolerance_grad`, or less for a loss whose gradients have only ever been this small."""
        return self.settings["tolerance_grad"] * min(1.0, scale / USUAL_GRADIENT)

    def _is_stopped_by(self, observer: Callable[[Result], Any] | None) -> bool:
        if observer is None:
            return False
        write(self.here.pieces)
        answer = observer(self.result("running"))
        # A callback that ends with `file.write(...)` returns a count, which is no request to stop.
        is_flag = (
            isinstance(answer, bool | np.bool_) or getattr(answer, "dtype", None) is torch.bool
        )
        return bool(self._replicas.mean(is_flag and bool(answer)))

    def _verdict(self, steepest: float) -> str:
        """The reason with which a run ends that finds nothing lower."""
        slopes = (piece.parameter.grad for piece in self.here.pieces)
        sizes = [float(each.to_dense().abs().max()) for each in slopes if each is not None]
        steepest = max([steepest, *sizes])
        loss = abs(self.here.loss)
        # A run that starts at its optimum has seen no steep gradient, but knows the loss's scale.
        if self.here.peak <= self._tolerance(max(steepest, loss)):
            return "tolerance_grad"
        fall = self.here.peak / steepest
        scale = max(loss, self._rounding * abs(self.start_loss))
        # With no iteration to tell what is left to gain, the gradient must fall twice as far.
        gainless = self._gain <= SETTLED_LOSS * scale or fall <= SETTLED_GRADIENT**2
        settled = self._rounding < SETTLED_LOSS and fall <= SETTLED_GRADIENT and gainless
        return "tolerance_change" if settled else "stalled"

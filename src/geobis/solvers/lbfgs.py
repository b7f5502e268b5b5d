"""The `torch.optim` interface of L-BFGS."""

import copy
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from geobis.kernels.precision import full_precision
from geobis.optim.groups import warn_of_foreign_manifold
from geobis.optim.options import Group, check_keywords_fit, is_on, plain
from geobis.optim.weights import names_in
from geobis.solvers.history import History, default_size
from geobis.solvers.options import (
    VIEW,
    check_group,
    check_preconditioned,
    check_settings,
    warn_of_unused_keys,
)
from geobis.solvers.position import Chart, Piece, Position, pieces_of, write
from geobis.solvers.run import Result, Run
from geobis.solvers.stored import FORMAT_VERSION, check_loaded, holder_of, migrate_, resized


class LBFGS(torch.optim.Optimizer):
    """L-BFGS on any mix of manifolds and free parameters, for a loss with no noise.

    It needs no learning rate. One `step(closure)` runs until a reason below holds, and never ends
    at a higher loss than it started from. A loss or gradient that is not finite shortens the step.

    Args:
        params: Tensors, named tensors, or groups such as `param_groups` makes.
        max_iter: The most iterations in one `step`.
        tolerance_grad: Stop once no coordinate of the Riemannian gradient is larger. If none has
            ever reached 0.1, the tolerance shrinks in proportion, so the loss may have any scale.
        history_size: The pairs of vectors that it remembers, each twice the parameters' size. By
            default 20, and for more than a few thousand numbers as few as 5.
        max_eval: The most calls of the closure in one `step`.
        tolerance_change: Stop once an iteration changes the loss by less than this.
        max_time: The most seconds in one `step`. An evaluation that has begun is finished.
        preconditioner: A positive-definite linear map that approximates the inverse Hessian, at any
            scale. It takes a list of tensors, shaped like the parameters that require a gradient,
            and returns such a list.
        callback: Called after each iteration, with the `result` so far. If it returns True, the
            step ends.
        progress: Show a progress bar. This needs `tqdm`.
        **options: `manifold`, which is `"orthogonal"` unless given, and its `shape`, `split`,
            `dim`, `side`, `radius`, `gain`, `curvature` and `rank`.

    Attributes:
        result: After a step, its final `loss` and largest `gradient` coordinate, its `iterations`
            and `evaluations`, and its `reason`. That is the name of the argument that ended it, or
            `"stalled"` if no lower loss could be found: at float32's rounding, or at a kink. After
            a step that raised, or in which every group had `lr=0`, it is None.

    Examples:
        >>> matrix, start = torch.diag(torch.arange(4.0)), torch.full((4,), 0.5)
        >>> optimizer = LBFGS([vector := torch.nn.Parameter(start)], manifold="sphere")
        >>> def closure():
        ...     optimizer.zero_grad()
        ...     (loss := -vector @ matrix @ vector).backward()
        ...     return loss
        >>> _ = optimizer.step(closure)
        >>> optimizer.result.reason, round(optimizer.result.loss, 5)
        ('tolerance_grad', -3.0)
    """

    result: Result | None = None
    preconditioner: Callable[[list[Tensor]], Any] | None = None
    callback: Callable[[Result], Any] | None = None
    progress = False

    def __init__(
        self,
        params: ParamsT,
        max_iter: int = 1000,
        tolerance_grad: float = 1e-7,
        history_size: int | None = None,
        *,
        max_eval: int | None = None,
        tolerance_change: float = 0.0,
        max_time: float | None = None,
        preconditioner: Callable[[list[Tensor]], Any] | None = None,
        callback: Callable[[Result], Any] | None = None,
        progress: bool = False,
        **options: Any,
    ) -> None:
        limits = {"max_iter": max_iter, "max_eval": max_eval, "history_size": history_size}
        tolerances = {"tolerance_grad": tolerance_grad, "tolerance_change": tolerance_change}
        limits_and_time = limits | {"max_time": max_time}
        defaults = {
            key: plain(value) for key, value in (limits_and_time | tolerances | options).items()
        }
        check_settings(defaults)
        for name, function in (("preconditioner", preconditioner), ("callback", callback)):
            if not (function is None or callable(function)):
                raise ValueError(f"{name} is a {type(function).__name__}. Give a function.")
        self.preconditioner = preconditioner
        self.callback = callback
        self.progress = is_on({"progress": progress}, "progress")
        # Schedulers, loggers and checkpoints look for a rate.
        super().__init__(params, VIEW | defaults | {"lr": 1.0})
        check_keywords_fit(options, self.param_groups)

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        """Add a group, or raise a `ValueError` that names the parameter and the fix."""
        super().add_param_group(dict(param_group))
        group = self.param_groups.pop()
        group.update({key: plain(group[key]) for key in VIEW})
        check_group(
            group, position := len(self.param_groups), (self.param_groups or [self.defaults])[0]
        )
        warn_of_unused_keys(group)
        if self.preconditioner:
            check_preconditioned([group])
        for parameter, name in zip(group["params"], names_in(group, position), strict=True):
            warn_of_foreign_manifold(parameter, name, group)
        self.param_groups.append(group | {"format_version": FORMAT_VERSION, "optimizer": "LBFGS"})

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Load a state exactly, or raise a `ValueError` and change nothing."""
        check_loaded(state_dict, self.param_groups)
        # The history is changed in place.
        super().load_state_dict(copy.deepcopy(state_dict))

    def __getstate__(self) -> dict[str, Any]:
        kept = {name: getattr(self, name) for name in ("preconditioner", "callback", "progress")}
        return super().__getstate__() | kept

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self.defaults = {"lr": 1.0, "max_time": None} | self.defaults
        migrate_(self.param_groups, self.state)

    @torch._disable_dynamo
    @torch.no_grad()
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Minimise. As in `torch.optim.LBFGS`, it returns the loss at the start.

        Args:
            closure: Computes the loss, calls `backward` on it, and returns it.
        """
        self.result = None
        settings = self.param_groups[0]
        if closure is None and settings["lr"] == 0:
            # Distributed checkpointing asks for a fresh state in this way.
            pieces = self._pieces(self.param_groups)
            self._history(Position(pieces, Chart(pieces), 0.0).gradient)
            return None
        if not callable(closure):
            raise ValueError("LBFGS needs a closure that computes the loss. Call step(closure).")
        if not any(group["lr"] for group in self.param_groups):
            with torch.enable_grad():
                return closure()
        pieces = self._pieces([group if group["lr"] else None for group in self.param_groups])
        run = Run(closure, pieces, settings, self.preconditioner)
        starts = {piece.parameter: piece.parameter.clone() for piece in run.here.pieces}
        history = self._history(run.here.gradient)
        start = run.result("stalled")
        with ExitStack() as stack:
            observer = self.callback
            if self.progress:
                from tqdm.auto import tqdm

                bar = stack.enter_context(tqdm(desc="LBFGS", total=settings["max_iter"]))
                observer = partial(self._show, bar)
            try:
                result = run.result(run.iterate(history, observer))
            finally:
                # Also after an error or a Ctrl-C, the weights hold the last accepted point.
                if run.iterations and run.here.loss <= start.loss:
                    write(run.here.pieces)
                else:
                    torch._foreach_copy_(list(starts), list(starts.values()))
        if result.loss > start.loss:
            # By rounding alone, so the start was as good.
            reason = "tolerance_change" if result.reason == "tolerance_grad" else result.reason
            result = result._replace(reason=reason, loss=start.loss, gradient=start.gradient)
        self.result = result
        return run.first_loss

    def _show(self, bar: Any, result: Result) -> Any:
        bar.set_postfix(loss=f"{result.loss:.10g}", gradient=result.gradient, refresh=False)
        bar.update()
        return self.callback and self.callback(result)

    def _pieces(self, groups: Sequence[Group | None]) -> list[Piece]:
        """Those of the groups that are given. The others are to rest."""
        pieces = []
        for position, group in enumerate(groups):
            if group is None:
                continue
            check_group(group, position, group)
            moving = (each for each in group["params"] if each.requires_grad and each.numel())
            with full_precision():
                pieces += [piece for each in moving for piece in pieces_of(each, group)]
        if not pieces:
            raise ValueError("No parameter requires a gradient. Call requires_grad_() on one.")
        return pieces

    def _history(self, gradient: Tensor) -> History:
        """The one that is kept, made to fit if the parameters or `history_size` have changed."""
        size = self.param_groups[0]["history_size"] or default_size(len(gradient))
        held = (
            key for key, state in self.state.items() if isinstance(state, dict) and "pairs" in state
        )
        state = self.state.pop(next(held, None), {})  # type: ignore[arg-type]
        wanted = (2, size, len(gradient)), gradient.dtype, gradient.device
        if not state or ((pairs := state["pairs"]).shape, pairs.dtype, pairs.device) != wanted:
            state = resized(state, gradient, size)
        self.state[holder_of(self.param_groups)] = state
        for parameter in (each for group in self.param_groups for each in group["params"]):
            # Distributed checkpointing wants some state for each.
            self.state[parameter].setdefault("count", 0)
        return History(state)

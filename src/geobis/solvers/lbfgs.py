"""The `torch.optim` interface of L-BFGS."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch.optim.optimizer import ParamsT

from geobis.kernels.precision import full_precision
from geobis.optim.binding.groups import warn_of_foreign_manifold
from geobis.optim.binding.members import names_in
from geobis.optim.binding.options import check_keywords_fit, plain
from geobis.solvers.options import VIEW, check_group, check_loaded, check_settings
from geobis.solvers.position import pieces_of, write
from geobis.solvers.run import Run

FORMAT_VERSION = 1


class Result(NamedTuple):
    """How a step ended."""

    reason: str
    loss: float
    gradient: float
    iterations: int
    evaluations: int


class LBFGS(torch.optim.Optimizer):
    """L-BFGS on any mix of manifolds and free parameters, for a loss with no noise.

    It needs no learning rate. One `step(closure)` runs until a reason below holds, and never ends
    at a higher loss than it started from. A loss or gradient that is not finite shortens the step.

    Args:
        params: Tensors, named tensors, or groups such as `param_groups` makes.
        max_iter: The most iterations in one `step`.
        tolerance_grad: Stop once no coordinate of the Riemannian gradient is larger.
        history_size: The pairs of vectors that it remembers, each twice the parameters' size.
        max_eval: The most calls of the closure in one `step`.
        tolerance_change: Stop once an iteration changes the loss by less than this.
        **options: `manifold`, which is `"orthogonal"` unless given, and its `shape`, `split`,
            `dim`, `side`, `radius`, `gain`, `curvature` and `rank`.

    Attributes:
        result: After a step, its final `loss` and largest `gradient` coordinate, its `iterations`
            and `evaluations`, and its `reason`. That is the name of the argument that ended it, or
            `"stalled"` if no lower loss could be found: at the limit of rounding, or at a kink.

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

    def __init__(
        self,
        params: ParamsT,
        max_iter: int = 1000,
        tolerance_grad: float = 1e-7,
        history_size: int = 20,
        *,
        max_eval: int | None = None,
        tolerance_change: float = 0.0,
        **options: Any,
    ) -> None:
        limits = {"max_iter": max_iter, "max_eval": max_eval, "history_size": history_size}
        tolerances = {"tolerance_grad": tolerance_grad, "tolerance_change": tolerance_change}
        defaults = {key: plain(value) for key, value in (limits | tolerances | options).items()}
        check_settings(defaults)
        super().__init__(params, VIEW | defaults)
        check_keywords_fit(options, self.param_groups)

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        """Add a group, or raise a `ValueError` that names the parameter and the fix."""
        super().add_param_group(dict(param_group))
        group = self.param_groups.pop()
        group.update({key: plain(group[key]) for key in VIEW})
        check_group(
            group, position := len(self.param_groups), (self.param_groups or [self.defaults])[0]
        )
        for parameter, name in zip(group["params"], names_in(group, position), strict=True):
            warn_of_foreign_manifold(parameter, name, group)
        self.param_groups.append(group | {"format_version": FORMAT_VERSION, "optimizer": "LBFGS"})

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Load a state exactly, or raise a `ValueError` and change nothing."""
        check_loaded(state_dict, self.param_groups, FORMAT_VERSION)
        super().load_state_dict(state_dict)

    @torch._disable_dynamo
    @torch.no_grad()
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Minimise. As in `torch.optim.LBFGS`, it returns the loss at the start.

        Args:
            closure: Computes the loss, calls `backward` on it, and returns it.
        """
        if not callable(closure):
            raise ValueError("LBFGS needs a closure that computes the loss. Call step(closure).")
        pieces = []
        for position, group in enumerate(self.param_groups):
            check_group(group, position, group)
            moving = (each for each in group["params"] if each.requires_grad and each.numel())
            with full_precision():
                pieces += [piece for each in moving for piece in pieces_of(each, group)]
        if not pieces:
            raise ValueError("No parameter requires a gradient. Call requires_grad_() on one.")
        state: Any = self.state
        run = Run(closure, pieces, self.param_groups[0], state.get("history"))
        starts = {piece.parameter: piece.parameter.clone() for piece in pieces}
        try:
            reason = run.iterate()
        finally:
            # Also after an error or a Ctrl-C, the weights hold the last accepted point.
            end = run.here if run.here.loss <= run.start.loss else run.start
            if end is run.start:
                torch._foreach_copy_(list(starts), list(starts.values()))
            else:
                write(end.pieces)
            # Under no parameter, or loading would cast it to that parameter's type.
            state["history"] = run.history._asdict()
        if reason == "tolerance_grad" and end is not run.here:
            reason = "stalled"
        self.result = Result(reason, end.loss, end.peak, run.iterations, run.evaluations)
        return run.first_loss

"""Muon, for parameters that the user has grouped or for a whole model."""

import sys
from collections.abc import Callable
from traceback import walk_stack
from typing import Any, Unpack

import torch
from torch import Tensor, nn
from torch.optim.lr_scheduler import LambdaLR
from torch.optim.optimizer import ParamsT

from geobis.kernels.transfers import is_capturing
from geobis.layout import is_sharded
from geobis.optim import annealing
from geobis.optim.optimizer import ManifoldOptimizer
from geobis.optim.options import Options, check_number, is_on, switched_on
from geobis.optim.rules.muon import MuonRule
from geobis.recipes.automatic import rates
from geobis.recipes.automatic.overrides import Overrides
from geobis.recipes.automatic.recipe import Recipe
from geobis.recipes.automatic.summary import summary_of

FOR_PARAMETERS: dict[str, Any] = {"lr": 0.04, "momentum": 0.95, "betas": (0.9, 0.999)}
_VIEWS = ("manifold", "shape", "split", "dim", "radius", "grow_to", "side")


class Muon(ManifoldOptimizer):
    """Muon on a manifold: it follows the matrix sign of the momentum, in cells of rows or whole.

    Given a model, it whitens each hidden matrix's momentum tile by tile, and learns that matrix's
    norm apart from its direction. The output layer gets a whitened form of Adam. Everything else
    gets the step of `torch.optim.AdamW`. Each rate follows the parameter's role, and whether its
    layer looks trained at the first step. No weight changes until then.

    Given parameters, it takes orthogonal, Grassmann and isospectral weights, weights of fixed norm,
    and tables on the sphere. A sign is not unbiased, unlike the steps of `SGD` and `Adam`. A weight
    whose gradient is zero, or normal to its manifold, stays where it is.

    Args:
        params: A model; or tensors, named tensors, or groups such as `param_groups` makes.
        lr: The relative change ‖ΔW‖/‖W‖ of a constrained weight in a step, whatever its size. By
            default 0.04. For a model it is the usual hidden matrix's, as `summary` shows it, and
            the other rates are in proportion to it.
        momentum: As in `torch.optim.Muon`. By default 0.95, or for a model 0.9 to 0.95.
        nesterov: Follow the gradient plus `momentum` times the updated momentum. On a fixed norm
            the gradient counts twice.
        steps: For a model: how often the run will call `step`. The rates then warm up, and fall to
            zero, unless a scheduler or other code sets them. It also sets their defaults, for
            which 400 is otherwise assumed.
        schedule: `False` keeps the rates constant, though `steps` is given.
        batch_tokens: For a model: the tokens that one step predicts, or a classifier's examples,
            on all processes together. More raise the default `lr`. By default 2048 are assumed.
        pretrained: For a model: whether all of it has been trained, which calls for far lower
            rates. By default each layer's weights tell.
        overrides: For a model: `{pattern: {key: value}}`, with the keys `role`, `lr`, `split` and
            `pretrained`. Patterns are those of `param_groups`.
        whiten_head: For a model: `False` gives the output layer AdamW.
        euclidean_lr: The `lr` of each Euclidean group that has none of its own, by default 3e-3.
            For a model it replaces the rates of all roles.
        betas: AdamW's, for Euclidean groups and for gains. By default (0.9, 0.999). A model's
            depend on the role, and its gains take `momentum` for both.
        eps: AdamW's too.
        weight_decay: Decoupled, and for Euclidean groups only.
        maximize: Climb the loss.
        **options: `manifold`, `radius`, `tile_size` and the others on the options page. For a
            model, `gain=False` holds the hidden matrices' norms.

    Examples:
        >>> model = nn.Sequential(nn.Embedding(256, 48), nn.Linear(48, 192), nn.Linear(192, 10))
        >>> print(Muon(model, steps=300).summary())
        parameter  count  shape    role       update            start  lr
        1.weight   1      192×48   hidden     Muon, fixed-norm  fresh  0.048
        0.weight   1      256×48   embedding  AdamW             fresh  0.22
        *.bias     2      several  vector     AdamW             fresh  0.04
        2.weight   1      10×192   head       Adam, whitened    fresh  0.02
        The rates rise for 30 steps, and fall to zero by step 300.
    """

    _rule = MuonRule
    _kind = "Muon"
    #: For a model: what sets each layer's rate at the first step.
    _recipe: Recipe | None = None
    #: What this program asks for, which counts for more than a state that it loads.
    _steps: int | None = None
    _schedules = True

    def __init__(
        self,
        params: nn.Module | ParamsT,
        lr: float | Tensor | None = None,
        momentum: float | None = None,
        nesterov: bool = True,
        *,
        steps: int | None = None,
        schedule: bool = True,
        batch_tokens: int | None = None,
        pretrained: bool | None = None,
        overrides: Overrides | None = None,
        whiten_head: bool = True,
        euclidean_lr: float | None = None,
        betas: tuple[float, float] | None = None,
        eps: float = 1e-8,
        weight_decay: float = 0.0,
        maximize: bool = False,
        **options: Unpack[Options],
    ) -> None:
        free_rate = 3e-3 if euclidean_lr is None else euclidean_lr
        usual = FOR_PARAMETERS
        check_number("euclidean_lr", free_rate)
        if isinstance(params, nn.Module) and not isinstance(params, nn.ParameterList):
            if refused := [key for key in _VIEWS if key in options]:
                raise ValueError(
                    f"{refused[0]} does not fit Muon(model), which chooses each weight's own. "
                    "Leave it out, or give Muon the groups of geobis.param_groups(model, ...)."
                )
            check_number("lr", 0 if lr is None else lr)
            given_rates = None if lr is None else float(lr), euclidean_lr
            recipe = Recipe(params, steps, batch_tokens, pretrained, overrides or {}, *given_rates)
            params, rate = recipe.groups(params)
            usual = {"lr": rate, "momentum": recipe.run.momentum(), "betas": rates.BETAS}
            self._recipe = recipe
            self._steps = None if steps is None else int(steps)
            self._schedules = is_on({"schedule": schedule}, "schedule")
            whitens = is_on({"whiten_head": whiten_head}, "whiten_head")
            learns_norms = is_on({"gain": options.pop("gain", True)}, "gain")
            for group in params:
                if learns_norms and group["role"] == "hidden":
                    group["gain"] = True
                group["total_steps"] = self._steps if self._schedules else None
                group["steps_taken"] = 0
                if betas is None and group["role"] in rates.QUICK_ROLES:
                    group["betas"] = recipe.run.quick_betas()
                is_head = group["role"] in ("head", "tied")
                if whitens and is_head and all(map(_can_be_whitened, group["params"])):
                    group["whiten"] = True
        elif (steps, batch_tokens, pretrained, overrides, whiten_head) != (*[None] * 4, True):
            raise ValueError(
                "steps, batch_tokens, pretrained, overrides and whiten_head are for a whole model. "
                "Give the model itself, as in Muon(model, steps=1000), or leave them out."
            )
        given = {"lr": lr, "momentum": momentum, "betas": betas}
        defaults = {key: usual[key] if value is None else value for key, value in given.items()}
        defaults |= {"nesterov": nesterov, "euclidean_lr": free_rate, "eps": eps}
        others = {"weight_decay": weight_decay, **switched_on(maximize=maximize)}
        super().__init__(params, defaults | others, options)
        for group in self.param_groups if self._recipe else ():
            if group["manifold"] != "euclidean":
                # These are the gain's. Loggers take the first for the momentum.
                group["betas"] = group["momentum"], group["momentum"]

    @classmethod
    def for_trainer(cls, **options: Any) -> tuple[Callable[[], Any], dict[str, Any]]:
        """The `optimizer_cls_and_kwargs` of a Hugging Face or TRL trainer.

        The trainer then builds `Muon(model, **options)` itself, once it has added any adapters.
        """
        # The trainer calls this with nothing, and what it gets with the model.
        return lambda: cls, options

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        """Add a group, or raise a `ValueError` that names the parameter and the fix."""
        if not (signed := param_group.get("use_muon", True)):
            param_group = {"manifold": "euclidean", **param_group}
        options = {**self.defaults, **param_group}
        if "use_muon" in param_group and bool(signed) == (options["manifold"] == "euclidean"):
            raise ValueError(
                f"use_muon={signed!r} does not fit manifold={options['manifold']!r}. Leave it out: "
                "manifold='euclidean' takes AdamW, and any other Muon."
            )
        inherited = "lr" not in param_group or _is_from_zero(options["lr"])
        if options["manifold"] == "euclidean" and inherited:
            param_group = {**param_group, "lr": options["euclidean_lr"]}
        super().add_param_group(param_group)
        group = self.param_groups[-1]
        fits = group["manifold"] == "euclidean" and all(map(_can_be_whitened, group["params"]))
        if group.get("whiten") and not fits:
            self.param_groups.pop()
            raise ValueError(
                "whiten is for a Euclidean group of real matrices, such as an output layer's "
                "weight. Move the other parameters to a group without it."
            )

    @torch._disable_dynamo
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Take one step, or warn and change nothing if a gradient is NaN or infinite."""
        waiting = _unjudged(self.param_groups)
        if waiting and self._recipe and not (is_capturing() or annealing.is_rehearsal(waiting)):
            self._recipe.judge(waiting)
            for group in waiting:
                group["judged"] = True
        return super().step(closure)

    def summary(self) -> str:
        """A table of what each parameter got, with its rate at the top of the schedule."""
        groups = [dict(group) for group in self.param_groups]
        waiting = _unjudged(groups)
        # Reading a sharded weight takes every process, and only one may be printing.
        if self._recipe and not any(is_sharded(p) for group in waiting for p in group["params"]):
            self._recipe.judge(waiting)
        lines = summary_of(groups)
        if self._recipe:
            lines.append(annealing.described(groups))
        return "\n".join(lines)

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Load a state exactly, or raise a `ValueError` and change nothing."""
        before = len(self.param_groups)
        super().load_state_dict(state_dict)
        if (count := len(self.param_groups)) != before:
            # A state brings its own groups, and this scheduler's own state lacks its functions.
            for scheduler in annealing.schedulers_of(self.param_groups, LambdaLR):
                if len(set(scheduler.lr_lambdas)) == 1:
                    scheduler.lr_lambdas = scheduler.lr_lambdas[:1] * count
        for group in self.param_groups:
            if "steps_taken" in group and group["total_steps"]:
                steps = self._steps or group["total_steps"]
                group["total_steps"] = steps if self._schedules else None

    def __getstate__(self) -> dict[str, Any]:
        own = {name: getattr(self, name) for name in ("_recipe", "_steps", "_schedules")}
        return super().__getstate__() | own


def _unjudged(groups: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """Those whose layers' rates are still open. One that the user has thinned out keeps its own."""
    waiting = (group for group in groups if group.get("judged") is False)
    return [group for group in waiting if len(group["params"]) == len(group["param_names"])]


def _is_from_zero(lr: Any) -> bool:
    """Whether `ZeroRedundancyOptimizer` is building this optimizer, and put its own rate there."""
    callers = (
        frame.f_locals["self"]
        for frame, _ in walk_stack(sys._getframe())
        if frame.f_code.co_name == "_init_local_optimizer"
    )
    return any(lr is caller.defaults.get("lr") for caller in callers)


def _can_be_whitened(parameter: Tensor) -> bool:
    return parameter.ndim == 2 and parameter.is_floating_point() and parameter.numel() > 0

"""Muon, for parameters that the user has grouped or for a whole model."""

import sys
from collections.abc import Callable, Iterator
from traceback import walk_stack
from typing import Any, Unpack

from torch import Tensor, nn
from torch.optim.optimizer import ParamsT

from geobis.optim.binding.members import names_in
from geobis.optim.binding.options import Options, check_integer, check_number, is_on, switched_on
from geobis.optim.optimizer import ManifoldOptimizer
from geobis.optim.rules.muon import MuonRule
from geobis.recipes import rates
from geobis.recipes.patterns import names_of
from geobis.recipes.roles import Role, roles_of
from geobis.recipes.starts import looks_trained

FOR_PARAMETERS: dict[str, Any] = {"lr": 0.04, "momentum": 0.95, "betas": (0.9, 0.999)}
_VIEWS = ("manifold", "shape", "split", "dim", "radius", "grow_to", "side", "gain")


class Muon(ManifoldOptimizer):
    """Muon on a manifold: it follows the matrix sign of the momentum, in cells of rows or whole.

    Given a model, it keeps each hidden matrix at a fixed norm, into which a small start first
    grows, and whitens its momentum tile by tile. The output layer gets a whitened form of Adam.
    Everything else gets the step of `torch.optim.AdamW`, at a rate for its role. No weight changes
    until the first step. Let the rates warm up, and then fall to zero.

    Given parameters, it takes orthogonal, Grassmann and isospectral weights, weights of fixed norm,
    and tables on the sphere. A sign is not unbiased, unlike the steps of `SGD` and `Adam`. A weight
    whose gradient is zero, or normal to its manifold, stays where it is.

    Args:
        params: A model; or tensors, named tensors, or groups such as `param_groups` makes.
        lr: The relative change ‖ΔW‖/‖W‖ of a constrained weight in a step, whatever its size. By
            default 0.04. For a model it is 0.06 in a small run, and follows the steps, the width
            and the batch. The other rates are in proportion to it.
        momentum: As in `torch.optim.Muon`. By default 0.95, or for a model 0.92 to 0.96.
        nesterov: Follow the gradient plus `momentum` times the updated momentum. On a fixed norm
            the gradient counts twice.
        steps: For a model: how many steps the run will take. It sets the default `lr` and
            `momentum`, for which 400 is otherwise assumed.
        batch_tokens: For a model: the tokens that one step predicts, or a classifier's examples,
            on all processes together. More raise the default `lr`. By default 2048 are assumed.
        pretrained: For a model: whether it has been trained, which makes the default `lr` 50 times
            lower. By default the hidden matrices' largest singular values tell.
        whiten_head: For a model: `False` gives the output layer AdamW.
        euclidean_lr: The `lr` of each Euclidean group that has none of its own, by default 3e-3.
            For a model it replaces the rates of all roles.
        betas: AdamW's, for Euclidean groups and for gains. By default (0.9, 0.999), or for a model
            (0.8, 0.95), and (0.6, 0.997) for its head.
        eps: AdamW's too.
        weight_decay: Decoupled, and for Euclidean groups only.
        maximize: Climb the loss.
        **options: `manifold`, `radius`, `tile_size` and the others on the options page.

    Examples:
        >>> model = nn.Sequential(nn.Embedding(256, 48), nn.Linear(48, 192), nn.Linear(192, 10))
        >>> print(Muon(model, steps=300).summary())
        parameter  shape   role       update            lr
        1.weight   192×48  hidden     Muon, fixed-norm  0.06
        0.weight   256×48  embedding  AdamW             0.16
        1.bias     192     vector     AdamW             0.02
        2.bias     10      vector     AdamW             0.02
        2.weight   10×192  head       Adam, whitened    0.013
    """

    _rule = MuonRule
    _kind = "Muon"

    def __init__(
        self,
        params: nn.Module | ParamsT,
        lr: float | Tensor | None = None,
        momentum: float | None = None,
        nesterov: bool = True,
        *,
        steps: int | None = None,
        batch_tokens: int | None = None,
        pretrained: bool | None = None,
        whiten_head: bool = True,
        euclidean_lr: float | None = None,
        betas: tuple[float, float] | None = None,
        eps: float = 1e-8,
        weight_decay: float = 0.0,
        maximize: bool = False,
        **options: Unpack[Options],
    ) -> None:
        free_rate, usual = 3e-3 if euclidean_lr is None else euclidean_lr, FOR_PARAMETERS
        check_number("euclidean_lr", free_rate)
        if isinstance(params, nn.Module) and not isinstance(params, nn.ParameterList):
            if refused := [key for key in _VIEWS if key in options]:
                raise ValueError(
                    f"{refused[0]} does not fit Muon(model), which chooses each weight's own. "
                    "Leave it out, or give Muon the groups of geobis.param_groups(model, ...)."
                )
            roles = roles_of(params)
            if lr is not None and pretrained is None:
                # A rate that is given needs no look at the weights.
                pretrained = False
            run = _run(roles, steps, batch_tokens, pretrained)
            usual = {"lr": run.share() * rates.hidden_rate(roles), "momentum": run.momentum()}
            usual["betas"] = rates.BETAS
            check_number("lr", rate := usual["lr"] if lr is None else lr)
            params = _groups(params, roles, float(rate), euclidean_lr)
            if is_on({"whiten_head": whiten_head}, "whiten_head"):
                _whiten_heads(params, own_betas=betas is None)
        elif (steps, batch_tokens, pretrained, whiten_head) != (None, None, None, True):
            raise ValueError(
                "steps, batch_tokens, pretrained and whiten_head are for a whole model. Give the "
                "model itself, as in Muon(model, steps=1000), or leave them out."
            )
        given = {"lr": lr, "momentum": momentum, "betas": betas}
        defaults = {key: usual[key] if value is None else value for key, value in given.items()}
        defaults |= {"nesterov": nesterov, "euclidean_lr": free_rate, "eps": eps}
        others = {"weight_decay": weight_decay, **switched_on(maximize=maximize)}
        super().__init__(params, defaults | others, options)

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

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Take one step, or warn and change nothing if a gradient is NaN or infinite."""
        for group in self.param_groups:
            # Where an optimizer has betas, OneCycleLR and CyclicLR take the first for its momentum.
            if "max_momentum" in group:
                group["momentum"] = group["betas"][0]
        return super().step(closure)

    def summary(self) -> str:
        """A table of what each parameter got, with its rate before any schedule."""
        rows = [("parameter", "shape", "role", "update", "lr"), *self._rows()]
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)

    def _rows(self) -> Iterator[tuple[str, ...]]:
        for position, group in enumerate(self.param_groups):
            free, split = group["manifold"] == "euclidean", group.get("split")
            adam = "Adam, whitened" if group.get("whiten") else "AdamW"
            update = adam if free else f"Muon, {group['manifold']}"
            update += f", split {split}" if split and not free else ""
            rate = f"{float(group.get('initial_lr', group['lr'])):.2g}"
            names, shapes = names_in(group, position), group["parameter_shapes"]
            for parameter, name, shape in zip(group["params"], names, shapes, strict=True):
                got = (update, rate) if parameter.requires_grad else ("none while frozen", "")
                yield name, "×".join(map(str, shape or ())), str(group.get("role", "")), *got


def _is_from_zero(lr: Any) -> bool:
    """Whether `ZeroRedundancyOptimizer` is building this optimizer, and put its own rate there."""
    callers = (
        frame.f_locals["self"]
        for frame, _ in walk_stack(sys._getframe())
        if frame.f_code.co_name == "_init_local_optimizer"
    )
    return any(lr is caller.defaults.get("lr") for caller in callers)


def _run(
    roles: dict[Tensor, Role], steps: int | None, tokens: int | None, pretrained: bool | None
) -> rates.Run:
    check_integer("steps", steps := rates.ASSUMED_STEPS if steps is None else steps, 1)
    check_integer("batch_tokens", tokens := rates.TUNED_TOKENS if tokens is None else tokens, 1)
    if pretrained is None:
        pretrained = looks_trained([p for p, role in roles.items() if role.name == "hidden"])
    return rates.Run(steps, tokens, is_on({"pretrained": pretrained}, "pretrained"))


def _can_be_whitened(parameter: Tensor) -> bool:
    return parameter.ndim == 2 and parameter.is_floating_point() and parameter.numel() > 0


def _whiten_heads(groups: list[dict[str, Any]], own_betas: bool) -> None:
    for group in groups:
        if group["role"] in ("head", "tied") and all(map(_can_be_whitened, group["params"])):
            group |= {"whiten": True} | ({"betas": rates.HEAD_BETAS} if own_betas else {})


def _groups(
    model: nn.Module, roles: dict[Tensor, Role], lr: float, euclidean_lr: float | None
) -> list[dict[str, Any]]:
    """The constrained groups, and then the free ones. No value of a weight has a say."""
    names, share = names_of(model), lr / rates.hidden_rate(roles)
    groups: dict[object, dict[str, Any]] = {}
    for parameter, role in roles.items():
        view = {key: value for key, value in (role.view or {}).items() if value is not None}
        if role.name == "hidden":
            options = {"manifold": "fixed-norm", "grow_to": role.inputs**-0.5, **view}
        elif role.name == "orthogonal":
            options = {"manifold": "orthogonal", **view}
        else:
            rate = share * rates.free_rate(role)
            options = {
                "manifold": "euclidean",
                "lr": rate if euclidean_lr is None else euclidean_lr,
            }
        # Rates do not decide the groups, so a state fits an optimizer that was given others.
        kind = role.name, options["manifold"] == "euclidean" or str(options), role.inputs
        group = groups.setdefault(kind, {"params": [], "names": [], "role": role.name, **options})
        group["params"].append(parameter)
        group["names"].append(names[parameter][0])
    return sorted(groups.values(), key=lambda group: group["manifold"] == "euclidean")

"""What both optimizers share: the `torch.optim` interface, and the order of a step."""

import warnings
from collections.abc import Callable
from typing import Any, ClassVar

import torch
from torch import Tensor

from geobis.kernels.precision import full_precision
from geobis.optim.admission import (
    Group,
    admit,
    check_on_manifold,
    make_tracks,
    names_in,
    replan,
    warn_of_saturation,
)
from geobis.optim.checkpoints import FORMAT_VERSION, check_saved, migrated, restore_value
from geobis.optim.deferral import Verdict, obeys_flag
from geobis.optim.driver import step_constrained, step_euclidean
from geobis.optim.options import DEFAULTS, check_group_keys, check_keywords, plain
from geobis.optim.rules import Rule
from geobis.optim.screening import LARGEST_GRADIENT, Screening, free_width, screen
from geobis.optim.tracks import Track

Active = list[tuple[Group, Rule, list[Tensor]]]


def _culprits(parameters: list[Tensor], peaks: list[float]) -> list[Tensor]:
    return [p for p, peak in zip(parameters, peaks, strict=True) if not peak < LARGEST_GRADIENT]


class ManifoldOptimizer(torch.optim.Optimizer):
    """The base of `SGD` and `Adam`."""

    _rule: ClassVar[type[Rule]]
    _kind: ClassVar[str]

    def __init__(self, params: Any, defaults: Group, options: Any) -> None:
        check_keywords(options, [*defaults, *DEFAULTS])
        self._forget()
        settings = {**defaults, **DEFAULTS, **options}
        super().__init__(params, {key: plain(value) for key, value in settings.items()})

    def _forget(self) -> None:
        """Drop what is derived from the groups. It is never saved, and is rebuilt on demand."""
        self._tracks: dict[Tensor, list[Track]] = {}
        # Each weight's version when last seen on its manifold. Another means someone else wrote.
        self._versions: dict[Tensor, int] = {}
        self._statistics: dict[str, float] = {}
        self._verdict: Verdict | None = None

    def add_param_group(self, param_group: Group) -> None:
        """Add a group, or raise a `ValueError` that names the parameter and the fix."""
        check_group_keys(param_group, ["params", *self.defaults])
        # A copy, so that the caller's group is not filled with this optimizer's defaults.
        super().add_param_group(dict(param_group))
        group = self.param_groups.pop()
        group.update({key: plain(group[key]) for key in self.defaults})
        rule = self._rule(group)
        admit(group, len(self.param_groups), self.defaults)
        if rule.adaptive:
            warn_of_saturation(group)
        shapes = [tuple(parameter.shape) for parameter in group["params"]]
        group.update(format_version=FORMAT_VERSION, optimizer=self._kind, parameter_shapes=shapes)
        self.param_groups.append(group)
        self._versions.update({p: p._version for p in group["params"] if not p.is_meta})

    # Unlike `torch.compiler.disable`, this does not import the compiler along with geobis.
    @torch._disable_dynamo
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Take one step, or warn and change nothing if a gradient is NaN or infinite."""
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        self._settle()
        self._statistics = {}
        if active := self._prepare():
            with torch.no_grad(), full_precision(active[0][2][0].device.type):
                if screening := self._screen(active):
                    for group, rule, parameters in active:
                        self._step_group(group, rule, parameters, screening)
        return loss

    def _prepare(self) -> Active:
        """What has a gradient. Whatever the user changed is checked here, before any write."""
        active = []
        for position, group in enumerate(self.param_groups):
            # An empty sparse gradient touches no row, like a parameter that was not used.
            parameters = [
                p
                for p in group["params"]
                if p.grad is not None and not (p.grad.is_sparse and not p.grad._nnz())
            ]
            if replan(group, position) or any(p not in self._tracks for p in parameters):
                self._tracks = make_tracks(self.param_groups)
            for parameter in parameters if group["manifold"] != "euclidean" else ():
                if self._versions.get(parameter) != parameter._version:
                    check_on_manifold(parameter, self._tracks[parameter][0].name, group)
            if parameters:
                active.append((group, self._rule(group), parameters))
        return active

    def _screen(self, active: Active) -> Screening | None:
        """Measure the gradients. None if the step is to be skipped."""
        parameters = [parameter for _, _, members in active for parameter in members]
        widths = [
            tracks[0].layout.columns if (tracks := self._tracks[p]) else free_width(p)
            for p in parameters
        ]
        found, peaks = screen([parameter.grad for parameter in parameters], widths)
        sizes = dict(zip(parameters, found, strict=True))
        if all(
            obeys_flag(p, self._tracks[p], rule, group) and p.device == peaks.device
            for group, rule, members in active
            for p in members
        ):
            self._verdict = Verdict(parameters, peaks)
            return Screening(sizes, LARGEST_GRADIENT, (peaks < LARGEST_GRADIENT).all())
        listed = peaks.tolist()
        if bad := _culprits(parameters, listed):
            self._warn(bad)
            return None
        return Screening(sizes, max(listed), None)

    def _step_group(
        self, group: Group, rule: Rule, parameters: list[Tensor], screening: Screening
    ) -> None:
        if group["manifold"] == "euclidean":
            step_euclidean(parameters, [self.state[p] for p in parameters], screening, rule)
            return
        members = [(self._tracks[parameter], self.state[parameter]) for parameter in parameters]
        self._statistics |= step_constrained(members, screening, rule, group)
        self._versions.update({parameter: parameter._version for parameter in parameters})

    def _names(self) -> dict[Tensor, str]:
        return {
            parameter: name
            for position, group in enumerate(self.param_groups)
            for parameter, name in zip(group["params"], names_in(group, position), strict=True)
        }

    def _warn(self, bad: list[Tensor]) -> None:
        listed = ", ".join(map(self._names().__getitem__, bad[:8]))
        more = f" and {len(bad) - 8} more" if len(bad) > 8 else ""
        warnings.warn(
            f"geobis skipped a step: the gradient of {listed}{more} is NaN, infinite or about "
            "to overflow. Weights and optimizer state are unchanged.",
            RuntimeWarning,
            stacklevel=1,
        )

    def _settle(self) -> None:
        """Learn whether the device skipped the last step, and if so take back its step counts."""
        verdict, self._verdict = self._verdict, None
        if verdict is not None and (bad := _culprits(verdict.parameters, verdict.peaks())):
            for parameter in verdict.parameters:
                if self._tracks[parameter]:
                    self.state[parameter]["step"] -= 1
            # Last, since the user may have made this warning an error.
            self._warn(bad)

    def statistics(self) -> dict[str, float]:
        """Plain numbers about the last step, for the groups with `statistics=True`.

        For each constrained parameter the keys are `"NAME/blocks"` (how many were drawn),
        `"NAME/second_moment"` (the expected squared norm of the sampled direction),
        `"NAME/ratio_to_uniform"` (that, over uniform sampling's at the same budget) and
        `"NAME/constraint_error"`. Parameters that share a budget report the pool's first three.
        """
        return dict(self._statistics)

    def state_dict(self) -> dict[str, Any]:
        """The state, as tensors, numbers, strings and plain containers."""
        self._settle()
        return super().state_dict()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Load a state exactly, or raise a `ValueError` and change nothing."""
        accepted: dict[str, Any] = {}

        def intercept(_: object, saved: dict[str, Any]) -> dict[str, Any]:
            saved = migrated(saved)
            check_saved(saved, self.param_groups, self._kind, list(self._names().values()))
            accepted.update(saved)
            # The base class would round every state tensor to its parameter's type.
            return {**saved, "state": {}}

        def restore(_: object) -> None:
            for group, saved in zip(self.param_groups, accepted["param_groups"], strict=True):
                for parameter, key in zip(group["params"], saved["params"], strict=True):
                    for name, value in accepted["state"].get(key, {}).items():
                        self.state[parameter][name] = restore_value(name, value, parameter)

        # As hooks, these run after the user's own rewrite the state, and before they read it.
        with (
            self.register_load_state_dict_pre_hook(intercept),
            self.register_load_state_dict_post_hook(restore, prepend=True),
        ):
            super().load_state_dict(state_dict)

    def __getstate__(self) -> dict[str, Any]:
        self._settle()
        return super().__getstate__()

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(migrated(state))
        self._forget()

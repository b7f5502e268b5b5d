"""What both optimizers share: groups, the order of a step, and saved state."""

import warnings
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any, ClassVar

import torch
from torch import Tensor

from geobis.designs.budgets import count_blocks
from geobis.designs.catalogue import check_limit
from geobis.geometry.constraints import constraint_error, is_on_manifold, locate
from geobis.geometry.layout import HALF_TYPES, local_part
from geobis.kernels.precision import full_precision
from geobis.optim import fused, step
from geobis.optim.checkpoints import FORMAT_VERSION, check_saved, restore_value
from geobis.optim.deferral import Verdict, obeys_flag
from geobis.optim.options import DEFAULTS, check_group_keys, check_keywords, check_options, plain
from geobis.optim.planning import Plan, make_plans
from geobis.optim.rules import Rule
from geobis.optim.screening import LARGEST_GRADIENT, Screening, screen
from geobis.optim.tracks import Track, Work, refresh_master

Group = dict[str, Any]

# Options that a plan depends on. The first three also fix the form of the state.
_PLANNED = [key for key in DEFAULTS if key not in ("seed", "statistics")]
_PERMANENT = _PLANNED[:3]


@contextmanager
def about(name: str) -> Iterator[None]:
    """Put the parameter's name in front of any complaint."""
    try:
        yield
    except ValueError as error:
        raise ValueError(f"{name}: {error}") from None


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
        # Each weight's version after our last write. A different one means someone else wrote.
        self._versions: dict[Tensor, int] = {}
        self._statistics: dict[str, float] = {}
        self._verdict: Verdict | None = None

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._forget()

    def _names(self, group: Group, position: int) -> list[str]:
        names = group.get("param_names") or group.get("names") or ()
        if len(names) == len(group["params"]):
            return list(names)
        return [f"parameter {index} of group {position}" for index in range(len(group["params"]))]

    def add_param_group(self, param_group: Group) -> None:
        """Add a group, or raise a `ValueError` that names the parameter and the fix."""
        check_group_keys(param_group, ["params", *self.defaults])
        # A copy, so that the caller's group is not filled with this optimizer's defaults.
        super().add_param_group(dict(param_group))
        group = self.param_groups.pop()
        group.update({key: plain(group[key]) for key in self.defaults})
        self._rule(group)
        names = self._names(group, len(self.param_groups))
        if len(set(group["params"])) != len(group["params"]):
            raise ValueError("params holds a parameter twice. List each parameter once.")
        if group["manifold"] == "euclidean":
            for key in _PLANNED[1:]:
                if group[key] not in (self.defaults[key], DEFAULTS[key]):
                    raise ValueError(f"{key} does not fit manifold='euclidean'. Leave it out.")
        self._plan(group, names)
        for parameter, name in zip(group["params"], names, strict=True):
            self._check_start(parameter, name, group)
        shapes = [tuple(parameter.shape) for parameter in group["params"]]
        group.update(format_version=FORMAT_VERSION, optimizer=self._kind, parameter_shapes=shapes)
        self.param_groups.append(group)

    def _plan(self, group: Group, names: list[str]) -> None:
        check_options(group)
        plans = []
        for parameter, name in zip(group["params"], names, strict=True):
            with about(name):
                plans.append(
                    [] if group["manifold"] == "euclidean" else make_plans(parameter, group)
                )
        if group["share_budget"] and group["manifold"] != "euclidean":
            self._check_pool(group, plans)
        group["plans"] = [[plan._asdict() for plan in sides] for sides in plans]
        group["planned_options"] = [group[key] for key in _PLANNED]

    def _check_pool(self, group: Group, plans: list[list[Plan]]) -> None:
        draws = 0
        for parameter, (plan, *_) in zip(group["params"], plans, strict=True):
            count, *sides = locate(parameter, group["manifold"], group["shape"])[1].oriented
            if plan.design == "dense" or parameter.device != group["params"][0].device:
                raise ValueError(
                    "share_budget needs matrices with blocks to draw, all on one device. "
                    "Move the others to a group of their own."
                )
            if plan.budget != "scheduled":
                draws += count * count_blocks(plan.budget, plan.split.count_blocks(*sides))
            check_limit(plan.design, draws)

    def _check_start(self, parameter: Tensor, name: str, group: Group) -> None:
        manifold, shape = group["manifold"], group["shape"]
        if parameter.is_meta or self._versions.get(parameter) == parameter._version:
            return
        if not is_on_manifold(parameter, manifold, shape):
            extra = "" if shape is None else f", shape={shape}"
            raise ValueError(
                f"{name} is not on manifold={manifold!r}: its constraint error is "
                f"{constraint_error(parameter, manifold, shape):.2g}. Call "
                f"geobis.project_(parameter, {manifold!r}{extra}) first, or build the groups with "
                "geobis.param_groups, which does."
            )
        self._versions[parameter] = parameter._version

    def _prepare(self) -> None:
        """Follow what the user changed since the last step, before anything else changes."""
        index = 0
        for position, group in enumerate(self.param_groups):
            planned = dict(zip(_PLANNED, group["planned_options"], strict=True))
            if any(group[key] != value for key, value in planned.items()):
                group.update({key: plain(group[key]) for key in _PLANNED})
                for key in _PERMANENT:
                    if group[key] != plain(planned[key]):
                        raise ValueError(f"{key} cannot change in a run. Build a new optimizer.")
                self._plan(group, self._names(group, position))
                self._tracks.clear()
            for offset, parameter in enumerate(group["params"]):
                if group["manifold"] != "euclidean" and parameter.grad is not None:
                    if parameter not in self._tracks:
                        self._tracks[parameter] = self._make_tracks(
                            position, offset, index + offset
                        )
                    self._check_start(parameter, self._tracks[parameter][0].name, group)
            index += len(group["params"])

    def _make_tracks(self, position: int, offset: int, index: int) -> list[Track]:
        group = self.param_groups[position]
        parameter, name = group["params"][offset], self._names(group, position)[offset]
        geometry, layout = locate(parameter, group["manifold"], group["shape"])
        plans = [Plan(**saved) for saved in group["plans"][offset]]
        return [
            Track(
                parameter,
                name,
                index,
                side,
                geometry,
                layout._replace(transposed=plan.transposed),
                plan,
            )
            for side, plan in enumerate(plans)
        ]

    # Unlike `torch.compiler.disable`, this does not import the compiler along with geobis.
    @torch._disable_dynamo
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Take one step, or warn and change nothing if a gradient is NaN or infinite."""
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        active = [p for group in self.param_groups for p in group["params"] if p.grad is not None]
        if active:
            with torch.no_grad(), full_precision(active[0].device.type):
                self._step(active)
        return loss

    def _step(self, active: list[Tensor]) -> None:
        self._settle()
        rules = [self._rule(group) for group in self.param_groups]
        self._prepare()
        self._statistics = {}
        widths = [
            self._tracks[p][0].layout.columns if p in self._tracks else (p.shape or (1,))[-1] or 1
            for p in active
        ]
        sizes, peaks = screen([parameter.grad for parameter in active], widths)
        members = [
            [p for p in group["params"] if p.grad is not None] for group in self.param_groups
        ]
        groups = list(zip(members, rules, self.param_groups, strict=True))
        if all(
            p.device == peaks.device and obeys_flag(p, self._tracks.get(p, []), rule, group)
            for parameters, rule, group in groups
            for p in parameters
        ):
            self._verdict = Verdict(active, peaks)
            peak, healthy = LARGEST_GRADIENT, (peaks < LARGEST_GRADIENT).all()
        elif self._refuses(active, found := peaks.tolist()):
            return
        else:
            peak, healthy = max(found), None
        screening = Screening(dict(zip(active, sizes, strict=True)), peak, healthy)
        for parameters, rule, group in groups:
            if group["manifold"] != "euclidean":
                self._step_constrained(parameters, screening, rule, group)
            elif parameters:
                self._step_euclidean(parameters, screening, rule)

    def _settle(self) -> None:
        """Learn whether the device skipped the last step, and if so take back its step counts."""
        verdict, self._verdict = self._verdict, None
        if verdict is not None and self._refuses(verdict.parameters, verdict.peaks()):
            for parameter in verdict.parameters:
                if parameter in self._tracks:
                    self.state[parameter]["step"] -= 1

    def state_dict(self) -> dict[str, Any]:
        """The state, as tensors, numbers, strings and plain containers."""
        self._settle()
        return super().state_dict()

    def __getstate__(self) -> dict[str, Any]:
        self._settle()
        return super().__getstate__()

    def _all_names(self) -> list[str]:
        groups = enumerate(self.param_groups)
        return [name for position, group in groups for name in self._names(group, position)]

    def _refuses(self, active: list[Tensor], peaks: list[float]) -> bool:
        """Warn, and say so, if a gradient is bad."""
        culprits = {p for p, peak in zip(active, peaks, strict=True) if not peak < LARGEST_GRADIENT}
        if not culprits:
            return False
        parameters = [parameter for group in self.param_groups for parameter in group["params"]]
        names = [
            name for name, p in zip(self._all_names(), parameters, strict=True) if p in culprits
        ]
        listed = ", ".join(names[:8]) + (f" and {len(names) - 8} more" if len(names) > 8 else "")
        warnings.warn(
            f"geobis skipped a step: the gradient of {listed} is NaN, infinite or about to "
            "overflow. Weights and optimizer state are unchanged.",
            RuntimeWarning,
            stacklevel=1,
        )
        return True

    def _step_constrained(
        self, parameters: list[Tensor], screening: Screening, rule: Rule, group: Group
    ) -> None:
        def work_on(track: Track) -> Work:
            state, sizes = self.state[track.parameter], screening.sizes[track.parameter]
            return Work(track, state, rule.averaging, sizes, screening.healthy)

        # An empty sparse gradient touches no row, like a parameter that was not used.
        parameters = [p for p in parameters if not (p.grad.is_sparse and not p.grad._nnz())]  # type: ignore[union-attr]
        for parameter in parameters:
            state = self.state[parameter]
            state["step"] = int(state.get("step", 0)) + 1
            refresh_master(self._tracks[parameter][0], state)
        for tracks in zip(*(self._tracks[parameter] for parameter in parameters), strict=True):
            if group["share_budget"]:
                self._record(
                    tracks, step.step([work_on(track) for track in tracks], rule, group), group
                )
                continue
            alike = defaultdict(list)
            for track in tracks:
                work = work_on(track)
                if not fused.fits(track, rule, group):
                    self._record([track], step.step([work], rule, group), group)
                elif work.in_place:
                    alike[track.layout, track.plan, work.point.dtype, work.point.device].append(
                        work
                    )
                else:
                    # Copies are not kept waiting, so the peak memory is that of one weight.
                    fused.step([work], rule, group)
            for works in alike.values():
                fused.step(works, rule, group)
        for parameter in parameters:
            self._versions[parameter] = parameter._version

    def _step_euclidean(self, parameters: list[Tensor], screening: Screening, rule: Rule) -> None:
        states, weights, gradients = [self.state[p] for p in parameters], [], []
        for parameter, state in zip(parameters, states, strict=True):
            weight = parameter
            if parameter.dtype in HALF_TYPES:
                master = state.get("master", parameter).float()
                current = master.to(parameter.dtype) == parameter
                weight = state["master"] = torch.where(current, master, parameter)
            weights.append(weight)
            gradients.append(local_part(parameter.grad).to(weight.dtype))
        rule.step_euclidean(weights, gradients, states, screening)
        for parameter, weight in zip(parameters, weights, strict=True):
            if weight is not parameter:
                parameter.copy_(weight)
        torch.autograd.graph.increment_version(parameters)

    def _record(self, tracks: Iterable[Track], statistics: dict[str, float], group: Group) -> None:
        for track in tracks if statistics else ():
            error = constraint_error(track.parameter, group["manifold"], group["shape"])
            for key, value in {**statistics, "constraint_error": error}.items():
                self._statistics[f"{track.name}/{track.key(key)}"] = value

    def statistics(self) -> dict[str, float]:
        """Plain numbers about the last step, for the groups with `statistics=True`.

        For each constrained parameter the keys are `"NAME/blocks"` (how many were drawn),
        `"NAME/second_moment"` (the expected squared norm of the sampled direction),
        `"NAME/ratio_to_uniform"` (that, over uniform sampling's at the same budget) and
        `"NAME/constraint_error"`. Parameters that share a budget report the pool's first three.
        """
        return dict(self._statistics)

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Load a state exactly, or raise a `ValueError` and change nothing."""
        accepted: dict[str, Any] = {}

        def intercept(_: object, saved: dict[str, Any]) -> dict[str, Any]:
            check_saved(saved, self.param_groups, self._kind, self._all_names())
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

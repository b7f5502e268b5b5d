"""What the optimizers share: the `torch.optim` interface, and the order of a step."""

from collections.abc import Callable
from typing import Any, ClassVar

import torch
from torch import Tensor

from geobis.kernels import is_accelerated
from geobis.kernels.matrices import is_wrapper
from geobis.kernels.precision import stepping
from geobis.kernels.transfers import is_capturing
from geobis.optim import annealing
from geobis.optim.bind import Binding, Stamps, stamp
from geobis.optim.binding.checks import check_state
from geobis.optim.binding.fingerprints import fingerprint
from geobis.optim.binding.groups import Group, about, plan_new_group, replan, warn_of_saturation
from geobis.optim.binding.members import members_of
from geobis.optim.binding.options import (
    DEFAULTS,
    SWITCHES,
    check_group_keys,
    check_keywords,
    check_keywords_fit,
    optional_options,
    plain,
)
from geobis.optim.capture import Replays
from geobis.optim.guard import warn_of_skip
from geobis.optim.rule import Rule, rate_of
from geobis.optim.stored.checkpoints import checked
from geobis.optim.stored.formats import (
    FORMAT_VERSION,
    check_version,
    compact,
    grouped_as_saved,
    migrated,
    trimmed,
)
from geobis.optim.stored.resetting import forget, forget_rows
from geobis.optim.tiled.whiteners import as_stored


class ManifoldOptimizer(torch.optim.Optimizer):
    """The base of `SGD`, `Adam` and `Muon`. A subclass gives its rule and its stored name."""

    _rule: ClassVar[type[Rule]]
    _kind: ClassVar[str]

    def __init__(self, params: Any, defaults: Group, options: Any) -> None:
        check_keywords(options, [*defaults, *DEFAULTS])
        self._forget()
        settings = {**defaults, **DEFAULTS, **options}
        super().__init__(params, {key: plain(value) for key, value in settings.items()})
        check_keywords_fit(options, self.param_groups)
        self._annealing = annealing.Annealing(self.param_groups)

    def _forget(self) -> None:
        """Drop what is derived from the groups. It is never saved, and is rebuilt on demand."""
        self._binding: Binding | None = None
        self._stamps: Stamps = {}
        self._statistics: dict[str, float] = {}
        self._replays = Replays()

    def add_param_group(self, param_group: Group) -> None:
        """Add a group, or raise a `ValueError` that names the parameter and the fix."""
        manifold = param_group.get("manifold", self.defaults["manifold"])
        check_group_keys(param_group, ["params", *self.defaults], manifold)
        # A copy, so that the caller's group is not filled with this optimizer's defaults.
        group = dict(param_group)
        # The base class refuses to mix groups that have names with groups that have none.
        groups, self.param_groups = self.param_groups, []
        try:
            super().add_param_group(group)
        finally:
            self.param_groups = groups
        if not set(group["params"]).isdisjoint(p for each in groups for p in each["params"]):
            raise ValueError("some parameters appear in more than one parameter group")
        group.update({key: plain(group[key]) for key in self.defaults}, **optional_options(group))
        group.update(format_version=FORMAT_VERSION, optimizer=self._kind)
        rate, usual = rate_of(group), self.defaults["lr"]
        if isinstance(usual, Tensor) and is_accelerated(usual) and type(group["lr"]) is not Tensor:
            # Only a tensor carries a schedule into a CUDA graph.
            group["lr"] = torch.full_like(usual, rate)
        rule = self._rule(group)
        plan_new_group(group, len(self.param_groups), self.defaults, rule.signed)
        if rule.normalised:
            warn_of_saturation(group)
        self.param_groups.append(group)
        if manifold != "euclidean":
            real = (p for p in group["params"] if not (p.is_meta or p.is_inference()))
            self._stamps |= {parameter: stamp(parameter) for parameter in real}

    # Unlike `torch.compiler.disable`, this does not import the compiler along with geobis.
    @torch._disable_dynamo
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Take one step, or warn and change nothing if a gradient is NaN or infinite."""
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        if torch._C._len_torch_dispatch_stack() and is_wrapper(torch.empty(0)):
            raise RuntimeError(
                "optimizer.step() needs real tensors. Call it outside FakeTensorMode."
            )
        capturing = is_capturing()
        if self._replays.counts_on_device and not capturing:
            self._settle()
        self._statistics, groups, states = {}, self.param_groups, self.state
        with stepping():
            binding, (now, gradients) = self._binding, fingerprint(groups, states)
            if binding is None or now != binding.fingerprint:
                # Whatever the user changed is checked here, before any write.
                binding = self._bind(capturing)
            if not gradients:
                return loss
            if binding.irregular:
                binding.make_readable(gradients)
            for group in binding.groups:
                group.read(self._rule, capturing)
            elapsed = None
            if capturing:
                elapsed = self._replays.begin_capture(binding.members, groups, self._rule.signed)
                self._replays.kept.append(binding)
            factor = self._annealing.factor(groups, elapsed)
            for group in binding.groups:
                group.lr = group.scaled_lr(factor)
            if clearance := binding.guard.inspect(gradients, elapsed):
                if clearance.healthy is not None and not self._replays.counts_on_device:
                    clearance = clearance._replace(rehearses=True)
                for group in binding.groups:
                    for program in group.programs:
                        found = program.run(states, gradients, group.rule, group.lr, clearance)
                        self._statistics |= found
                if binding.tiled is not None:
                    binding.tiled.run(states, gradients, clearance)
                binding.note_step(groups, states)
                if not capturing and any(group.lr for group in binding.groups):
                    annealing.advance(groups, 1)
                if self._replays.counts_on_device or clearance.healthy is not None:
                    self._replays.count(binding.members, clearance)
        return loss

    def _unbind(self) -> None:
        if self._binding is not None:
            self._stamps |= self._binding.stamps()
            self._binding = None

    def _bind(self, capturing: bool) -> Binding:
        self._unbind()
        if capturing:
            # No weight can be read now.
            self._stamps |= {p: stamp(p) for group in self.param_groups for p in group["params"]}
        settings = [key for key in (*self.defaults, *SWITCHES) if key not in (*DEFAULTS, "lr")]
        self._binding = Binding(self.param_groups, self.state, self._rule, settings, self._stamps)
        return self._binding

    def _settle(self) -> None:
        """Bring the step counts up to what the device has really done."""
        annealing.advance(self.param_groups, self._replays.settle(self.state))
        if self._binding is not None and (culprits := self._binding.guard.settle(self.state)):
            annealing.advance(self.param_groups, -1)
            # Last, since the user may have made this warning an error.
            warn_of_skip(culprits)

    def reset(self, parameter: Tensor, rows: Any = None) -> None:
        """Forget the moments of a weight that you have drawn anew, or of some of its rows.

        Args:
            parameter: One of this optimizer's parameters. Putting its new values on their manifold
                is up to you; `project_` does that.
            rows: Indices, a slice or a mask. Under `dim=0` they count the table's columns.
        """
        self._settle()
        for position, group in enumerate(self.param_groups):
            replan(group, position, self._rule.signed)
        members = members_of(self.param_groups, self._rule)
        if not isinstance(parameter, Tensor) or parameter not in members:
            raise ValueError("parameter is not one of this optimizer's. Give the tensor itself.")
        self._replays.cool()
        self._unbind()
        member, state = members[parameter], self.state.get(parameter, {})
        with stepping():
            member.follow(state)
            if rows is None:
                forget(member, state)
                return
            with about(member.name):
                check_state(member, state)
            forget_rows(member, state, rows, self._rule.slots)

    def statistics(self) -> dict[str, float]:
        """Plain numbers about the last step, for the groups with `statistics=True`.

        For each constrained parameter the keys are `"NAME/blocks"` (how many were drawn),
        `"NAME/second_moment"` (the expected squared norm of the sampled direction),
        `"NAME/ratio_to_uniform"` (that, over uniform sampling's at the same budget) and
        `"NAME/constraint_error"`. Parameters that share a budget report the pool's first three.
        """
        return dict(self._statistics)

    def state_dict(self) -> dict[str, Any]:
        """The state, as tensors, numbers, strings and plain containers.

        If weights are sharded, every process must call this.
        """
        self._settle()

        def shorten(_: object, saved: dict[str, Any]) -> None:
            for group, stored in zip(self.param_groups, saved["param_groups"], strict=True):
                for parameter, key in zip(group["params"], stored["params"], strict=True):
                    if key in saved["state"]:
                        saved["state"][key] = trimmed(as_stored(saved["state"][key], parameter))
            saved["param_groups"] = list(map(compact, saved["param_groups"]))

        with self.register_state_dict_post_hook(shorten, prepend=True):
            return super().state_dict()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Load a state exactly, or raise a `ValueError` and change nothing."""
        accepted: dict[str, Any] = {}

        def intercept(_: object, saved: dict[str, Any]) -> dict[str, Any]:
            check_version(saved)
            groups = grouped_as_saved(self.param_groups, saved["param_groups"])
            accepted.update(checked(migrated(saved), groups, self._kind, self._rule))
            self.param_groups = groups
            # The base class would round every state tensor to its parameter's type.
            keys = {key for group in accepted["param_groups"] for key in group["params"]}
            others = {key: value for key, value in accepted["state"].items() if key not in keys}
            return {**accepted, "state": others}

        def restore(_: object) -> None:
            members = members_of(self.param_groups, self._rule)
            for group, saved in zip(self.param_groups, accepted["param_groups"], strict=True):
                for parameter, key in zip(group["params"], saved["params"], strict=True):
                    for name, value in accepted["state"].get(key, {}).items():
                        self.state[parameter][name] = members[parameter].restored(name, value)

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
        for position, group in enumerate(self.param_groups):
            if group["plans"] is None:
                group["parameter_shapes"] = None
                replan(group, position, self._rule.signed)
        self._forget()
        self._annealing = annealing.Annealing(self.param_groups)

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
from geobis.optim.cache import StepCache
from geobis.optim.capture import Replays
from geobis.optim.groups import about, plan_new_group, replan, warn_of_saturation
from geobis.optim.guard import Skips
from geobis.optim.inputs import StepInputs
from geobis.optim.options import (
    DEFAULTS,
    Group,
    check_group_keys,
    check_keywords,
    check_keywords_fit,
    optional_options,
    plain,
    rate_of,
)
from geobis.optim.rule import Rule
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
from geobis.optim.tensors import check_state
from geobis.optim.tiled.whiteners import as_stored
from geobis.optim.weights import weights_of
from geobis.optim.writes import WriteWatch, stamp_of


class ManifoldOptimizer(torch.optim.Optimizer):
    """The base of `SGD`, `Adam` and `Muon`."""

    #: A subclass sets these two: its rule, and the name under which its state is stored.
    _rule: ClassVar[type[Rule]]
    _kind: ClassVar[str]

    def __init__(self, params: Any, defaults: Group, options: Any) -> None:
        """`defaults` has the rule's hyperparameters, and `options` the user's other keywords."""
        check_keywords(options, [*defaults, *DEFAULTS])
        self._forget()
        settings = {**defaults, **DEFAULTS, **options}
        super().__init__(params, {key: plain(value) for key, value in settings.items()})
        check_keywords_fit(options, self.param_groups)
        self._annealing = annealing.Annealing(self.param_groups)

    def _forget(self) -> None:
        """Drop what is derived from the groups. It is never saved, and is rebuilt on demand."""
        self._cache: StepCache | None = None
        self._writes = WriteWatch()
        self._replays = Replays()
        self._skips = Skips()
        self._statistics: dict[str, float] = {}

    # Unlike `torch.compiler.disable`, this does not import the compiler along with geobis.
    @torch._disable_dynamo
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Take one step, or warn and change nothing if a gradient is NaN or infinite."""
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        if is_wrapper(torch.empty(0)):
            raise RuntimeError(
                "optimizer.step() needs real tensors. Call it outside FakeTensorMode."
            )
        capturing = is_capturing()
        if self._replays.counts_on_device and not capturing:
            self._settle()
        self._statistics = {}
        with stepping():
            cache = self._fitting_cache(capturing)
            if cache.weights and (inputs := self._inputs(cache, capturing)):
                for stepper in cache.steppers:
                    self._statistics |= stepper.step(inputs)
                self._note_step(cache, inputs)
        return loss

    def _fitting_cache(self, capturing: bool) -> StepCache:
        """The last step's cache, or a new one. Whatever the user has changed is checked here."""
        if self._cache is not None and self._cache.fits(self.param_groups, self.state):
            return self._cache
        self._drop_cache()
        self._replan()
        if capturing:
            # No weight can be read during a capture.
            parameters = (each for group in self.param_groups for each in group["params"])
            self._writes.trust({parameter: stamp_of(parameter) for parameter in parameters})
        self._cache = StepCache(self.param_groups, self.state, self._rule, self._writes)
        return self._cache

    def _inputs(self, cache: StepCache, capturing: bool) -> StepInputs | None:
        """What the steppers take, or None if the guard refuses the gradients."""
        gradients = cache.gradients()
        rates = {index: rate_of(group, capturing) for index, group in cache.groups.items()}
        rules = {index: self._rule(group) for index, group in cache.groups.items()}
        elapsed = self._replays.begin_capture(cache, self.param_groups) if capturing else None
        factor = self._annealing.factor(self.param_groups, elapsed)
        if isinstance(factor, Tensor) or factor != 1:
            rates = {index: rate * factor for index, rate in rates.items()}

        if not capturing:
            self._writes.audit(cache.weights)
        peak, healthy, culprits = cache.guard.inspect(list(gradients.values()), capturing)
        if healthy is None:
            self._skips.note(culprits)
        if culprits:
            return None
        inputs = StepInputs(self.state, gradients, rules, rates, peak)
        if healthy is None:
            return inputs
        return inputs._replace(
            healthy=healthy,
            found_inf=(~healthy).float(),
            elapsed=elapsed,
            rehearses=not self._replays.counts_on_device,
        )

    def _note_step(self, cache: StepCache, inputs: StepInputs) -> None:
        cache.note_step(self.param_groups, self.state)
        if inputs.elapsed is None and any(inputs.rates.values()):
            annealing.advance(self.param_groups, 1)
        if self._replays.counts_on_device or inputs.healthy is not None:
            self._replays.count(cache.weights, inputs)

    def _drop_cache(self) -> None:
        if self._cache is not None:
            self._writes.trust(self._cache.stamps())
            self._cache = None

    def _replan(self) -> None:
        for position, group in enumerate(self.param_groups):
            replan(group, position, self._rule.signed)

    def _settle(self) -> None:
        """Bring the step counts up to what the device has really done."""
        annealing.advance(self.param_groups, self._replays.settle(self.state))
        culprits = self._cache.guard.settle(self.state) if self._cache else None
        if culprits:
            annealing.advance(self.param_groups, -1)
        if culprits is not None:
            # This comes last, since it may raise.
            self._skips.note(culprits)

    def add_param_group(self, param_group: Group) -> None:
        """Add a group, or raise a `ValueError` that names the parameter and the fix."""
        manifold = param_group.get("manifold", self.defaults["manifold"])
        check_group_keys(param_group, ["params", *self.defaults], manifold)
        group = self._with_defaults(param_group)
        # Building the rule checks the group's hyperparameters.
        rule = self._rule(group)
        plan_new_group(group, len(self.param_groups), self.defaults, rule.signed)
        if rule.normalised:
            warn_of_saturation(group)
        self.param_groups.append(group)
        if manifold != "euclidean":
            self._writes.add(group["params"])

    def _with_defaults(self, param_group: Group) -> Group:
        """A completed copy of the group. The caller's is left as it is."""
        group = dict(param_group)
        # The base class refuses to mix groups that have names with groups that have none.
        groups = self.param_groups
        self.param_groups = []
        try:
            super().add_param_group(group)
        finally:
            self.param_groups = groups
        if not set(group["params"]).isdisjoint(p for each in groups for p in each["params"]):
            raise ValueError("some parameters appear in more than one parameter group")
        group.update({key: plain(group[key]) for key in self.defaults})
        group.update(optional_options(group))
        group.update(format_version=FORMAT_VERSION, optimizer=self._kind)

        rate = rate_of(group)
        usual = self.defaults["lr"]
        if isinstance(usual, Tensor) and is_accelerated(usual) and type(group["lr"]) is not Tensor:
            # Only a tensor carries a schedule into a CUDA graph.
            group["lr"] = torch.full_like(usual, rate)
        return group

    def reset(self, parameter: Tensor, rows: Any = None) -> None:
        """Forget the moments of a weight that you have drawn anew, or of some of its rows.

        Args:
            parameter: One of this optimizer's parameters. Putting its new values on their manifold
                is up to you; `project_` does that.
            rows: Indices, a slice or a mask. Under `dim=0` they count the table's columns.
        """
        self._settle()
        self._replan()
        weights = weights_of(self.param_groups, self._rule)
        if not isinstance(parameter, Tensor) or parameter not in weights:
            raise ValueError("parameter is not one of this optimizer's. Give the tensor itself.")
        self._replays.cool()
        self._drop_cache()
        weight = weights[parameter]
        state = self.state.get(parameter, {})
        with stepping():
            weight.bring_along(state)
            if rows is None:
                forget(weight, state)
                return
            with about(weight.name):
                check_state(weight, state)
            forget_rows(weight, state, rows, self._rule.slots)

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
            saved["param_groups"] = [compact(group) for group in saved["param_groups"]]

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
            weights = weights_of(self.param_groups, self._rule)
            for group, saved in zip(self.param_groups, accepted["param_groups"], strict=True):
                for parameter, key in zip(group["params"], saved["params"], strict=True):
                    for name, value in accepted["state"].get(key, {}).items():
                        self.state[parameter][name] = weights[parameter].restored(name, value)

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

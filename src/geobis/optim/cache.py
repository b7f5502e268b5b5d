"""The checks and the buckets of a step, which cost more than a small step does, and so are kept."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from torch import Tensor

from geobis.optim.fingerprint import fingerprint, has_gradient
from geobis.optim.groups import about, check_statistics
from geobis.optim.guard import Guard
from geobis.optim.options import Group
from geobis.optim.sorting import steppers_for
from geobis.optim.tensors import check_tensors, is_regular, readable_gradient
from geobis.optim.weights import States, weights_of
from geobis.optim.writes import Stamp, WriteWatch

if TYPE_CHECKING:
    from geobis.optim.rule import Rule


class StepCache:
    """The weights that have gradients, checked and sorted. It is good until `fits` says no.

    Making it changes no weight and no state, so a `ValueError` leaves them as they were.
    """

    def __init__(
        self, groups: Sequence[Group], states: States, rule: "type[Rule]", writes: WriteWatch
    ) -> None:
        everyone = weights_of(groups, rule).values()
        self.weights = [weight for weight in everyone if has_gradient(weight.parameter)]
        self.groups = {weight.group: weight.options for weight in self.weights}

        changes = {}
        for weight in self.weights:
            state = states.get(weight.parameter, {})
            with about(weight.name):
                check_tensors(weight, state)
            if weight.options["statistics"]:
                check_statistics(weight)
            if weight.plans and (change := writes.check(weight, state)):
                changes[weight.parameter] = change

        self._irregular = [weight for weight in self.weights if not is_regular(weight.parameter)]
        self.guard = Guard(self.weights, regular=not self._irregular)
        self.steppers = steppers_for(self.weights, states, changes)

        self._constrained = [weight.parameter for weight in self.weights if weight.plans]
        self._forms = [(parameter.dtype, parameter.shape) for parameter in self._constrained]
        #: What the last step left. The first one makes the state, so until then nothing fits.
        self._fingerprint: list[Any] | None = None
        self._versions: list[int] = []
        self._counts: list[Any] = []

    def fits(self, groups: Sequence[Group], states: States) -> bool:
        """Whether all that it relies on is as its last step left it."""
        return (
            self._fingerprint == fingerprint(groups, states)
            and self._versions == [parameter._version for parameter in self._constrained]
            and self._counts == [states[parameter]["step"] for parameter in self._constrained]
        )

    def note_step(self, groups: Sequence[Group], states: States) -> None:
        """Record what its own step has changed."""
        if self._fingerprint is None:
            self._fingerprint = fingerprint(groups, states)
        self._versions = [parameter._version for parameter in self._constrained]
        self._counts = [states[parameter]["step"] for parameter in self._constrained]

    def stamps(self) -> dict[Tensor, Stamp]:
        """The constrained weights as its last step left them. Empty if it has taken none."""
        stepped = zip(self._constrained, self._forms, self._versions, strict=False)
        return {parameter: Stamp(*form, version) for parameter, form, version in stepped}

    def gradients(self) -> dict[Tensor, Tensor]:
        """Each weight's gradient, as the step can read it. `.grad` itself stays as it is."""
        gradients: dict[Tensor, Any] = {w.parameter: w.parameter.grad for w in self.weights}
        for weight in self._irregular:
            with about(weight.name):
                gradients[weight.parameter] = readable_gradient(weight.parameter)
        return gradients

"""Finding bad gradients before anything is changed.

On a GPU the host does not wait to learn of them. A flag on the device turns every write of the
step into a no-op. The host reads the flag when the next step begins, by which time it is long since
computed, and only then warns and takes back its step counts. So the run goes on as on the CPU.
"""

import math
import warnings
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from geobis.geometry.layout import is_sharded, local_part
from geobis.kernels import backend, reference
from geobis.kernels.matrices import is_gapless, is_plain, is_wrapper
from geobis.kernels.transfers import Download
from geobis.optim.binding.checks import Checked
from geobis.optim.binding.members import Member
from geobis.optim.binding.passes import Pass

# A larger entry could overflow float32 in the step's own sums.
LARGEST_GRADIENT = 1e30


class Clearance(NamedTuple):
    """Leave to take a step."""

    #: A bound on every entry of the gradients.
    peak: float
    #: A flag on the device, if the host has not waited to learn whether the gradients are good.
    healthy: Tensor | None
    #: Inside a CUDA graph: what to add to the host's step counts, on the device.
    elapsed: Tensor | None = None
    #: Also launch what only later steps need, so that it is compiled and tried before any capture.
    rehearses: bool = False
    #: The opposite of `healthy`, as PyTorch's fused steps take it.
    found_inf: Tensor | None = None


class Guard:
    """Clears each step of some members, or has it skipped."""

    def __init__(self, members: Sequence[Checked]) -> None:
        self._members, self._regular = members, all(each.regular for each in members)
        one_device = len({each.parameter.device for each in members}) == 1
        #: The host need not wait to learn whether the gradients are good.
        self.defers = one_device and all(each.obeys_flag for each in members)
        self._runs: dict[Any, list[int]] = {}
        self._pending: Download | None = None

    def inspect(self, gradients: Sequence[Tensor], elapsed: Tensor | None) -> Clearance | None:
        """Measure the gradients. None, with a warning, if the step is to be skipped."""
        peaks = self._peaks(gradients)
        if not self.defers:
            listed = peaks.tolist()
            # A sum keeps a NaN, which a maximum may lose.
            if not sum(listed) < LARGEST_GRADIENT and (culprits := self._culprits(listed)):
                warn_of_skip(culprits)
                return None
            return Clearance(max(listed), None)
        # The host never hears of a replay, so a bad one is skipped without a warning.
        if elapsed is None:
            self._pending = Download(peaks)
        healthy = (peaks < LARGEST_GRADIENT).all()
        return Clearance(LARGEST_GRADIENT, healthy, elapsed, found_inf=(~healthy).float())

    def settle(self, states: Mapping[Tensor, dict[str, Any]]) -> list[str]:
        """If the device skipped the last step, take back its step counts, and name the culprits."""
        if self._pending is None:
            return []
        peaks, self._pending = self._pending.read(), None
        if culprits := self._culprits(peaks):
            for member in self._members:
                if member.passes:
                    states[member.parameter]["step"] -= 1
        return culprits

    def _peaks(self, gradients: Sequence[Any]) -> Tensor:
        """The largest magnitude in each gradient, on any process, in the order of the runs."""
        values = gradients
        if not self._regular:
            values = [g.values() if g.is_sparse else local_part(g) for g in gradients]
        if not (self._regular and self._runs):
            self._runs = defaultdict(list)
            for place, each in enumerate(values):
                kernels = backend(each) if is_plain(each, each.dtype) else reference
                self._runs[kernels, each.dtype, each.device].append(place)
        found = []
        for (kernels, _, _), places in self._runs.items():
            found.append(kernels.peaks(list(map(values.__getitem__, places))))
        peaks = torch.cat([each.to(found[0].device) for each in found]) if found[1:] else found[0]
        if self._regular:
            return peaks
        for mesh in dict.fromkeys(g.device_mesh for g in gradients if is_sharded(g)):
            # Every process must skip, or none, and their runs may differ. A maximum across
            # processes may lose a NaN.
            order = torch.tensor([place for run in self._runs.values() for place in run])
            peaks = peaks.float().nan_to_num(math.inf, math.inf)[order.argsort()]
            self._runs = {None: list(range(len(peaks)))}
            for group in mesh.get_all_groups():
                torch.distributed.all_reduce(peaks, torch.distributed.ReduceOp.MAX, group)
        return peaks

    def _culprits(self, peaks: Sequence[float]) -> list[str]:
        places = (place for run in self._runs.values() for place in run)
        bad = (at for at, peak in zip(places, peaks, strict=True) if not peak < LARGEST_GRADIENT)
        return [self._members[place].name for place in sorted(bad)]


def warn_of_skip(names: list[str]) -> None:
    more = f" and {len(names) - 8} more" if len(names) > 8 else ""
    warnings.warn(
        f"geobis skipped a step: the gradient of {', '.join(names[:8])}{more} is NaN, infinite or "
        "about to overflow. Weights and optimizer state are unchanged.",
        RuntimeWarning,
        stacklevel=1,
    )


def obeys_flag(member: Member, options: Mapping[str, Any], signed: bool) -> bool:
    """Whether this parameter's step can be turned off by a flag on its device."""
    parameter, gradient = member.parameter, member.parameter.grad
    if not backend(parameter).ASYNCHRONOUS or gradient is None:
        return False
    if gradient.layout is not torch.strided or is_sharded(parameter):
        return False
    if not member.passes:
        # Only the fused steps take the flag. They need a weight with no gaps, like its gradient.
        alike = parameter.stride() == gradient.stride()
        return alike and is_gapless(parameter) and not is_wrapper(parameter)
    if options["share_budget"] or options["statistics"]:
        return False
    return all(each.is_replayable(signed) or _draws_on_device(each) for each in member.passes)


def _draws_on_device(each: Pass) -> bool:
    plan = each.plan
    return plan.design == "bernoulli" and plan.blocks == "givens" and plan.budget != "scheduled"

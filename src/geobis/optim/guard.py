"""Finding bad gradients before anything is changed.

On a GPU the host does not wait to learn of them. A flag on the device turns every write of the
step into a no-op. The host reads the flag when the next step begins, by which time it is long since
computed, and only then warns and takes back its step counts. So the run goes on as on the CPU.
"""

import math
import warnings
from collections.abc import Mapping, Sequence
from itertools import groupby
from operator import attrgetter
from typing import Any, NamedTuple

import torch
from torch import Tensor

from geobis.geometry.layout import is_sharded, local_part
from geobis.kernels import backend
from geobis.optim.plan.passes import Pass, Ready

# A larger entry could overflow float32 in the step's own sums.
LARGEST_GRADIENT = 1e30

#: Each group's options, and those of its parameters that have a gradient.
Active = Sequence[tuple[Mapping[str, Any], Sequence[Ready]]]


class Clearance(NamedTuple):
    """Leave to take a step."""

    #: A bound on every entry of the gradients.
    peak: float
    #: A flag on the device, if the host has not waited to learn whether the gradients are good.
    healthy: Tensor | None
    #: Inside a CUDA graph: what to add to the host's step counts, on the device.
    elapsed: Tensor | None = None


class Guard:
    """Clears each step, or has it skipped."""

    def __init__(self) -> None:
        self._pending: tuple[list[Ready], Tensor, torch.cuda.Event | None] | None = None

    def inspect(self, active: Active, elapsed: Tensor | None) -> Clearance | None:
        """Measure the gradients. None, with a warning, if the step is to be skipped."""
        members = [member for _, some in active for member in some]
        members.sort(key=lambda member: member.gradient.dtype.itemsize)
        peaks = _peaks([member.gradient for member in members])
        if elapsed is not None:
            # The host never hears of a replay, so a bad one is skipped without a warning.
            return Clearance(LARGEST_GRADIENT, (peaks < LARGEST_GRADIENT).all(), elapsed)
        if all(obeys_flag(each, group, peaks.device) for group, some in active for each in some):
            on_host = peaks.to("cpu", non_blocking=True)
            arrival = (
                torch.cuda.current_stream(peaks.device).record_event() if peaks.is_cuda else None
            )
            self._pending = members, on_host, arrival
            return Clearance(LARGEST_GRADIENT, (peaks < LARGEST_GRADIENT).all())
        listed = peaks.tolist()
        if culprits := _culprits(members, listed):
            _warn(culprits)
            return None
        return Clearance(max(listed), None)

    def settle(self, states: Mapping[Tensor, dict[str, Any]]) -> None:
        """Learn whether the device skipped the last step, and if so take back its step counts."""
        if self._pending is None:
            return
        (members, peaks, arrival), self._pending = self._pending, None
        if arrival is not None:
            arrival.synchronize()
        if culprits := _culprits(members, peaks.double().numpy().tolist()):
            for member in members:
                if member.passes:
                    states[member.parameter]["step"] -= 1
            # Last, since the user may have made this warning an error.
            _warn(culprits)


def _peaks(gradients: Sequence[Any]) -> Tensor:
    """The largest magnitude in each gradient, on any process."""
    values = [g.values() if g.is_sparse else local_part(g) for g in gradients]
    runs = [list(run) for _, run in groupby(values, attrgetter("dtype"))]
    found = [backend(run[0]).peaks(run) for run in runs]
    peaks = torch.cat([each.to(found[0].device) for each in found]) if found[1:] else found[0]
    for mesh in dict.fromkeys(g.device_mesh for g in gradients if is_sharded(g)):
        # Every process must skip, or none. A maximum across processes may lose a NaN. The type
        # must not depend on which kernel a process's own shards took.
        peaks = peaks.float().nan_to_num(math.inf, math.inf)
        for group in mesh.get_all_groups():
            torch.distributed.all_reduce(peaks, torch.distributed.ReduceOp.MAX, group)
    return peaks


def _culprits(members: Sequence[Ready], peaks: Sequence[float]) -> list[str]:
    return [m.name for m, peak in zip(members, peaks, strict=True) if not peak < LARGEST_GRADIENT]


def _warn(names: list[str]) -> None:
    more = f" and {len(names) - 8} more" if len(names) > 8 else ""
    warnings.warn(
        f"geobis skipped a step: the gradient of {', '.join(names[:8])}{more} is NaN, infinite or "
        "about to overflow. Weights and optimizer state are unchanged.",
        RuntimeWarning,
        stacklevel=1,
    )


def obeys_flag(member: Ready, options: Mapping[str, Any], device: torch.device) -> bool:
    """Whether this parameter's step can be turned off by a flag on that device."""
    parameter, gradient = member.parameter, member.gradient
    if not backend(parameter).ASYNCHRONOUS or parameter.device != device:
        return False
    if gradient.is_sparse or is_sharded(parameter):
        return False
    if not member.passes:
        # Only the fused Adam takes the flag, and it needs a weight with no gaps, like its gradient.
        gapless = torch.empty_like(parameter, device="meta").stride()
        return parameter.stride() == gradient.stride() == gapless
    if options["share_budget"] or options["statistics"]:
        return False
    return all(map(_never_waits, member.passes))


def _never_waits(each: Pass) -> bool:
    plan = each.plan
    fixed = plan.design == "bernoulli" and plan.blocks == "givens" and plan.budget != "scheduled"
    return fixed or each.turns_small_cells

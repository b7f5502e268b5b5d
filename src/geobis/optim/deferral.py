"""Skipping a bad step on a GPU without waiting to learn that it is bad.

A flag on the device turns every write of the step into a no-op. The host reads the flag when the
next step begins, by which time it is long since computed, and only then warns and takes back its
step counts. So the run goes on exactly as it would on the CPU.
"""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from geobis.geometry.layout import is_sharded
from geobis.kernels import backend
from geobis.optim import fused
from geobis.optim.rules import Rule
from geobis.optim.tracks import Track


def obeys_flag(
    parameter: Tensor, tracks: list[Track], rule: Rule, group: Mapping[str, Any]
) -> bool:
    """Whether this parameter's step can be turned off by a flag on its device."""
    gradient = parameter.grad
    if not backend(parameter).ASYNCHRONOUS:
        return False
    if gradient is None or gradient.is_sparse or is_sharded(parameter):
        return False
    if not tracks:
        # Only the fused Adam takes the flag, and it needs a weight with no gaps, like its gradient.
        gapless = torch.empty_like(parameter, device="meta").stride()
        return parameter.stride() == gradient.stride() == gapless
    return all(_track_obeys(track, rule, group) for track in tracks)


def _track_obeys(track: Track, rule: Rule, group: Mapping[str, Any]) -> bool:
    plan = track.plan
    if plan.design == "bernoulli":
        special = plan.budget == "scheduled" or group["share_budget"] or group["statistics"]
        return plan.blocks == "givens" and not special
    return fused.has_small_cayley_cells(track) and fused.fits(track, rule, group)


class Verdict:
    """The gradients' sizes, on their way to the host."""

    def __init__(self, parameters: list[Tensor], peaks: Tensor) -> None:
        self.parameters = parameters
        self._peaks = peaks.to("cpu", non_blocking=True)
        self._arrival = (
            torch.cuda.current_stream(peaks.device).record_event() if peaks.is_cuda else None
        )

    def peaks(self) -> list[float]:
        """The largest row size of each gradient."""
        if self._arrival is not None:
            self._arrival.synchronize()
        return self._peaks.numpy().tolist()

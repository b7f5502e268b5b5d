"""Finding bad gradients before anything is changed.

On a GPU the host does not wait to learn of them. A flag on the device, `healthy`, turns every write
of the step into a no-op. The host reads the flag when the next step begins, by which time it is
long since computed. Only then does it warn, and take back its step counts.
"""

import math
import warnings
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from geobis.blocks.plan import Plan
from geobis.kernels import backend, reference
from geobis.kernels.matrices import is_gapless, is_plain, is_wrapper
from geobis.kernels.transfers import Download
from geobis.layout import is_sharded, local_part
from geobis.optim.weights import States, Weight

# A larger entry could overflow float32 in the step's own sums.
LARGEST_GRADIENT = 1e30
# A run that skips this many steps in a row will not recover. A loss scaler needs far fewer.
MOST_SKIPS = 50


class Verdict(NamedTuple):
    #: A bound on every entry of the gradients.
    peak: float
    #: The flag, if the host has not waited. Otherwise the names of the weights with bad gradients.
    healthy: Tensor | None
    culprits: list[str]


class Guard:
    """Judges the gradients of some weights at each step."""

    def __init__(self, weights: Sequence[Weight], regular: bool) -> None:
        """The gradients are `regular` if they are all dense, unsharded and readable as they are."""
        self._weights = weights
        self._regular = regular
        one_device = len({weight.parameter.device for weight in weights}) == 1
        #: Whether the verdict can stay on the device.
        self.defers = one_device and all(map(obeys_flag, weights))
        #: For each kernel that measures gradients of one type and device: their positions.
        self._launches: dict[Any, list[int]] = {}
        #: The position of the gradient that each of the last peaks belongs to.
        self._order: list[int] = []
        self._pending: Download | None = None

    def inspect(self, gradients: Sequence[Tensor], capturing: bool) -> Verdict:
        """Measure the gradients."""
        peaks = self._peaks(gradients)
        if self.defers:
            # The host never hears of a graph's replay.
            self._pending = None if capturing else Download(peaks)
            return Verdict(LARGEST_GRADIENT, (peaks < LARGEST_GRADIENT).all(), [])
        listed = peaks.tolist()
        return Verdict(max(listed), None, self._culprits(listed))

    def settle(self, states: States) -> list[str] | None:
        """The culprits of the device's last verdict, if that is unread. A skip is uncounted."""
        if self._pending is None:
            return None
        culprits = self._culprits(self._pending.read())
        self._pending = None
        for weight in self._weights if culprits else ():
            if weight.plans:
                states[weight.parameter]["step"] -= 1
        return culprits

    def _peaks(self, gradients: Sequence[Tensor]) -> Tensor:
        """The largest magnitude in each gradient, on any process, in the order of `_order`."""
        if self._regular:
            return self._local_peaks(gradients)
        self._launches = {}
        values = [each.values() if each.is_sparse else local_part(each) for each in gradients]
        peaks = self._local_peaks(values)
        sharded: list[Any] = [each for each in gradients if is_sharded(each)]
        if not sharded:
            return peaks
        # Every process must skip, or none. Their orders may differ, and a maximum may lose a NaN.
        peaks = peaks.float().nan_to_num(math.inf, math.inf)[torch.tensor(self._order).argsort()]
        self._order = sorted(self._order)
        for mesh in dict.fromkeys(each.device_mesh for each in sharded):
            for group in mesh.get_all_groups():
                torch.distributed.all_reduce(peaks, torch.distributed.ReduceOp.MAX, group)
        return peaks

    def _local_peaks(self, values: Sequence[Tensor]) -> Tensor:
        if not self._launches:
            for position, tensor in enumerate(values):
                kernels = backend(tensor) if is_plain(tensor, tensor.dtype) else reference
                kind = kernels, tensor.dtype, tensor.device
                self._launches.setdefault(kind, []).append(position)
            self._order = [position for some in self._launches.values() for position in some]
        found = [
            kernels.peaks([values[position] for position in positions])
            for (kernels, _, _), positions in self._launches.items()
        ]
        if len(found) == 1:
            return found[0]
        return torch.cat([peaks.to(found[0].device) for peaks in found])

    def _culprits(self, peaks: Sequence[float]) -> list[str]:
        pairs = zip(self._order, peaks, strict=True)
        bad = sorted(position for position, peak in pairs if not peak < LARGEST_GRADIENT)
        return [self._weights[position].name for position in bad]


class Skips:
    """Tells the user of skipped steps."""

    def __init__(self) -> None:
        self._in_a_row = 0

    def note(self, culprits: list[str]) -> None:
        """Warn if a step had any culprits, or raise if that goes on and on."""
        self._in_a_row = self._in_a_row + 1 if culprits else 0
        if not culprits:
            return
        more = f" and {len(culprits) - 8} more" if len(culprits) > 8 else ""
        cause = (
            f"the gradient of {', '.join(culprits[:8])}{more} is NaN, infinite or about to "
            "overflow. Weights and optimizer state are unchanged."
        )
        if self._in_a_row >= MOST_SKIPS:
            raise RuntimeError(
                f"geobis skipped {self._in_a_row} steps in a row, so the run learns nothing: "
                f"{cause} Find the cause with torch.autograd.detect_anomaly."
            )
        warnings.warn(f"geobis skipped a step: {cause}", RuntimeWarning, stacklevel=1)


def obeys_flag(weight: Weight) -> bool:
    """Whether a flag on this weight's device can turn its whole step off."""
    parameter = weight.parameter
    gradient = weight.parameter.grad
    if not backend(parameter).ASYNCHRONOUS or gradient is None:
        return False
    if gradient.layout is not torch.strided or is_sharded(parameter):
        return False
    if not weight.plans:
        if not (weight.rule and weight.rule.gates_free_step):
            return False
        # Only PyTorch's fused steps take the flag. They need no gaps, and a gradient stored alike.
        alike = parameter.stride() == gradient.stride()
        return alike and is_gapless(parameter) and not is_wrapper(parameter)
    if weight.options["share_budget"] or weight.options["statistics"]:
        return False
    return all(plan.is_replayable or _draws_on_device(plan) for plan in weight.plans)


def _draws_on_device(plan: Plan) -> bool:
    return plan.design == "bernoulli" and plan.blocks == "givens" and plan.budget != "scheduled"

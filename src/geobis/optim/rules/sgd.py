"""Gradient descent, with momentum."""

from collections.abc import Mapping
from typing import Any, ClassVar, Unpack

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT
from torch.optim.sgd import sgd

from geobis.geometry.base import Direction
from geobis.geometry.layout import local_part
from geobis.kernels.operands import JUST_GRADIENT, Mix, gated
from geobis.kernels.reference import mix_tensors
from geobis.optim.batch import Batch
from geobis.optim.binding.members import Slot, State, each_point
from geobis.optim.binding.options import Options, check_number, is_on, switched_on
from geobis.optim.guard import Clearance
from geobis.optim.optimizer import ManifoldOptimizer
from geobis.optim.rule import FreeStep, Rule, lay_out


class SGDRule(Rule):
    slots: ClassVar = {"momentum": Slot(), "gain_momentum": Slot(each_point, by_row=True)}
    free_slots: ClassVar = {"momentum_buffer": Slot()}

    def __init__(self, group: Mapping[str, Any]) -> None:
        super().__init__(group)
        check_number("momentum", group["momentum"], below=1)
        self.decay, self.intake = float(group["momentum"]), 1.0
        self.nesterov = is_on(group, "nesterov")
        self.mixes = self._mixes()

    def _mixes(self) -> tuple[Mix, Mix | None]:
        """What is followed, and what is stored."""
        if not self.decay:
            return Mix(0.0, self.sign) if self.maximize else JUST_GRADIENT, None
        stored = Mix(self.decay, self.sign)
        ahead = Mix(self.decay**2, self.sign * (1 + self.decay))
        return ahead if self.nesterov else stored, stored

    def advance(self, batch: Batch) -> Direction:
        return Direction(batch.blend(*self.mixes))

    def advance_gain(self, batch: Batch) -> Tensor:
        # With the gradient's part along the weight, the step is gradient descent over all scales.
        (followed, stored), slopes = self.mixes, batch.gain_slopes()
        if stored is None:
            slopes = slopes * followed.gradient
        else:
            slopes = mix_tensors(batch.numbers("gain_momentum"), slopes, followed, stored, None)
        squares = batch.geometry.products(batch.points, batch.points)
        return (-batch.lr * slopes / squares).nan_to_num_().to(slopes.dtype)

    def bind_free(
        self, weights: list[Tensor], gradients: list[Tensor], states: list[State]
    ) -> FreeStep:
        # The momentum may be turned on in the middle of a run, so the state is made at the step.
        return SGDRule._step_free

    def _step_free(
        self,
        weights: list[Tensor],
        gradients: list[Tensor],
        states: list[State],
        lr: Any,
        clearance: Clearance,
    ) -> None:
        fused = lay_out(weights, gradients, states, self.free_slots if self.decay else ())
        weights = list(map(local_part, weights))
        buffers = [local_part(state["momentum_buffer"]) if self.decay else None for state in states]
        # PyTorch adds a sparse tensor in the wrong place if the other has a storage offset.
        gradients = [
            gradient.to_dense() if self.decay or weight.storage_offset() else gradient
            for weight, gradient in zip(weights, gradients, strict=True)
        ]
        if self.weight_decay:
            kept = 1 - lr * self.weight_decay
            torch._foreach_mul_(weights, gated(clearance.healthy, kept, 1.0))
        sgd(
            weights,
            gradients,
            buffers,
            foreach=False,
            fused=fused,
            found_inf=clearance.found_inf,
            weight_decay=0.0,
            momentum=self.decay,
            lr=lr,
            dampening=0.0,
            nesterov=self.nesterov,
            maximize=self.maximize,
        )


class SGD(ManifoldOptimizer):
    """Riemannian gradient descent along a sampled set of tangent blocks.

    Without momentum it moves by −lr·ξ, with ξ = G − X·sym(XᵀG) on the orthogonal manifold: to
    first order in `lr`, and in expectation under every design.

    Args:
        params: Tensors, named tensors, or groups such as `param_groups` makes.
        lr: The learning rate.
        momentum: As in `torch.optim.SGD`, and applied before sampling.
        weight_decay: Decoupled, and for Euclidean groups only.
        nesterov: Follow the gradient plus `momentum` times the updated momentum.
        maximize: Climb the loss.
        **options: `manifold`, `design`, `budget` and the others on the options page.

    Examples:
        >>> import torch
        >>> weight = torch.nn.Parameter(torch.eye(2))
        >>> optimizer = SGD([weight], lr=0.2, retraction="exp")
        >>> weight[0, 1].backward()
        >>> optimizer.step()
        >>> weight.data
        tensor([[ 0.9950, -0.0998],
                [ 0.0998,  0.9950]])
    """

    _rule = SGDRule
    _kind = "SGD"

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        momentum: float = 0.0,
        *,
        weight_decay: float = 0.0,
        nesterov: bool = False,
        maximize: bool = False,
        **options: Unpack[Options],
    ) -> None:
        switches = switched_on(nesterov=nesterov, maximize=maximize)
        if nesterov and not momentum:
            raise ValueError("nesterov=True needs a momentum. Give one, such as momentum=0.9.")
        defaults = {"lr": lr, "momentum": momentum, "weight_decay": weight_decay}
        super().__init__(params, defaults | switches, options)

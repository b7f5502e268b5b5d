"""The rules that turn gradients into a direction: SGD with momentum, and Adam."""

import math
from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from torch.optim.adam import adam

from geobis.geometry.base import Direction
from geobis.geometry.layout import local_part, working_type
from geobis.geometry.stiefel import frobenius_norms
from geobis.kernels.operands import MomentumUpdate, gated
from geobis.kernels.reference import update_momentum
from geobis.optim.options import check_number
from geobis.optim.screening import Screening
from geobis.optim.tracks import State, Track, Work

# The noise is measured this often, and at these steps of the start, when it changes fastest.
PACE_INTERVAL = 32
EARLY_PACING = (8, 16)
# The momentum takes in this multiple of its own share of the gradient's mean square. Pure noise
# leaves it a share of half of what it takes in, so any factor below 2 goes on slowing it down.
PACE_FACTOR = 0.4


class Rule(ABC):
    """A group's hyperparameters, read afresh at each step, since schedulers overwrite them."""

    #: momentum ← decay·momentum + gain·gradient.
    decay: float
    gain: float
    #: Whether the momentum is state, rather than just the gradient.
    averaging = True
    #: Whether the direction is divided by the gradient's running size, plus `eps`.
    adaptive = False
    second_decay = eps = 0.0

    def __init__(self, group: Mapping[str, Any]) -> None:
        check_number("lr", group["lr"])
        check_number("weight_decay", group["weight_decay"])
        self.lr, self.weight_decay = float(group["lr"]), float(group["weight_decay"])

    def prepare(self, track: Track, state: State, healthy: Tensor | None) -> None:  # noqa: B027
        """Do what a parameter needs once a step, however many sides it has."""

    def update(self, work: Work) -> MomentumUpdate | None:
        """How the momentum takes in the gradient. Of two sides, only the last stores it."""
        if not self.averaging:
            return None
        if not work.track.last:
            return MomentumUpdate(work.gradient, self.decay, self.gain, pace=0.0)
        step = work.state["step"]
        growth = self.momentum_weight(step) / self.momentum_weight(max(step - 1, 1))
        return MomentumUpdate(
            work.gradient, self.decay, self.gain, work.state.get("pace", 1.0), growth
        )

    def momentum_weight(self, step: int) -> float:
        """The momentum's size after this many equal gradients of size 1."""
        return self.gain * (1 - self.decay**step) / (1 - self.decay)

    def direction(self, work: Work) -> Direction:
        """Update the second moment, if there is one, and say what to follow."""
        return Direction(work.followed)

    @abstractmethod
    def step_euclidean(
        self,
        weights: list[Tensor],
        gradients: list[Tensor],
        states: list[State],
        screening: Screening,
    ) -> None:
        """Step unconstrained weights as `torch.optim` does."""


class SGDRule(Rule):
    def __init__(self, group: Mapping[str, Any]) -> None:
        super().__init__(group)
        check_number("momentum", group["momentum"], below=1)
        self.decay, self.gain = float(group["momentum"]), 1.0
        self.averaging = self.decay > 0

    def step_euclidean(
        self,
        weights: list[Tensor],
        gradients: list[Tensor],
        states: list[State],
        screening: Screening,
    ) -> None:
        healthy = screening.healthy
        for weight, gradient, state in zip(weights, gradients, states, strict=True):
            if self.averaging:
                if "momentum_buffer" not in state:
                    state["momentum_buffer"] = torch.zeros_like(weight)
                buffer = local_part(state["momentum_buffer"])
                update_momentum(buffer, MomentumUpdate(gradient, self.decay, self.gain), healthy)
                gradient = buffer
            local = local_part(weight)
            moved = local if healthy is None else local.clone()
            if self.weight_decay:
                moved.mul_(1 - self.lr * self.weight_decay)
            local.copy_(gated(healthy, moved.add_(gradient, alpha=-self.lr), local))


class AdamRule(Rule):
    adaptive = True

    def __init__(self, group: Mapping[str, Any]) -> None:
        super().__init__(group)
        betas = group["betas"]
        if not isinstance(betas, tuple | list) or len(betas) != 2:
            raise ValueError(f"betas={betas!r} is not valid. Give two numbers in [0, 1).")
        for beta in betas:
            check_number("betas", beta, below=1)
        check_number("eps", group["eps"], positive=True)
        self.decay, self.second_decay = float(betas[0]), float(betas[1])
        self.gain, self.eps = 1 - self.decay, float(group["eps"])
        check_number("memory", group["memory"], below=1)
        # A dead row's momentum must fade faster than its divisor, or its steps would grow.
        self.least_pace = (1 - min(float(group["memory"]), self.second_decay)) / self.gain

    def prepare(self, track: Track, state: State, healthy: Tensor | None) -> None:
        """Slow each matrix's momentum down as far as its gradients are noise."""
        if self.least_pace >= 1 or track.geometry.rowwise:
            state.pop("pace", None)
            return
        parameter, layout, step = track.parameter, track.layout, state["step"]
        if "pace" not in state:
            dtype = working_type(parameter.dtype).to_real()
            state["pace"] = torch.ones(layout.count, dtype=dtype, device=parameter.device)
        if (step % PACE_INTERVAL and step not in EARLY_PACING) or "momentum" not in state:
            return
        assert parameter.grad is not None
        mean = frobenius_norms(layout.read(state["momentum"])) / self.momentum_weight(step - 1)
        newest = frobenius_norms(layout._replace(transposed=False).read(parameter.grad.to_dense()))
        signal = (mean / newest).square_().flatten().nan_to_num_(math.inf)
        pace = (signal * (PACE_FACTOR / self.gain)).clamp_(self.least_pace, 1)
        state["pace"].copy_(gated(healthy, pace, state["pace"]))

    def direction(self, work: Work) -> Direction:
        sizes = work.track.geometry.pool(work.sizes, work.point.shape[2])
        # The root is kept, since the mean square of a large gradient would overflow.
        root, decay, step = work.rows_of(work.roots()), self.second_decay, work.state["step"]
        fresh = (root * math.sqrt(decay)).hypot_(sizes * math.sqrt(1 - decay))
        work.put_rows(work.roots(), root.copy_(gated(work.healthy, fresh, root)))
        # Both bias corrections go into the divisor, which spares a pass over the momentum.
        first, second = 1 - self.decay**step, math.sqrt(1 - self.second_decay**step)
        return Direction(work.followed, root * (first / second), self.eps * first)

    def step_euclidean(
        self,
        weights: list[Tensor],
        gradients: list[Tensor],
        states: list[State],
        screening: Screening,
    ) -> None:
        for weight, state in zip(weights, states, strict=True):
            if "step" not in state:
                state["step"] = torch.zeros((), dtype=torch.float32, device=weight.device)
                state["exp_avg"], state["exp_avg_sq"] = (torch.zeros_like(weight) for _ in "12")
            for key in ("exp_avg", "exp_avg_sq"):
                # A loaded state may come from a model that was stored otherwise.
                if state[key].stride() != weight.stride():
                    state[key] = torch.empty_like(weight).copy_(state[key])
        weights = [local_part(weight) for weight in weights]
        gradients = [gradient.to_dense() for gradient in gradients]
        means = [local_part(state["exp_avg"]) for state in states]
        squares = [local_part(state["exp_avg_sq"]) for state in states]
        # The fused kernel walks memory, so all its operands must be laid out alike.
        fused = all(
            weight.device.type in ("cpu", "cuda")
            and weight.is_floating_point()
            and weight.stride() == gradient.stride() == mean.stride() == square.stride()
            for weight, gradient, mean, square in zip(
                weights, gradients, means, squares, strict=True
            )
        )
        adam(
            weights,
            gradients,
            means,
            squares,
            [],
            [state["step"] for state in states],
            foreach=False,
            fused=fused,
            found_inf=None if screening.healthy is None else (~screening.healthy).float(),
            has_complex=any(weight.is_complex() for weight in weights),
            decoupled_weight_decay=True,
            amsgrad=False,
            beta1=self.decay,
            beta2=self.second_decay,
            lr=self.lr,
            weight_decay=self.weight_decay,
            eps=self.eps,
            maximize=False,
        )
        if screening.peak > 1e15:
            # An overflowed mean square would stay infinite, and freeze its entry for ever.
            real = [torch.view_as_real(part) if part.is_complex() else part for part in squares]
            torch._foreach_clamp_max_(real, [torch.finfo(part.dtype).max for part in real])

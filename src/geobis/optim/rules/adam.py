"""Adam, with a momentum whose memory lengthens while the gradients are noise."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, Unpack

import torch
from torch import Tensor
from torch.optim.adam import adam
from torch.optim.optimizer import ParamsT

from geobis.geometry.base import Direction
from geobis.geometry.layout import local_part
from geobis.geometry.stiefel import matrix_sizes
from geobis.kernels.matrices import is_wrapper
from geobis.kernels.operands import Mix
from geobis.optim.batch import Batch
from geobis.optim.guard import Clearance
from geobis.optim.optimizer import ManifoldOptimizer
from geobis.optim.plan.options import Options, check_number, is_on, switched_on
from geobis.optim.plan.passes import Pass, State
from geobis.optim.rules.base import Rule

MEMORY = 0.99
# The noise is measured this often.
PACE_INTERVAL = 16
# The momentum takes in this multiple of its own share of the gradient's mean square. Pure noise
# leaves it a share of half of what it takes in, so any factor below 2 goes on slowing it down.
PACE_FACTOR = 0.4
# The first gradients are large and soon stale, so it remembers at most this share of the run.
LONGEST_SHARE = 0.5
# Ringing averages out as noise does, but it dies away. A gradient whose mean square is this many
# times below the running one is taken for that, and keeps the usual momentum.
NOISELESS_FALL = 10.0
# A gain changes its weight by this share of what the rest of the step does.
GAIN_SHARE = 0.25


class AdamRule(Rule):
    normalised = True

    def __init__(self, group: Mapping[str, Any]) -> None:
        super().__init__(group)
        if is_on(group, "nesterov"):
            raise ValueError("nesterov is an option of SGD, not of Adam. Leave it out.")
        betas = group["betas"]
        if not isinstance(betas, tuple | list) or len(betas) != 2:
            raise ValueError(f"betas={betas!r} is not valid. Give two numbers in [0, 1).")
        for beta in betas:
            check_number("betas", beta, below=1)
        check_number("eps", group["eps"], positive=True)
        self.decay, self.second_decay = float(betas[0]), float(betas[1])
        self.intake, self.eps = 1 - self.decay, float(group["eps"])
        check_number("memory", group["memory"], below=1)
        # A dead row's momentum must fade faster than its divisor, or its steps would grow.
        self.least_pace = (1 - min(float(group["memory"]), self.second_decay)) / self.intake

    @classmethod
    def state_keys(cls, passes: Sequence[Pass]) -> list[str]:
        if not passes:
            return ["step", "exp_avg", "exp_avg_sq"]
        return ["step", "momentum", *(each.key("gradient_rms") for each in passes)]

    def advance(self, batch: Batch) -> Direction:
        sizes, ages = batch.gradient_sizes(), batch.ages()
        rms = self._running_rms(batch, batch.this_pass.key("gradient_rms"), sizes, ages)
        followed = stored = Mix(self.decay, self.sign * self.intake)
        if self.least_pace < 1 and not batch.geometry.rowwise:
            followed, stored = self._paced(self._pace(batch, sizes, rms), batch.step)
        return Direction(batch.blend(followed, stored), self._divisors(rms, ages))

    def _running_rms(self, batch: Batch, key: str, sizes: Tensor, ages: Any) -> Tensor:
        # The root is kept, since the mean square of a large gradient would overflow.
        rms = batch.read(key, 0.0).mul_(math.sqrt(self.second_decay))
        batch.write(key, rms.hypot_(sizes * math.sqrt(1 - self.second_decay)))
        return rms.mul_((1 - self.second_decay**ages) ** -0.5)

    def _divisors(self, rms: Tensor, ages: Any) -> Tensor:
        # The momentum's correction for bias goes in here, which spares a pass over the momentum.
        divisors = rms.add_(self.eps).mul_(self.momentum_weight(ages))
        return divisors.clamp_(min=torch.finfo(rms.dtype).tiny)

    def advance_gain(self, batch: Batch) -> Tensor:
        # The rate is an entry's step. An entry is about the radius over the root of this length.
        points, parts = batch.points, 1 + batch.points.like.is_complex()
        length = parts * points.columns if batch.geometry.rowwise else points.rows
        assert batch.radii is not None
        return self.relative_gain_step(batch) * (self.lr * math.sqrt(length)) / batch.radii

    def relative_gain_step(self, batch: Batch) -> Tensor:
        """The step of a scalar Adam, for each unit of relative change in the weight."""
        slopes, ages, key = batch.gain_slopes(), batch.ages(), batch.this_pass.part_key
        mean = batch.read(key("gain_momentum"), 0.0).lerp_(self.sign * slopes, self.intake)
        batch.write(key("gain_momentum"), mean)
        rms = self._running_rms(batch, key("gain_rms"), slopes, ages)
        return mean.div_(self._divisors(rms, ages)).mul_(-GAIN_SHARE)

    def _paced(self, pace: Tensor, step: Any) -> tuple[Mix, Mix]:
        """What is followed, and what is stored. At a pace of 1 both are the usual momentum."""

        def between(slowest: Any, usual: float) -> Tensor:
            if isinstance(slowest, Tensor):
                return slowest + pace * (usual - slowest)
            return torch.rsub(pace, slowest, alpha=slowest - usual)

        now, before = self.momentum_weight(step), self.momentum_weight(step - 1 + (step == 1))
        # A long average lags, and rings in steep directions unless the newest gradient counts more.
        intake = self.sign * self.intake
        newest = intake * (self.decay + now)
        followed = Mix(between(self.decay**2, self.decay), between(newest, intake))
        # At a pace of 0 the stored mean stays as it is, and only its weight grows.
        return followed, Mix(between(now / before, self.decay), between(0.0, intake))

    def _pace(self, batch: Batch, sizes: Tensor, rms: Tensor) -> Tensor:
        """How far each matrix's stored momentum moves towards the usual one: less under noise."""
        key = batch.this_pass.part_key("pace")
        pace, step = batch.read(key, 1.0), batch.step
        # A CUDA graph cannot branch, so it measures at every step, and keeps what is due.
        due = step % PACE_INTERVAL == 0
        if due is not False and not batch.this_pass.side:
            mean = batch.tangent_sizes(batch.momentum) / self.momentum_weight(step - 1)
            newest = matrix_sizes(sizes)
            signal, fall = ((matrix_sizes(part) / newest).square_() for part in (mean, rms))
            fresh = (signal * (PACE_FACTOR / self.intake)).maximum((fall / NOISELESS_FALL) ** 2)
            fresh = fresh.flatten().nan_to_num_(1.0).clamp_(self.least_pace, 1)
            batch.write(key, pace := fresh if due is True else fresh.where(due, pace))
        return pace.clamp_(min=1 / (LONGEST_SHARE * step * self.intake)).clamp_(self.least_pace, 1)

    def step_euclidean(
        self,
        weights: list[Tensor],
        gradients: list[Tensor],
        states: list[State],
        clearance: Clearance,
    ) -> None:
        for weight, state in zip(weights, states, strict=True):
            if "step" not in state:
                state["step"] = torch.zeros((), dtype=torch.float32, device=weight.device)
                state["exp_avg"], state["exp_avg_sq"] = (torch.zeros_like(weight) for _ in "12")
            state["step"] = torch.as_tensor(
                state["step"], dtype=torch.float32, device=weight.device
            )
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
            and not is_wrapper(weight)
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
            found_inf=None if clearance.healthy is None else (~clearance.healthy).float(),
            has_complex=any(weight.is_complex() for weight in weights),
            decoupled_weight_decay=True,
            amsgrad=False,
            beta1=self.decay,
            beta2=self.second_decay,
            lr=self.lr,
            weight_decay=self.weight_decay,
            # Below this, a gradient's square is zero in its type, and only eps would divide it.
            eps=max(
                self.eps, *(torch.finfo(kind).tiny ** 0.5 for kind in {w.dtype for w in weights})
            ),
            maximize=self.maximize,
        )
        if clearance.peak > 1e15:
            # An overflowed mean square would stay infinite, and freeze its entry for ever.
            real = [torch.view_as_real(part) if part.is_complex() else part for part in squares]
            torch._foreach_clamp_max_(real, [torch.finfo(part.dtype).max for part in real])


class Adam(ManifoldOptimizer):
    """Adam on a manifold, along a sampled set of tangent blocks.

    On the orthogonal group it rotates by the generator Aᵢⱼ = (Mᵢ·Xⱼ − Xᵢ·Mⱼ) / √(vᵢ + vⱼ). The
    momentum M turns with the weight, and 2vᵢ is the mean square of row i of the gradient's own
    generator. Euclidean groups take the step of `torch.optim.AdamW`.

    Args:
        params: Tensors, named tensors, or groups such as `param_groups` makes.
        lr: About the size of the mean step of one entry, as in `torch.optim.Adam`.
        betas: The decay rates of the momentum and of the mean square.
        eps: Added to the divisor. It must be positive.
        weight_decay: Decoupled, and for Euclidean groups only.
        memory: While a matrix's gradients are mostly noise, the decay of its stored momentum
            rises from `betas[0]` up to this. With 0 the momentum is always `torch.optim.Adam`'s.
            `"auto"` is 0.99 on the orthogonal, rotation and Grassmann manifolds, else 0.
        maximize: Climb the loss.
        **options: `manifold`, `design`, `budget` and the others on the options page.

    Examples:
        >>> import torch, geobis
        >>> model = torch.nn.RNN(8, 16)
        >>> optimizer = Adam(geobis.param_groups(model, orthogonal=["weight_hh*"]), lr=1e-3)
        >>> model(torch.randn(5, 8))[0].sum().backward()
        >>> optimizer.step()
        >>> geobis.constraint_error(model.weight_hh_l0) < 1e-6
        True
    """

    _rule = AdamRule
    _kind = "Adam"

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0.0,
        *,
        memory: float | str = "auto",
        maximize: bool = False,
        **options: Unpack[Options],
    ) -> None:
        defaults = {"lr": lr, "betas": betas, "eps": eps, "weight_decay": weight_decay}
        switches = switched_on(maximize=maximize)
        super().__init__(params, {**defaults, "memory": memory, **switches}, options)

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        """Add a group, or raise a `ValueError` that names the parameter and the fix."""
        options = {**self.defaults, **param_group}
        if options["memory"] == "auto":
            # In fine-tuning the first gradients are soon stale, and remembering them overshoots.
            remembers = options["manifold"] in ("orthogonal", "rotation", "grassmann")
            param_group = {**param_group, "memory": MEMORY if remembers else 0.0}
        super().add_param_group(param_group)

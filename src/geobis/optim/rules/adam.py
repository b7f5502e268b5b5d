"""Adam, with a momentum whose memory lengthens while the gradients are noise."""

import math
from collections.abc import Mapping
from functools import lru_cache, partial
from operator import itemgetter
from typing import Any, ClassVar, Unpack

import torch
from torch import Tensor
from torch.optim.adam import adam
from torch.optim.optimizer import ParamsT

from geobis.geometry.base import Direction
from geobis.geometry.layout import is_sharded, local_part
from geobis.geometry.stiefel import matrix_sizes
from geobis.kernels.operands import Mix
from geobis.optim.batch import Batch
from geobis.optim.binding.members import Slot, State, each_matrix, each_point, each_size
from geobis.optim.binding.options import Options, check_number, is_on, switched_on
from geobis.optim.guard import Clearance
from geobis.optim.optimizer import ManifoldOptimizer
from geobis.optim.rule import FreeStep, Rule, lay_out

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
GAIN_SLOTS = {
    "gain_momentum": Slot(each_point, by_row=True),
    "gain_rms": Slot(each_point, nonnegative=True, by_row=True),
    "reset_step": Slot(each_point, nonnegative=True),
}
_FREE_STATE = itemgetter("exp_avg", "exp_avg_sq", "step")


@lru_cache
def _roots(decay: float, dtype: torch.dtype) -> tuple[Tensor, ...]:
    """PyTorch takes longer to turn a number into a tensor than to multiply by it."""
    return torch.tensor([decay**0.5, (1 - decay) ** 0.5], dtype=dtype, device="cpu").unbind()


def gain_operands(batch: Batch) -> tuple[Any, ...]:
    """Those of `AdamRule.relative_gain_step`."""
    moments = batch.numbers("gain_momentum"), batch.numbers("gain_rms")
    return batch.gain_slopes(), *moments, batch.ages


class AdamRule(Rule):
    slots: ClassVar = GAIN_SLOTS | {
        "momentum": Slot(required=True),
        "gradient_rms": Slot(
            each_size, per_side=True, required=True, nonnegative=True, by_row=True
        ),
        "pace": Slot(each_matrix, start=1.0, nonnegative=True),
    }
    free_slots: ClassVar = {
        "exp_avg": Slot(required=True),
        "exp_avg_sq": Slot(required=True, nonnegative=True),
    }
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

    def advance(self, batch: Batch) -> Direction:
        sizes, rms = batch.gradient_sizes(), batch.numbers("gradient_rms")
        scales, step, decay = self._divisors(rms, sizes, batch.ages), batch.steps, self.decay
        followed = stored = Mix(decay, intake := self.sign * self.intake)
        if self.least_pace < 1 and not batch.geometry.rowwise:
            # At a pace of 1 both are the usual momentum. These are their weights at a pace of 0.
            pace, now = self._pace(batch, sizes, rms), 1 - decay**step
            # A long average lags, and rings in steep directions unless the newest counts more.
            followed = Mix(decay, intake, Mix(decay**2, intake * (decay + now)), pace)
            # The stored mean stays as it is, and only its weight grows.
            growth = now / (1 - decay ** (step - 1 + (step == 1)))
            stored = Mix(decay, intake, Mix(growth, 0.0), pace)
        return Direction(batch.blend(followed, stored), scales)

    def _divisors(self, rms: Tensor, sizes: Tensor, ages: Any) -> Tensor:
        """Take the sizes into their running root mean square, and say what to divide by."""
        # The root is kept, since the mean square of a large gradient would overflow.
        kept, taken = _roots(self.second_decay, rms.dtype)
        rms.mul_(kept).hypot_(sizes * taken)
        # The momentum's correction for bias goes in here, which spares a pass over the momentum.
        weight = 1 - self.decay**ages
        factor = weight * (1 - self.second_decay**ages) ** -0.5
        least = weight * max(self.eps, torch.finfo(rms.dtype).tiny / self.intake)
        if isinstance(ages, Tensor):
            return (rms * factor + least).to(rms.dtype)
        return torch.rsub(rms, least, alpha=-factor)

    def advance_gain(self, batch: Batch) -> Tensor:
        # The rate is an entry's step. An entry is about the radius over the root of this length.
        length = batch.points.columns if batch.geometry.rowwise else batch.points.rows
        step = self.relative_gain_step(*gain_operands(batch))
        return step * (batch.lr * math.sqrt(length)) / batch.radii

    def relative_gain_step(self, slopes: Tensor, mean: Tensor, rms: Tensor, ages: Any) -> Tensor:
        """Update a scalar Adam's two moments, and give its step for a relative change of 1."""
        mean.lerp_(self.sign * slopes, self.intake)
        return mean / self._divisors(rms, slopes, ages) * -GAIN_SHARE

    def _pace(self, batch: Batch, sizes: Tensor, rms: Tensor) -> Tensor:
        """How far each matrix's stored momentum moves towards the usual one: less under noise."""
        step, ages = batch.steps, batch.ages
        # A CUDA graph cannot branch, so it measures at every step, and keeps what is due.
        measures = isinstance(batch.step, Tensor) or batch.rehearses
        for count in batch.counts:
            measures |= count % PACE_INTERVAL == 0
        pace = batch.numbers("pace", changes=measures)
        if measures and not batch.this_pass.side:
            mean = batch.tangent_sizes(batch.matrices("momentum")) / self.momentum_weight(ages - 1)
            newest, rms = matrix_sizes(sizes), rms * (1 - self.second_decay**ages) ** -0.5
            signal, fall = ((matrix_sizes(part) / newest).square_() for part in (mean, rms))
            fresh = (signal * (PACE_FACTOR / self.intake)).maximum((fall / NOISELESS_FALL) ** 2)
            fresh = fresh.flatten().nan_to_num_(1.0).clamp_(self.least_pace, 1)
            if (due := step % PACE_INTERVAL == 0) is not False:
                pace.copy_(fresh if due is True else fresh.where(due, pace))
        young = 1 / (LONGEST_SHARE * step * self.intake)
        if isinstance(young, Tensor):
            return pace.clamp(min=young).clamp_(self.least_pace, 1)
        return pace.clamp(min(max(young, self.least_pace), 1), 1)

    def bind_free(
        self, weights: list[Tensor], gradients: list[Tensor], states: list[State]
    ) -> FreeStep:
        for weight, state in zip(weights, states, strict=True):
            step = state.get("step", 0)
            state["step"] = torch.as_tensor(step, dtype=torch.float32, device=weight.device)
        fused = lay_out(weights, gradients, states, self.free_slots)
        # Below this, a gradient's square is zero in its type, and only eps would divide it.
        least = max(torch.finfo(kind).tiny ** 0.5 for kind in {w.dtype for w in weights})
        return partial(_step_free, fused, least, fused and not any(map(is_sharded, weights)))


def _step_free(
    fused: bool,
    least_eps: float,
    as_they_are: bool,
    rule: AdamRule,
    weights: list[Tensor],
    gradients: list[Tensor],
    states: list[State],
    lr: Any,
    clearance: Clearance,
) -> None:
    means, squares, steps = map(list, zip(*map(_FREE_STATE, states), strict=True))
    if not as_they_are:
        weights, means, squares = (
            list(map(local_part, each)) for each in (weights, means, squares)
        )
        gradients = [gradient.to_dense() for gradient in gradients]
    adam(
        weights,
        gradients,
        means,
        squares,
        [],
        steps,
        foreach=False,
        fused=fused,
        found_inf=clearance.found_inf,
        has_complex=not fused and any(map(Tensor.is_complex, weights)),
        decoupled_weight_decay=True,
        amsgrad=False,
        beta1=rule.decay,
        beta2=rule.second_decay,
        lr=lr,
        weight_decay=rule.weight_decay,
        eps=max(rule.eps, least_eps),
        maximize=rule.maximize,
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

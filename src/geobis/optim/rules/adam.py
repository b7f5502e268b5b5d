"""Adam, with a momentum whose memory lengthens while the gradients are noise."""

import math
from collections.abc import Mapping
from functools import lru_cache
from typing import Any, ClassVar, Unpack

import torch
from torch import Tensor
from torch.optim.adam import adam
from torch.optim.optimizer import ParamsT

from geobis.kernels.operands import Direction, Mix, gated
from geobis.numerics.norms import matrix_sizes
from geobis.optim.free import FreeBucket
from geobis.optim.optimizer import ManifoldOptimizer
from geobis.optim.options import Options, check_number, is_on, switched_on
from geobis.optim.rule import Rule
from geobis.optim.sampled.bucket import Bucket
from geobis.optim.weights import Slot, each_matrix, each_point, each_size

MEMORY = 0.99
# A matrix's *pace* is 1 for the usual momentum, and less while its gradients are mostly noise. The
# noise is measured this often.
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
# Beyond this, a gradient's square may overflow.
LARGEST_SQUARABLE = 1e15


@lru_cache
def _as_tensors(dtype: torch.dtype, *numbers: float) -> tuple[Tensor, ...]:
    """Cached, since PyTorch takes longer to convert a number than to multiply a few rows by it."""
    return torch.tensor(numbers, dtype=dtype, device="cpu").unbind()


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
        "reset_step": Slot(free_shape=lambda shape: shape[:1], nonnegative=True),
    }
    normalised = True
    gates_free_step = True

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
        check_number("memory", group["memory"], below=1)
        self.decay = float(betas[0])
        self.second_decay = float(betas[1])
        self.intake = 1 - self.decay
        self.eps = float(group["eps"])
        # A dead row's momentum must fade faster than its divisor, or its steps would grow.
        self.least_pace = (1 - min(float(group["memory"]), self.second_decay)) / self.intake

    def advance(self, bucket: Bucket) -> Direction:
        sizes = bucket.gradient_sizes()
        rms = bucket.numbers("gradient_rms")
        scales = self._divisors(rms, sizes, bucket.ages)
        decay = self.decay
        intake = self.sign * self.intake
        if self.least_pace >= 1 or bucket.manifold.rowwise:
            usual = Mix(decay, intake)
            return bucket.direction(usual, usual, scales=scales)

        # At a pace of 1, both mixes are the usual momentum. These two are the mixes at a pace of 0.
        step = bucket.steps
        weight = 1 - decay**step
        # A long average lags, and rings in steep directions unless the newest gradient counts more.
        slow_followed = Mix(decay**2, intake * (decay + weight))
        # The stored mean stays as it is, and only its weight grows. The first step has no mean yet.
        last_weight = 1 - decay ** (step - 1 + (step == 1))
        slow_stored = Mix(weight / last_weight, 0.0)

        pace = self._pace(bucket, sizes, rms)
        followed = Mix(decay, intake, slow_followed, pace)
        stored = Mix(decay, intake, slow_stored, pace)
        return bucket.direction(followed, stored, scales=scales)

    def _divisors(self, rms: Tensor, sizes: Tensor, ages: Any) -> Tensor:
        """Take the sizes into their running root mean square, and say what to divide by."""
        # The root is kept, since the mean square of a large gradient would overflow.
        kept, taken = _as_tensors(rms.dtype, self.second_decay**0.5, (1 - self.second_decay) ** 0.5)
        rms.mul_(kept).hypot_(sizes * taken)
        # The momentum's correction for bias goes in here, which spares a pass over the momentum.
        weight = 1 - self.decay**ages
        factor = weight * (1 - self.second_decay**ages) ** -0.5
        least = weight * max(self.eps, torch.finfo(rms.dtype).tiny / self.intake)
        if isinstance(ages, Tensor):
            return (rms * factor + least).to(rms.dtype)
        # The same sum, in one operation.
        return torch.rsub(rms, least, alpha=-factor)

    def _pace(self, bucket: Bucket, sizes: Tensor, rms: Tensor) -> Tensor:
        """How far each matrix's stored momentum moves towards the usual one: less under noise."""
        # A CUDA graph cannot branch, so it measures at every step, and keeps what is due.
        measures = isinstance(bucket.step, Tensor) or bucket.inputs.rehearses
        measures = measures or any(count % PACE_INTERVAL == 0 for count in bucket.counts)
        pace = bucket.numbers("pace", changes=measures)
        if measures and bucket.plan.side == 0:
            measured = self._measured_pace(bucket, sizes, rms)
            due = bucket.steps % PACE_INTERVAL == 0
            if isinstance(due, Tensor):
                pace.copy_(measured.where(due, pace))
            elif due:
                pace.copy_(measured)
        young = 1 / (LONGEST_SHARE * bucket.steps * self.intake)
        if isinstance(young, Tensor):
            return pace.clamp(min=young).clamp_(self.least_pace, 1)
        return pace.clamp(min(max(young, self.least_pace), 1), 1)

    def _measured_pace(self, bucket: Bucket, sizes: Tensor, rms: Tensor) -> Tensor:
        """From the momentum's mean square, and the running one, over the newest gradient's."""
        newest = matrix_sizes(sizes)
        momentum = bucket.tangent_sizes(bucket.matrices("momentum"))
        mean = matrix_sizes(momentum / self.momentum_weight(bucket.ages - 1))
        running = matrix_sizes(rms * (1 - self.second_decay**bucket.ages) ** -0.5)
        signal = (mean / newest).square_()
        fall = (running / newest).square_()
        pace = (signal * (PACE_FACTOR / self.intake)).maximum((fall / NOISELESS_FALL) ** 2)
        return pace.flatten().nan_to_num_(1.0).clamp_(self.least_pace, 1)

    def advance_gain(self, bucket: Bucket) -> Tensor:
        # The rate is an entry's step. An entry is about the radius over the root of this length.
        length = bucket.points.columns if bucket.manifold.rowwise else bucket.points.rows
        return self.relative_gain_step(bucket) * (bucket.lr * math.sqrt(length)) / bucket.radii

    def relative_gain_step(self, bucket: Bucket) -> Tensor:
        """The step of each log-radius, if the rest of the step changes the weight by its norm."""
        mean = bucket.numbers("gain_momentum")
        rms = bucket.numbers("gain_rms")
        return self.scalar_step(bucket.gain_slopes(), mean, rms, bucket.ages)

    def scalar_step(self, slopes: Tensor, mean: Tensor, rms: Tensor, ages: Any) -> Tensor:
        """The same from plain tensors. It updates the two moments in place."""
        mean.lerp_(self.sign * slopes, self.intake)
        return mean / self._divisors(rms, slopes, ages) * -GAIN_SHARE

    def free_eps(self, dtype: torch.dtype) -> float:
        """`eps`, or the size below which a gradient's square is zero in this type, if more."""
        return max(self.eps, torch.finfo(dtype).tiny ** 0.5)

    def step_free(self, bucket: FreeBucket) -> None:
        first = bucket.weights[0]
        steps = bucket.step_counts()
        means = bucket.state("exp_avg")
        squares = bucket.state("exp_avg_sq")
        adam(
            bucket.weights,
            bucket.gradients,
            means,
            squares,
            [],
            steps,
            foreach=False,
            fused=bucket.fused,
            found_inf=bucket.inputs.found_inf,
            has_complex=first.is_complex(),
            decoupled_weight_decay=True,
            amsgrad=False,
            beta1=self.decay,
            beta2=self.second_decay,
            lr=bucket.lr,
            weight_decay=self.weight_decay,
            eps=self.free_eps(first.dtype),
            maximize=self.maximize,
        )
        if bucket.inputs.peak > LARGEST_SQUARABLE:
            # An overflowed mean square would stay infinite, and freeze its entry for ever.
            real = [torch.view_as_real(each) if each.is_complex() else each for each in squares]
            torch._foreach_clamp_max_(real, torch.finfo(first.dtype).max)
        for position, state in enumerate(bucket.states):
            if "reset_step" in state:
                self._correct_young_rows(bucket, position, means[position], squares[position])

    def _correct_young_rows(
        self, bucket: FreeBucket, position: int, mean: Tensor, square: Tensor
    ) -> None:
        """PyTorch took the moments of rows that were reset for old ones. Redo those rows' step."""
        state = bucket.states[position]
        weight = bucket.weights[position]
        resets = bucket.own_rows(position, state["reset_step"])
        if weight.is_complex():
            weight, mean, square = map(torch.view_as_real, (weight, mean, square))

        def step_at(resets: Tensor) -> Tensor:
            ages = (state["step"] - resets).view(-1, *[1] * (weight.ndim - 1))
            rms = square.sqrt() * (1 - self.second_decay**ages).rsqrt()
            return mean / ((1 - self.decay**ages) * (rms + self.free_eps(weight.dtype)))

        excess = bucket.lr * (step_at(0 * resets) - step_at(resets))
        weight += gated(bucket.inputs.healthy, excess, 0.0)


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

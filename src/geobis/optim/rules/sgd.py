"""Gradient descent, with momentum."""

from collections.abc import Mapping
from typing import Any, ClassVar, Unpack

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT
from torch.optim.sgd import sgd

from geobis.kernels.operands import JUST_GRADIENT, Direction, Mix, gated
from geobis.kernels.reference import mix_tensors
from geobis.optim.free import FreeBucket
from geobis.optim.optimizer import ManifoldOptimizer
from geobis.optim.options import Options, check_number, is_on, switched_on
from geobis.optim.rule import Rule
from geobis.optim.sampled.bucket import Bucket
from geobis.optim.weights import Slot, each_point


class SGDRule(Rule):
    slots: ClassVar = {"momentum": Slot(), "gain_momentum": Slot(each_point, by_row=True)}
    free_slots: ClassVar = {"momentum_buffer": Slot()}
    gates_free_step = True

    def __init__(self, group: Mapping[str, Any]) -> None:
        super().__init__(group)
        check_number("momentum", group["momentum"], below=1)
        self.decay = float(group["momentum"])
        self.nesterov = is_on(group, "nesterov")
        self.takes_sparse = not (self.decay or self.weight_decay)
        self.stored = Mix(self.decay, self.sign) if self.decay else None
        if self.stored is None:
            self.followed = Mix(0.0, self.sign) if self.maximize else JUST_GRADIENT
        elif self.nesterov:
            self.followed = Mix(self.decay**2, self.sign * (1 + self.decay))
        else:
            self.followed = self.stored

    def advance(self, bucket: Bucket) -> Direction:
        return bucket.direction(self.followed, self.stored)

    def advance_gain(self, bucket: Bucket) -> Tensor:
        # With the gradient's part along the weight, the step is gradient descent over all scales.
        slopes = bucket.gain_slopes()
        if self.stored is None:
            slopes = slopes * self.sign
        else:
            momentum = bucket.numbers("gain_momentum")
            slopes = mix_tensors(momentum, slopes, self.followed, self.stored, None)
        squares = bucket.manifold.products(bucket.points, bucket.points)
        return (-bucket.lr * slopes / squares).nan_to_num_().to(slopes.dtype)

    def step_free(self, bucket: FreeBucket) -> None:
        weights = bucket.weights
        buffers: list[Any] = (
            bucket.state("momentum_buffer") if self.decay else [None] * len(weights)
        )
        # PyTorch adds a sparse tensor in the wrong place if the other has a storage offset.
        gradients = [
            gradient.to_dense() if weight.storage_offset() else gradient
            for weight, gradient in zip(weights, bucket.gradients, strict=True)
        ]
        if self.weight_decay:
            kept = 1 - bucket.lr * self.weight_decay
            torch._foreach_mul_(weights, gated(bucket.inputs.healthy, kept, 1.0))
        sgd(
            weights,
            gradients,
            buffers,
            foreach=False,
            fused=bucket.fused,
            found_inf=bucket.inputs.found_inf,
            weight_decay=0.0,
            momentum=self.decay,
            lr=bucket.lr,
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

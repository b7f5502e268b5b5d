"""The two public optimizers."""

from typing import Any, Unpack

from torch import Tensor
from torch.optim.optimizer import ParamsT

from geobis.optim.optimizer import ManifoldOptimizer
from geobis.optim.options import Options
from geobis.optim.rules import AdamRule, SGDRule

MEMORY = 0.99


class SGD(ManifoldOptimizer):
    """Riemannian gradient descent along a sampled set of tangent blocks.

    Without momentum it moves by −lr·ξ, with ξ = G − X·sym(XᵀG) on the orthogonal manifold: to
    first order in `lr`, and in expectation under every design.

    Args:
        params: Tensors, named tensors, or groups such as `param_groups` makes.
        lr: The learning rate.
        momentum: As in `torch.optim.SGD`, and applied before sampling.
        weight_decay: Decoupled, and for Euclidean groups only.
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
        **options: Unpack[Options],
    ) -> None:
        defaults = {"lr": lr, "momentum": momentum, "weight_decay": weight_decay}
        super().__init__(params, defaults, options)


class Adam(ManifoldOptimizer):
    """Adam on a manifold, along a sampled set of tangent blocks.

    On the orthogonal group it keeps the Euclidean momentum M and a mean square vᵢ for each row,
    and rotates by the generator Aᵢⱼ = (Mᵢ·Xⱼ − Xᵢ·Mⱼ) / √(vᵢ + vⱼ). Euclidean groups take the
    step of `torch.optim.AdamW`.

    Args:
        params: Tensors, named tensors, or groups such as `param_groups` makes.
        lr: About the size of the mean step of one entry, as in `torch.optim.Adam`.
        betas: The decay rates of the momentum and of the mean square.
        eps: Added to the divisor. It must be positive.
        weight_decay: Decoupled, and for Euclidean groups only.
        memory: While a matrix's gradients are mostly noise, the decay of its stored momentum
            rises from `betas[0]` up to this. With 0 the momentum is always `torch.optim.Adam`'s.
            `"auto"` is 0.99 on the orthogonal and Grassmann manifolds, and otherwise 0.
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
        **options: Unpack[Options],
    ) -> None:
        defaults = {"lr": lr, "betas": betas, "eps": eps, "weight_decay": weight_decay}
        super().__init__(params, {**defaults, "memory": memory}, options)

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        """Add a group, or raise a `ValueError` that names the parameter and the fix."""
        options = {**self.defaults, **param_group}
        if options["memory"] == "auto":
            # In fine-tuning the first gradients are soon stale, and remembering them overshoots.
            remembers = options["manifold"] in ("orthogonal", "grassmann")
            param_group = {**param_group, "memory": MEMORY if remembers else 0.0}
        super().add_param_group(param_group)

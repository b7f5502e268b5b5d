"""Muon: the matrix sign of the momentum, taken cell by cell."""

from collections.abc import Mapping
from typing import Any, ClassVar, Unpack

from torch import Tensor
from torch.optim.optimizer import ParamsT

from geobis.geometry.base import Direction
from geobis.optim.batch import Batch
from geobis.optim.binding.members import State
from geobis.optim.binding.options import Options, check_number, switched_on
from geobis.optim.optimizer import ManifoldOptimizer
from geobis.optim.rule import FreeStep
from geobis.optim.rules.adam import GAIN_SLOTS, AdamRule
from geobis.optim.rules.sgd import SGDRule


class MuonRule(SGDRule):
    """SGD's momentum under a sign. Gains and free weights get Adam."""

    slots: ClassVar = SGDRule.slots | GAIN_SLOTS
    free_slots = AdamRule.free_slots
    signed = True

    def __init__(self, group: Mapping[str, Any]) -> None:
        super().__init__(group)
        self._adam = AdamRule({**group, "nesterov": False, "memory": 0.0})

    def advance(self, batch: Batch) -> Direction:
        return Direction(batch.blend(*self.mixes), signed=True)

    def advance_gain(self, batch: Batch) -> Tensor:
        return batch.lr * self._adam.relative_gain_step(batch)

    def bind_free(
        self, weights: list[Tensor], gradients: list[Tensor], states: list[State]
    ) -> FreeStep:
        step = self._adam.bind_free(weights, gradients, states)
        return lambda rule, *operands: step(rule._adam, *operands)


class Muon(ManifoldOptimizer):
    """Muon on a manifold: it follows the matrix sign of the momentum, in cells of rows or whole.

    It takes orthogonal, Grassmann and isospectral weights, weights of fixed norm, and tables on
    the sphere. A sign is not unbiased, unlike the steps of `SGD` and `Adam`. Euclidean groups take
    the step of `torch.optim.AdamW`, so that one optimizer trains a whole model.

    Args:
        params: Tensors, named tensors, or groups such as `param_groups` makes.
        lr: The relative change ‖ΔW‖/‖W‖ of a constrained weight in a step, whatever its size.
        momentum: As in `torch.optim.Muon`.
        nesterov: Follow the gradient plus `momentum` times the updated momentum.
        euclidean_lr: The `lr` of each Euclidean group that has none of its own.
        betas: AdamW's, for Euclidean groups and for gains.
        eps: AdamW's too.
        weight_decay: Decoupled, and for Euclidean groups only.
        maximize: Climb the loss.
        **options: `manifold`, `radius`, `cell_size` and the others on the options page.

    Examples:
        >>> import torch, geobis
        >>> model = torch.nn.Linear(8, 16)
        >>> fixed_norm = {"shape": (1, -1), "radius": "start"}
        >>> optimizer = Muon(geobis.param_groups(model, sphere={"weight": fixed_norm}))
        >>> before = model.weight.detach().clone()
        >>> model(torch.randn(32, 8)).square().sum().backward()
        >>> optimizer.step()
        >>> print(f"{model.weight.data.dist(before) / before.norm():.3f}")
        0.040
        >>> print(f"{model.weight.data.norm() / before.norm():.3f}")
        1.000
    """

    _rule = MuonRule
    _kind = "Muon"

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 0.04,
        momentum: float = 0.95,
        nesterov: bool = True,
        *,
        euclidean_lr: float = 3e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0.0,
        maximize: bool = False,
        **options: Unpack[Options],
    ) -> None:
        check_number("euclidean_lr", euclidean_lr)
        defaults = {"lr": lr, "momentum": momentum, "nesterov": nesterov}
        adam = {"euclidean_lr": euclidean_lr, "betas": betas, "eps": eps}
        others = {"weight_decay": weight_decay, **switched_on(maximize=maximize)}
        super().__init__(params, defaults | adam | others, options)

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        """Add a group, or raise a `ValueError` that names the parameter and the fix."""
        options = {**self.defaults, **param_group}
        if options["manifold"] == "euclidean":
            param_group = {"lr": options["euclidean_lr"], **param_group}
        super().add_param_group(param_group)

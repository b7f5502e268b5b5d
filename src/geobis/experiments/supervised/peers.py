"""Landing, POGO and RSDM, written from their formulas as baselines.

Each follows the gradient, or with `momentum` its moving average. `normalize` divides that by the
root mean square of the gradient's norm, which is the vector Adam that POGO is published with.
"""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

SQUARE_DECAY = 0.999


class _Peer(torch.optim.Optimizer):
    def __init__(
        self, params: Iterable[Tensor], lr: float, momentum: float = 0.0, normalize: bool = False
    ) -> None:
        super().__init__(params, {"lr": lr, "momentum": momentum, "normalize": normalize})

    def move(self, point: Tensor, direction: Tensor, lr: float) -> None:
        """Step in place. Both matrices are square or wide."""
        raise NotImplementedError

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        for group in self.param_groups:
            for point in group["params"]:
                direction, scale = self._direction(point, group)
                if point.shape[0] > point.shape[1]:
                    point, direction = point.T, direction.T
                self.move(point, direction, group["lr"] * scale)

    def _direction(self, point: Any, group: dict[str, Any]) -> tuple[Tensor, float]:
        # Scalars are folded into the step size, which saves passes over the matrix.
        state = self.state[point]
        direction = point.grad
        scale = 1.0
        step = state["step"] = state.get("step", 0) + 1
        if momentum := group["momentum"]:
            if step == 1:
                state["average"] = torch.zeros_like(point)
            direction = state["average"].lerp_(point.grad, 1 - momentum)
            scale /= 1 - momentum**step
        if group["normalize"]:
            square = float(point.grad.norm()) ** 2
            state["square"] = SQUARE_DECAY * state.get("square", 0) + (1 - SQUARE_DECAY) * square
            scale /= (state["square"] / (1 - SQUARE_DECAY**step)) ** 0.5 + 1e-8
        return direction, scale


class Landing(_Peer):
    """X ← X − η(skew(GXᵀ) + λ(XXᵀ − I))X, by Ablin and Peyré: three products if square.

    `attraction` is ηλ, so it can be tuned apart from η. At 0.5 the pull is a Newton step.
    """

    def __init__(self, *arguments: Any, attraction: float = 0.5, **options: Any) -> None:
        super().__init__(*arguments, **options)
        self.attraction = attraction

    def move(self, point: Tensor, direction: Tensor, lr: float) -> None:
        gram, cross = point @ point.T, point @ direction.T
        if point.shape[0] == point.shape[1]:
            gram.diagonal().sub_(1)
            field = gram.mul_(self.attraction).add_(cross.T - cross, alpha=lr / 2)
            point.sub_(field @ point)
            return
        field = cross.mul_(-lr / 2).add_(gram, alpha=self.attraction)
        field.diagonal().sub_(self.attraction)
        point.sub_((field @ point).addmm_(gram, direction, alpha=lr / 2))


class POGO(_Peer):
    """M = X − ½η(XXᵀG − XGᵀX), then X ← M + ½(M − MMᵀM): four products if square, else six."""

    def move(self, point: Tensor, direction: Tensor, lr: float) -> None:
        if point.shape[0] == point.shape[1]:
            cross = point.T @ direction
            moved = torch.addmm(point, point, cross - cross.T, alpha=-lr / 2)
        else:
            moved = torch.addmm(point, point @ point.T, direction, alpha=-lr / 2)
            moved.addmm_(point @ direction.T, point, alpha=lr / 2)
        point.copy_(moved).addmm_(moved @ moved.T, moved, beta=1.5, alpha=-0.5)


class RSDM(_Peer):
    """X_S ← qf(I − η·skew(G_S X_Sᵀ))X_S on `cell_size` random rows S, by default half of them."""

    def __init__(
        self, *arguments: Any, cell_size: int | None = None, seed: int = 0, **options: Any
    ) -> None:
        super().__init__(*arguments, **options)
        self.cell_size = cell_size
        self.generator = torch.Generator().manual_seed(seed)

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | {"generator": self.generator.get_state()}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        super().load_state_dict(state_dict)
        self.generator.set_state(state_dict["generator"])

    def move(self, point: Tensor, direction: Tensor, lr: float) -> None:
        if point.shape[0] < point.shape[1]:
            point, direction = point.T, direction.T
        count = self.cell_size or max(2, len(point) // 2)
        rows = torch.randperm(len(point), generator=self.generator)[:count]
        chosen = point.index_select(0, rows)
        cross = direction.index_select(0, rows) @ chosen.T
        shifted = (cross.T - cross).mul_(lr / 2)
        shifted.diagonal().add_(1)
        rotation, triangle = torch.linalg.qr(shifted)
        point.index_copy_(0, rows, rotation.mul_(triangle.diagonal().sign()) @ chosen)

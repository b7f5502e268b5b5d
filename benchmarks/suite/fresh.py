"""The jobs that start from random weights."""

import math
from functools import cached_property
from itertools import pairwise
from typing import Any

import gymnasium
import torch
from torch import Tensor, nn
from torch.distributions import Categorical
from torch.nn.functional import cross_entropy, mse_loss

from benchmarks.suite.job import SmallJob, some
from geobis.experiments.supervised.data import load_images


def tanh_layers(inputs: int, width: int, depth: int) -> nn.Sequential:
    pairs = pairwise([inputs, *[width] * depth])
    return nn.Sequential(*(layer for pair in pairs for layer in (nn.Linear(*pair), nn.Tanh())))


def relative_error(guess: Tensor, truth: Tensor) -> float:
    return ((guess - truth).norm() / truth.norm()).item()


class Scaling(SmallJob):
    """Three 1×1 convolutions with ReLUs, and no normalisation, fit y = 30x."""

    title, unit, steps, lowest_rate = "Scaling by 30", "relative error", 500, 3e-3

    def model(self) -> nn.Module:
        layers = nn.Conv1d(16, 64, 1), nn.Conv1d(64, 64, 1), nn.Conv1d(64, 16, 1)
        return nn.Sequential(layers[0], nn.ReLU(), layers[1], nn.ReLU(), layers[2])

    def loss(self, model: nn.Module) -> Tensor:
        inputs = torch.randn(8, 16, 32)
        return mse_loss(model(inputs), 30 * inputs)

    def score(self, model: nn.Module, tuning: bool) -> float:
        inputs = torch.randn(64, 16, 32)
        return relative_error(model(inputs), 30 * inputs)


class Sine(SmallJob):
    """A tanh network fits three periods of a sine."""

    title, unit, steps, lowest_rate = "A sine", "relative error", 1000, 3e-3

    def model(self) -> nn.Module:
        return tanh_layers(1, 64, 3).append(nn.Linear(64, 1))

    def loss(self, model: nn.Module) -> Tensor:
        points = 2 * torch.rand(128, 1) - 1
        return mse_loss(model(points), (3 * math.pi * points).sin())

    def score(self, model: nn.Module, tuning: bool) -> float:
        points = torch.linspace(-1, 1, 1000)[:, None]
        return relative_error(model(points), (3 * math.pi * points).sin())


class Poisson(SmallJob):
    """A network solves Δu = −2π² sin(πx) sin(πy) on a square, with u = 0 on its edge."""

    title, unit, steps, lowest_rate = "Physics-informed", "relative error", 1000, 1e-3

    def model(self) -> nn.Module:
        return tanh_layers(2, 64, 3).append(nn.Linear(64, 1))

    @staticmethod
    def solution(points: Tensor) -> Tensor:
        return (math.pi * points).sin().prod(1)

    def loss(self, model: nn.Module) -> Tensor:
        points = (2 * torch.rand(128, 2) - 1).requires_grad_()
        (slopes,) = torch.autograd.grad(model(points).sum(), points, create_graph=True)
        laplacian = sum(
            torch.autograd.grad(slopes[:, axis].sum(), points, create_graph=True)[0][:, axis]
            for axis in range(2)
        )
        residual = laplacian + 2 * math.pi**2 * self.solution(points)
        edge = points.detach() / points.detach().abs().amax(1, keepdim=True)
        return residual.square().mean() + 100 * model(edge).square().mean()

    def score(self, model: nn.Module, tuning: bool) -> float:
        points = 2 * torch.rand(4000, 2) - 1
        return relative_error(model(points)[:, 0], self.solution(points))


class ActorCritic(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.body = tanh_layers(4, 64, 2)
        self.policy = nn.Linear(64, 2)
        self.value = nn.Linear(64, 1)
        self.carts: Any = gymnasium.make_vec("CartPole-v1", 32)
        self.seen, _ = self.carts.reset(seed=int(torch.randint(2**30, ())))

    def act(self) -> tuple[Categorical, Tensor, Tensor, Tensor]:
        """Move each cart once. Gives the policy, its actions, the values and which poles fell."""
        features = self.body(torch.from_numpy(self.seen))
        policy = Categorical(logits=self.policy(features))
        actions = policy.sample()
        self.seen, _, fell, _, _ = self.carts.step(actions.numpy())
        return policy, actions, self.value(features)[:, 0], torch.from_numpy(fell).float()


class Policy(SmallJob):
    """An actor and a critic on one body learn CartPole. A pole that falls costs 1."""

    title, unit, steps, lowest_rate = "Policy with a value head", "falls in 1000 moves", 150, 1e-3
    moves, discount, trace = 16, 0.98, 0.9

    def model(self) -> nn.Module:
        return ActorCritic()

    def loss(self, model: Any) -> Tensor:
        played = [model.act() for _ in range(self.moves)]
        later = model.value(model.body(torch.from_numpy(model.seen)))[:, 0].detach()
        advantage, total = torch.zeros_like(later), torch.zeros(())
        for policy, actions, value, fell in reversed(played):
            goes_on = self.discount * (1 - fell)
            advantage = goes_on * (later + self.trace * advantage) - fell - value.detach()
            later = value.detach()
            total = total - (policy.log_prob(actions) * advantage).mean()
            total = total + 0.5 * mse_loss(value, later + advantage)
        return total / self.moves

    def score(self, model: Any, tuning: bool) -> float:
        return 1000 * torch.stack([model.act()[3] for _ in range(1000)]).mean().item()


class Recurrent(SmallJob):
    """An LSTM predicts WikiText-2's bytes."""

    title, unit, steps, lowest_rate = "LSTM", "loss", 300, 3e-3

    @cached_property
    def windows(self) -> dict[str, Tensor]:
        paths = (self.data_dir / "wikitext-2").glob("wiki.*.tokens")
        texts = {path.suffixes[0]: torch.tensor(list(path.read_bytes())) for path in paths}
        return {split: text.unfold(0, 49, 48) for split, text in texts.items()}

    def model(self) -> nn.Module:
        layers = nn.Embedding(256, 64), nn.LSTM(64, 192, batch_first=True), nn.Linear(192, 256)
        return nn.ModuleList(layers)

    def _loss(self, model: Any, windows: Tensor) -> Tensor:
        embedding, memory, head = model
        logits = head(memory(embedding(windows[:, :-1]))[0])
        return cross_entropy(logits.flatten(0, 1), windows[:, 1:].flatten())

    def loss(self, model: nn.Module) -> Tensor:
        return self._loss(model, *some(16, self.windows[".valid"]))

    def score(self, model: nn.Module, tuning: bool) -> float:
        return self._loss(model, self.windows[".test"][int(tuning) :: 50]).item()


class UNet(SmallJob):
    """A U-Net of `diffusers` predicts the noise on MNIST's digits, at half their size."""

    title, unit, steps, lowest_rate = "U-Net", "loss", 200, 1e-3

    @cached_property
    def digits(self) -> tuple[Tensor, Tensor]:
        data = load_images("mnist", self.data_dir)
        halve = nn.AvgPool2d(2)
        return 3 * halve(data.training), 3 * halve(data.validation)

    def model(self) -> nn.Module:
        import diffusers

        return diffusers.UNet2DModel(
            in_channels=1,
            out_channels=1,
            block_out_channels=(16, 32),
            down_block_types=("DownBlock2D",) * 2,
            up_block_types=("UpBlock2D",) * 2,
            layers_per_block=1,
            norm_num_groups=4,
        )

    def _loss(self, model: nn.Module, digits: Tensor) -> Tensor:
        times, noise = torch.rand(len(digits), 1, 1, 1), torch.randn_like(digits)
        noisy = (1 - times).sqrt() * digits + times.sqrt() * noise
        return mse_loss(model(noisy, 1000 * times.flatten()).sample, noise)

    def loss(self, model: nn.Module) -> Tensor:
        return self._loss(model, *some(16, self.digits[0]))

    def score(self, model: nn.Module, tuning: bool) -> float:
        return self._loss(model, self.digits[1][int(tuning) :: 4]).item()

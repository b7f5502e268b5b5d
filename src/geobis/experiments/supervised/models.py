"""The networks. In each, the constrained layers are the `nn.Linear`s named in `orthogonal`."""

import math

import torch
from torch import Tensor, nn

from geobis.experiments.settings import Recurrent
from geobis.experiments.supervised.data import CLASSES
from geobis.nn import recur


class Network(nn.Module):
    orthogonal: list[str]


def _orthogonal_layer(inputs: int, outputs: int, bias: bool = True) -> nn.Linear:
    layer = nn.Linear(inputs, outputs, bias=bias)
    nn.init.orthogonal_(layer.weight)
    if bias:
        nn.init.zeros_(layer.bias)
    return layer


class OrthogonalMLP(Network):
    """Two square orthogonal layers. The first ten outputs, scaled, are the logits."""

    # Orthogonal layers cannot grow their input, so confident logits need a gain.
    GAIN = 6.0

    def __init__(self, width: int) -> None:
        super().__init__()
        self.first = _orthogonal_layer(width, width)
        self.second = _orthogonal_layer(width, width)
        self.orthogonal = ["first", "second"]

    def forward(self, images: Tensor) -> Tensor:
        return self.GAIN * self.second(self.first(images.flatten(1)).relu())[:, :CLASSES]


class DeepNetwork(Network):
    """A stack of square orthogonal layers between an embedding and a readout."""

    # With fixed ends: the size of an embedded entry, which tanh must not flatten, and of a logit.
    EMBEDDED_SIZE, GAIN = 0.5, 10.0

    def __init__(self, inputs: int, hidden: int, depth: int) -> None:
        super().__init__()
        self.embedding = nn.Linear(inputs, hidden)
        self.layers = nn.ModuleList(_orthogonal_layer(hidden, hidden) for _ in range(depth))
        self.readout = nn.Linear(hidden, CLASSES)
        self.orthogonal = [f"layers.{index}" for index in range(depth)]

    @torch.no_grad()
    def fix_ends(self, images: Tensor) -> None:
        """Embed by these images' principal components, and read out the first outputs, for good."""
        pixels = images.flatten(1)
        hidden = self.embedding.out_features
        components = torch.svd_lowrank(pixels, min(hidden, *pixels.shape))[2].T
        components *= self.EMBEDDED_SIZE * hidden**0.5 / (pixels @ components.T).norm(dim=1).mean()
        weights = nn.functional.pad(components, (0, 0, 0, hidden - len(components)))
        readout = self.GAIN * torch.eye(CLASSES, hidden)
        for layer, weight in ((self.embedding, weights), (self.readout, readout)):
            layer.weight.copy_(weight)
            layer.bias.zero_()
            layer.requires_grad_(False)

    def forward(self, images: Tensor) -> Tensor:
        state = self.embedding(images.flatten(1))
        for layer in self.layers:
            # Near its linear range, tanh lets signals through any depth of orthogonal layers.
            state = layer(state).tanh()
        return self.readout(state)


class ThinNetwork(Network):
    """One Stiefel layer from the pixels to a few units with ReLU, and a free readout."""

    def __init__(self, inputs: int, hidden: int) -> None:
        super().__init__()
        self.features = _orthogonal_layer(inputs, hidden)
        self.readout = nn.Linear(hidden, CLASSES)
        self.orthogonal = ["features"]

    def forward(self, images: Tensor) -> Tensor:
        return self.readout(self.features(images.flatten(1)).relu())


class AdaptedConvolutions(Network):
    """Three convolutions, then a thin Stiefel adapter from their 256 features to `rank`."""

    def __init__(self, channels: int, rank: int) -> None:
        super().__init__()
        self.backbone = nn.Sequential(
            nn.Conv2d(channels, 16, 3, padding=1),
            nn.MaxPool2d(2),
            nn.ReLU(),
            nn.Conv2d(16, 32, 3, padding=1),
            nn.MaxPool2d(2),
            nn.ReLU(),
            nn.Conv2d(32, 64, 3, padding=1),
            nn.ReLU(),
            nn.AdaptiveAvgPool2d(2),
            nn.Flatten(),
            nn.LayerNorm(256),
        )
        self.adapter = _orthogonal_layer(256, rank, bias=False)
        self.readout = nn.Linear(rank, CLASSES)
        self.orthogonal = ["adapter"]

    def forward(self, images: Tensor) -> Tensor:
        features = self.backbone(images.contiguous(memory_format=torch.channels_last))
        return self.readout(self.adapter(features))


class OrthogonalRNN(Network):
    """Maps (batch, time, inputs) to the outputs of the last `answers` steps.

    A `signed` network has modReLU and starts from plane rotations, which keep a long memory. The
    other has ReLU, an identity start and small input weights, which suit a running sum. Either
    starts from a uniformly random orthogonal matrix if the settings ask for a `random_start`.
    """

    def __init__(
        self, settings: Recurrent, inputs: int, outputs: int, answers: int, signed: bool
    ) -> None:
        super().__init__()
        hidden = settings.hidden
        self.embedding = nn.Linear(inputs, hidden, bias=False)
        self.recurrent = _orthogonal_layer(hidden, hidden, bias=False)
        self.bias = nn.Parameter(torch.zeros(hidden))
        self.readout = nn.Linear(hidden, outputs)
        self.orthogonal = ["recurrent"]
        self.answers = answers
        self.signed = signed
        if not settings.random_start:
            self.recurrent.weight.data.copy_(
                _plane_rotations(hidden) if signed else torch.eye(hidden)
            )
        nn.init.normal_(self.embedding.weight, std=hidden**-0.5 if signed else 0.01)

    def forward(self, sequences: Tensor) -> Tensor:
        states = recur(
            sequences.transpose(0, 1),
            self.embedding.weight,
            self.recurrent.weight,
            self.bias,
            activation="modrelu" if self.signed else "relu",
            last=self.answers,
        )
        return self.readout(states).transpose(0, 1).squeeze(1)


def _plane_rotations(size: int) -> Tensor:
    angles = (2 * torch.rand(size // 2) - 1) * math.pi
    planes = torch.stack([angles.cos(), -angles.sin(), angles.sin(), angles.cos()], dim=1)
    return torch.block_diag(*planes.view(-1, 2, 2), torch.eye(size % 2))

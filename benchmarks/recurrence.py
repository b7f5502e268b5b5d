"""An RNN's forward and backward pass: `geobis.nn.recur`, against PyTorch's own."""

from pathlib import Path

import torch
from torch import nn

from benchmarks.page import figure, publish, table
from benchmarks.timing import Step, milliseconds
from geobis.nn import recur

# Hidden units, time steps, and the batch.
SIZES = [(64, 784, 32), (128, 784, 32), (256, 100, 32), (256, 100, 256), (1024, 100, 32)]
FEATURES = 8


def _passes(hidden: int, steps: int, batch: int) -> dict[str, Step]:
    layer = nn.RNN(FEATURES, hidden, nonlinearity="relu")
    nn.init.orthogonal_(layer.weight_hh_l0)
    inputs = torch.randn(steps, batch, FEATURES)
    slopes = torch.randn(steps, batch, hidden)

    def fused() -> torch.Tensor:
        bias = layer.bias_ih_l0 + layer.bias_hh_l0
        return recur(inputs, layer.weight_ih_l0, layer.weight_hh_l0, bias, activation="relu")

    return {
        "torch": lambda: layer(inputs)[0].backward(slopes),
        "geobis": lambda: fused().backward(slopes),
    }


def main(_: Path | None) -> None:
    rows = []
    for sizes in SIZES:
        theirs, ours = milliseconds(_passes(*sizes)).values()
        rows.append([*sizes, figure(theirs), figure(ours / theirs) + "×"])
    header = ["Hidden units", "Time steps", "Batch", "`nn.RNN`, ms", "`recur`"]
    publish("recurrence", table(header, rows))

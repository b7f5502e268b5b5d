"""The time of Muon's step alone, and the size of its state."""

from functools import partial
from pathlib import Path

import torch
from torch import nn

import geobis
from benchmarks.muon.rivals import QuickestMuon
from benchmarks.page import figure, publish, table
from benchmarks.timing import milliseconds

# Beyond this a step of PyTorch's Muon takes minutes.
WIDEST_RIVAL = 2048


def _row(width: int) -> list[object]:
    builds = {"ours": partial(geobis.Muon, manifold="fixed-norm")}
    builds |= {"theirs": QuickestMuon} if width <= WIDEST_RIVAL else {}
    # Half of a block's matrices, in the same proportions.
    shapes = [(width, width)] * 2 + [(4 * width, width)]
    shapes = shapes if width <= WIDEST_RIVAL else shapes[:1]
    optimizers = {}
    for name, build in builds.items():
        weights = [nn.Parameter(torch.randn(shape) / width**0.5) for shape in shapes]
        for weight in weights:
            weight.grad = torch.randn_like(weight)
        optimizers[name] = build(weights)
    times = milliseconds({name: each.step for name, each in optimizers.items()})
    held = (part for state in optimizers["ours"].state.values() for part in state.values())
    entries = sum(rows * columns for rows, columns in shapes)
    copies = sum(torch.as_tensor(part).numel() for part in held) / entries
    theirs = times.get("theirs")
    rival = [figure(theirs), f"{times['ours'] / theirs:.2f}×"] if theirs else ["", ""]
    return [
        width,
        figure(times["ours"]),
        *rival,
        figure(1e6 * times["ours"] / entries),
        f"{copies:.2f}",
    ]


def main(data_dir: Path | None) -> None:
    header = ["Width", "geobis, ms", "torch.optim.Muon, ms", "Ratio", "geobis, ns a weight"]
    rows = map(_row, (128, 768, 2048, 4096))
    publish("muon-steps", table([*header, "State, in weights"], rows))

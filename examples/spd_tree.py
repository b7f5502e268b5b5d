"""A hierarchy in a table of SPD matrices, of which each minibatch touches only a few.

Give it a file with a noun and one of its ancestors on each line, or nothing for a made-up tree.
"""

import sys
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn

import geobis

SIZE = 8
BATCH = 16
NEGATIVES = 5


def read_pairs(path: Path) -> Tensor:
    """Each noun's number, and that of one of its ancestors."""
    names = np.loadtxt(path, str, encoding="utf-8-sig")
    return torch.from_numpy(np.unique(names, return_inverse=True)[1].reshape(-1, 2))


def binary_tree(depth: int) -> Tensor:
    nodes = range(2, 2**depth)
    pairs = [(node, node >> up) for node in nodes for up in range(1, node.bit_length())]
    return torch.tensor(pairs) - 1


def start(count: int) -> nn.Parameter:
    """Near the identity, but apart."""
    noise = 0.01 * torch.randn(count, SIZE, SIZE)
    return nn.Parameter(torch.eye(SIZE) + noise + noise.mT)


def draw(pairs: Tensor, count: int, generator: torch.Generator | None = None) -> Tensor:
    """Rows of a noun, an ancestor, and some nouns at random."""
    chosen = pairs[torch.randint(len(pairs), (count,), generator=generator)]
    others = torch.randint(int(pairs.max()) + 1, (count, NEGATIVES), generator=generator)
    return torch.cat([chosen, others], dim=1)


def loss_of(table: Tensor, rows: Tensor) -> Tensor:
    """It is low if the ancestor is nearer to the noun than the others are."""
    points = table[rows]
    distances = geobis.distance(points[:, :1], points[:, 1:], "spd")
    return -(-distances).log_softmax(1)[:, 0].mean()


def main(path: Path | None = None, steps: int = 150) -> dict[str, float]:
    torch.manual_seed(0)
    pairs = binary_tree(8) if path is None else read_pairs(path)
    table = start(int(pairs.max()) + 1)
    # With no momentum, the step skips each matrix that has no gradient.
    optimizer = geobis.SGD([table], lr=16.0, manifold="spd", shape=table.shape)
    checked = draw(pairs, 500)
    before = loss_of(table, checked).item()
    for _ in range(steps):
        optimizer.zero_grad()
        loss_of(table, draw(pairs, BATCH)).backward()
        optimizer.step()
    return {"start": before, "end": loss_of(table, checked).item()}


if __name__ == "__main__":
    print(main(*map(Path, sys.argv[1:2])))

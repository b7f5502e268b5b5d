"""The semidefinite relaxation of a maximum cut, and the dual bound that proves its solution.

It maximises tr(C·YYᵀ) over rows of length 1, for a quarter of a graph's Laplacian C. With √(2n)
columns, every local maximum is as a rule the global one (Boumal, Voroninski and Bandeira 2016).
Give it a max-cut file of SDPLIB, or nothing for a random graph.
"""

import math
import sys
from pathlib import Path

import numpy as np
import torch
from scipy import sparse

import geobis


def read_costs(path: Path) -> sparse.csr_array:
    """C, which is matrix 0 of a file in SDPA's sparse format. That lists the upper triangle."""
    lines = map(str.strip, path.read_text("utf-8-sig").splitlines())
    body = [line for line in lines if line[:1] not in ("", '"', "*")][4:]
    if not body:
        raise SystemExit(f"{path} has no entries after the four lines of SDPA's header.")
    entries = np.loadtxt(body, ndmin=2)
    size = int(entries[:, 0].max())
    _, _, rows, columns, values = entries[entries[:, 0] == 0].T
    upper = sparse.csr_array(
        (values, (rows.astype(int) - 1, columns.astype(int) - 1)), (size, size)
    )
    return upper + sparse.triu(upper, 1).T


def random_costs(size: int) -> sparse.csr_array:
    edges = sparse.random_array((size, size), density=3 / size, rng=0).astype(bool).astype(float)
    return sparse.csr_array(sparse.csgraph.laplacian(edges + edges.T) / 4)


def random_start(size: int) -> torch.Tensor:
    noise = torch.randn(size, math.ceil(math.sqrt(2 * size)), dtype=torch.float64)
    return geobis.project_(noise, "sphere")


def solve(costs: sparse.csr_array, start: torch.Tensor, **options: object) -> torch.Tensor:
    rows, slopes = torch.nn.Parameter(start.clone()), -2 * costs

    def closure() -> torch.Tensor:
        # One product gives the gradient and the loss, so there is nothing for autograd to do.
        rows.grad = torch.from_numpy(slopes @ rows.detach().numpy())
        return rows.grad.flatten() @ rows.detach().flatten() / 2

    geobis.LBFGS([rows], 10_000, 1e-6, manifold="sphere", **options).step(closure)
    return rows.detach()


def main(path: Path | None = None) -> dict[str, float]:
    torch.manual_seed(0)
    costs = random_costs(300) if path is None else read_costs(path)
    rows = solve(costs, random_start(size := costs.shape[0])).numpy()
    # Any z with Diag(z) − C positive semidefinite bounds the relaxation, and every cut, by its sum.
    duals = (rows * (costs @ rows)).sum(1)
    least = np.linalg.eigvalsh(np.diag(duals) - costs.toarray())[0]
    # Random hyperplanes turn the rows into cuts (Goemans and Williamson 1995).
    sides = np.sign(rows @ torch.randn(rows.shape[1], 100).numpy())
    return {
        "best cut found": float((sides * (costs @ sides)).sum(0).max()),
        "relaxation": float(duals.sum()),
        "dual bound": float(duals.sum() - size * min(least, 0)),
    }


if __name__ == "__main__":
    print(main(*map(Path, sys.argv[1:2])))

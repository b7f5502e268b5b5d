"""The principal subspace of handwritten digits, on the Grassmann manifold, against scikit-learn's.

The digits are by Alpaydin and Kaynak, and come with scikit-learn.
"""

import torch
from sklearn.datasets import load_digits
from sklearn.decomposition import PCA

import geobis


def main(steps: int = 300, components: int = 4) -> dict[str, float]:
    torch.manual_seed(0)
    data = torch.tensor(load_digits().data) / 16
    data -= data.mean(0)

    basis = torch.nn.Parameter(geobis.project_(torch.randn(64, components, dtype=data.dtype)))
    optimizer = geobis.SGD([basis], lr=0.3, manifold="grassmann")
    for _ in range(steps):
        optimizer.zero_grad()
        (-(data @ basis).var(0).sum()).backward()
        optimizer.step()

    exact = PCA(components, svd_solver="full").fit(data.numpy())
    axes = torch.tensor(exact.components_)
    return {
        "variance": (data @ basis).var(0).sum().item(),
        "scikit-learn's variance": float(exact.explained_variance_.sum()),
        "distance between the subspaces": (basis @ basis.T - axes.T @ axes).norm().item(),
    }


if __name__ == "__main__":
    print(main())

"""A rotation R that makes a trained weight W cheaper to round: Wx = (WR)(Rᵀx).

The weight is the first layer of a network trained on handwritten digits, which are by Alpaydin and
Kaynak and come with scikit-learn.
"""

import torch
from sklearn.datasets import load_digits
from sklearn.neural_network import MLPClassifier

import geobis

# Four bits: the integers from −7 to 7, with one scale for each row.
LEVELS = 7


def rounding_error(weight: torch.Tensor) -> float:
    scales = weight.abs().amax(1, keepdim=True) / LEVELS
    return (((weight / scales).round() * scales - weight).norm() / weight.norm()).item()


def main(steps: int = 500) -> dict[str, float]:
    torch.manual_seed(0)
    pixels, labels = load_digits(return_X_y=True)
    network = MLPClassifier((256,), tol=1e-2, random_state=0).fit(pixels / 16, labels)
    weight = torch.tensor(network.coefs_[0].T, dtype=torch.float32)

    rotation = torch.nn.Parameter(torch.eye(64))
    optimizer = geobis.Adam([rotation], lr=5e-3)
    for _ in range(steps):
        optimizer.zero_grad()
        # A row's error grows with its largest entry, of which a high norm is a smooth stand-in.
        (weight @ rotation).norm(12, dim=1).square().sum().backward()
        optimizer.step()
    return {
        "error as trained": rounding_error(weight),
        "after a random rotation": rounding_error(weight @ geobis.project_(torch.randn(64, 64))),
        "after the learned rotation": rounding_error(weight @ rotation),
    }


if __name__ == "__main__":
    print(main())

"""A 1-Lipschitz classifier of handwritten digits, and the accuracy that it certifies.

No change of the input shorter than margin/√2 can change the prediction. The digits are by Alpaydin
and Kaynak, and come with scikit-learn.
"""

import torch
from sklearn.datasets import load_digits
from torch import nn

import geobis

# In the Euclidean norm, with pixels from 0 to 1.
RADIUS = 0.25


class SortPairs(nn.Module):
    """An activation that only permutes its input, and so keeps the norm of every gradient."""

    def forward(self, inputs: torch.Tensor) -> torch.Tensor:
        left, right = inputs.chunk(2, -1)
        return torch.cat([left.maximum(right), left.minimum(right)], -1)


def main(steps: int = 1000) -> dict[str, float]:
    torch.manual_seed(0)
    pixels, labels = map(torch.tensor, load_digits(return_X_y=True))
    images = pixels.float() / 16
    training, held_out = torch.randperm(len(labels)).split(1400)

    model = nn.Sequential(
        nn.Linear(64, 128), SortPairs(), nn.Linear(128, 128), SortPairs(), nn.Linear(128, 10)
    )
    optimizer = geobis.Adam(geobis.param_groups(model, orthogonal=["*.weight"]), lr=3e-3)
    for _ in range(steps):
        batch = training[torch.randint(len(training), (128,))]
        optimizer.zero_grad()
        nn.functional.multi_margin_loss(model(images[batch]), labels[batch], margin=0.8).backward()
        optimizer.step()

    inputs = images[held_out].requires_grad_()
    scores, classes = model(inputs).topk(2)
    correct, margins = classes[:, 0] == labels[held_out], scores[:, 0] - scores[:, 1]
    (slopes,) = torch.autograd.grad(margins.sum(), inputs)
    return {
        "accuracy": correct.float().mean().item(),
        "certified accuracy": (correct & (margins > 2**0.5 * RADIUS)).float().mean().item(),
        "steepest margin, at most √2": slopes.norm(dim=1).max().item(),
    }


if __name__ == "__main__":
    print(main())

"""A 1-Lipschitz convolutional classifier of digits, its certificate, and an attack on that.

No change of the input shorter than margin/√2 can change the prediction. The digits are by Alpaydin
and Kaynak, and come with scikit-learn.
"""

import math

import torch
from sklearn.datasets import load_digits
from torch import Tensor, nn

import geobis
from geobis.nn import MaxMin, OrthogonalConv2d

# In the Euclidean norm, with pixels from 0 to 1.
RADIUS = 0.4


def margins(logits: Tensor, labels: Tensor) -> Tensor:
    """How far the right class is ahead of the best wrong one."""
    wrong = logits.scatter(1, labels[:, None], -math.inf)
    return logits.gather(1, labels[:, None])[:, 0] - wrong.amax(1)


def margin_loss(logits: Tensor, labels: Tensor, margin: float) -> Tensor:
    """Cross-entropy that asks for a margin. The logits cannot grow, so they get a gain."""
    handicap = margin * nn.functional.one_hot(labels, logits.shape[1])
    return nn.functional.cross_entropy(6 * (logits - handicap), labels)


def attack(
    model: nn.Module, images: Tensor, labels: Tensor, radius: float, steps: int = 50
) -> Tensor:
    """Which images a projected descent of the margin flips, against each wrong class in turn."""
    flipped, classes = torch.zeros(len(images), dtype=torch.bool), model(images[:1]).shape[1]
    for offset in range(1, classes):
        pair, change = torch.stack([labels, (labels + offset) % classes], 1), 0 * images
        for length in torch.linspace(radius / 2, 0, steps):
            logits = model(images + change.requires_grad_())
            flipped |= margins(logits, labels) <= 0
            (slope,) = torch.autograd.grad(logits.gather(1, pair).diff().sum(), change)
            heading = nn.functional.normalize(slope, dim=(1, 2, 3))
            change = (change.detach() + length * heading).renorm(2, 0, radius)
    return flipped


def main(steps: int = 1000, attack_steps: int = 50) -> dict[str, float]:
    torch.manual_seed(0)
    pixels, labels = map(torch.tensor, load_digits(return_X_y=True))
    images = pixels.float().view(-1, 1, 8, 8) / 16
    training, held_out = torch.randperm(len(labels)).split(1400)

    model = nn.Sequential(
        OrthogonalConv2d(1, 8, 3),
        MaxMin(),
        OrthogonalConv2d(8, 16, 3, stride=2),
        MaxMin(),
        OrthogonalConv2d(16, 32, 3, stride=2),
        MaxMin(),
        nn.Flatten(),
        nn.Linear(128, 10),
    )
    optimizer = geobis.Adam(geobis.param_groups(model, orthogonal=["7.weight"]), lr=1e-2)
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0, steps)
    for _ in range(steps):
        batch = training[torch.randint(len(training), (128,))]
        optimizer.zero_grad()
        margin_loss(model(images[batch]), labels[batch], margin=0.7).backward()
        optimizer.step()
        schedule.step()

    model.eval().requires_grad_(False)
    images, labels = images[held_out], labels[held_out]
    radii = margins(model(images), labels) / math.sqrt(2)
    correct, certified = radii > 0, radii > RADIUS
    flipped = attack(model, images, labels, RADIUS, attack_steps)
    return {
        "accuracy": correct.float().mean().item(),
        "certified accuracy": certified.float().mean().item(),
        "certified images flipped": (flipped & certified).sum().item(),
        "other correct images flipped": (flipped & correct & ~certified).sum().item(),
    }


if __name__ == "__main__":
    print(main())

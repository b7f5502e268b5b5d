"""Untangling two photographs from mixtures of them, by independent components and `LBFGS`.

Whitening leaves only a rotation to find. Edges are sparse, so the right rotation is the one that
makes the differences between neighbouring pixels sparsest. The photographs come with scikit-learn.
"""

import torch
from sklearn.datasets import load_sample_images
from torch import nn

import geobis


def main() -> dict[str, float | str]:
    torch.manual_seed(0)
    photographs = [torch.tensor(image).double().mean(2) for image in load_sample_images().images]
    # Each upside down is one more source.
    sources = torch.stack([*photographs, *(image.flip(0) for image in photographs)])
    mixtures = torch.randn(4, 4).double() @ sources.flatten(1)

    edges = mixtures.diff()[:, ::8]
    whitening = torch.linalg.cholesky(edges.cov()).inverse()
    edges = whitening @ edges
    rotation = nn.Parameter(torch.eye(4).double())
    optimizer = geobis.LBFGS([rotation], manifold="rotation")

    def closure() -> torch.Tensor:
        optimizer.zero_grad()
        loss = ((rotation @ edges).square() + 0.01).sqrt().mean()
        loss.backward()
        return loss

    optimizer.step(closure)

    def likeness(images: torch.Tensor) -> float:
        """The correlation of the source that is worst recovered with its best match."""
        return torch.cat([sources.flatten(1), images]).corrcoef()[:4, 4:].abs().amax(1).min().item()

    return {
        "correlation, mixed": likeness(mixtures),
        "correlation, unmixed": likeness(rotation.detach() @ whitening @ mixtures),
        "evaluations": optimizer.result.evaluations,
        "reason": optimizer.result.reason,
    }


if __name__ == "__main__":
    print(main())

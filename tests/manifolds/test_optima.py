"""Training ends where the closed forms say."""

import geoopt
import pytest
import torch
from torch import nn
from torch.testing import assert_close

import geobis
from tests.covering import in_turn
from tests.support import DESIGNS, orthonormal


def minimise(loss, start, optimizer, steps, **options):
    weight = nn.Parameter(start.clone())
    stepper = optimizer([weight], **options)
    for _ in range(steps):
        stepper.zero_grad()
        loss(weight).backward()
        stepper.step()
    return weight.detach()


@in_turn(
    design=DESIGNS, optimizer=[geobis.SGD, geobis.Adam], shape=[(5, 5), (3, 6), (3, 6), (5, 5)]
)
def test_procrustes_ends_at_the_svd(design, optimizer, shape):
    lr = 0.1 if optimizer is geobis.SGD else 0.005
    # Unequal rows make an optimizer that scales the Euclidean gradient miss the optimum.
    start = orthonormal(*shape)
    target = (start + 0.2 * torch.randn(shape)) * torch.linspace(1, 3, shape[0])[:, None]
    left, _, right = torch.linalg.svd(target, full_matrices=False)
    end = minimise(lambda x: -(x * target).sum(), start, optimizer, 400, lr=lr, design=design)
    assert_close(end, left @ right, atol=1e-4, rtol=0)


@pytest.mark.parametrize("manifold", ["orthogonal", "grassmann"])
@pytest.mark.parametrize(
    "options",
    [{}, {"blocks": "rows", "budget": 6}, {"design": "pivotal", "blocks": "columns", "budget": 2}],
    ids=str,
)
def test_pca_ends_at_the_leading_singular_vectors(manifold, options):
    data = torch.randn(200, 12).double() * torch.tensor([3, 2.5, 2] + [1] * 9) / 200**0.5
    axes = torch.linalg.svd(data).Vh[:3].T
    loss = lambda x: -(data @ x).square().sum()  # noqa: E731
    end = minimise(loss, orthonormal(12, 3), geobis.SGD, 400, lr=0.02, manifold=manifold, **options)
    assert_close(end @ end.T, axes @ axes.T, atol=1e-6, rtol=0)


@pytest.mark.parametrize("options", [{}, {"design": "pivotal", "budget": 2}], ids=str)
@pytest.mark.parametrize(("optimizer", "lr"), [(geobis.SGD, 0.1), (geobis.Adam, 0.03)])
@pytest.mark.parametrize(
    ("name", "peer"),
    [("poincare", geoopt.PoincareBall), ("lorentz", geoopt.Lorentz), ("sphere", geoopt.Sphere)],
)
def test_means_agree_with_geoopts(name, peer, optimizer, lr, options):
    manifold = peer().double()
    points = geobis.project_(0.2 + 0.15 * torch.randn(7, 3, 4).double(), name, (21, 4))
    start = geobis.project_(0.1 + 0.05 * torch.randn(3, 4).double(), name)

    def loss(centres):
        return manifold.dist(centres, points).square().mean(0).sum()

    expected = geoopt.ManifoldParameter(start.clone(), manifold=manifold)
    theirs = geoopt.optim.RiemannianSGD([expected], lr=0.3)
    for _ in range(40):
        theirs.zero_grad()
        loss(expected).backward()
        theirs.step()
    end = minimise(loss, start, optimizer, 250, lr=lr, manifold=name, **options)
    assert_close(end, torch.Tensor(expected.data), atol=1e-4, rtol=0)

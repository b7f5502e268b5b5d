"""The size of a gradient's tangent part, and the probes that estimate it."""

import pytest
import torch
from torch.testing import assert_close

from geobis import project_
from geobis.blocks.probes import PERIOD, probes
from geobis.kernels.matrices import Matrices
from geobis.manifolds import MANIFOLDS


def mean_outer(length, steps):
    drawn = torch.cat([probes(length, step, torch.zeros(1).double()) for step in steps])
    return drawn.T @ drawn / len(drawn)


@pytest.mark.parametrize("length", [1, 5, 16])
@pytest.mark.parametrize("step", [1, 9, 10**9])
def test_short_probes_are_exact(length, step):
    assert_close(mean_outer(length, [step]), torch.eye(length).double())


@pytest.mark.parametrize("length", [17, 100])
def test_long_probes_average_to_the_identity(length):
    error = mean_outer(length, range(9, 9 + PERIOD)) - torch.eye(length)
    assert error.abs().max() < 5 / (4 * PERIOD) ** 0.5


@pytest.mark.parametrize(
    ("name", "shape"),
    [
        ("orthogonal", (12, 12)),
        ("orthogonal", (60, 60)),
        ("orthogonal", (60, 7)),
        ("grassmann", (30, 20)),
        ("isospectral", (40, 90)),
        ("isospectral", (90, 12)),
        ("sphere", (9, 80)),
    ],
)
def test_noise_has_its_own_deviation_for_a_size(name, shape):
    manifold = MANIFOLDS[name]()
    points = Matrices.of(project_(5 * torch.randn(shape), name)[None])
    sizes = [
        manifold.gradient_sizes(points, Matrices.of(3 * torch.randn(1, *shape)), step)
        for step in range(1, 200)
    ]
    assert torch.cat(sizes).square().mean().sqrt() == pytest.approx(3, rel=0.03)


@pytest.mark.parametrize("step", [1, 9, 500])
def test_a_gradient_in_one_plane_is_not_missed(step):
    gradient = torch.zeros(1, 300, 300)
    gradient[0, 17, 201] = 1
    stacks = Matrices.of(torch.eye(300)[None]), Matrices.of(gradient)
    sizes = MANIFOLDS["orthogonal"]().tangent_sizes(*stacks, step)[0] * (2 * 299) ** 0.5
    assert sizes.nonzero().flatten().tolist() == [17, 201]
    assert_close(sizes[[17, 201]], torch.ones(2), atol=0.6, rtol=0)

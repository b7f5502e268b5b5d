"""A sign would make a full step out of anything, so a weight with no tangent gradient rests."""

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import geobis
from tests.support import after, normal_vector, random_point

CASES = [
    ((2, 9, 9), {}),
    ((2, 20, 4), {}),
    ((2, 14, 6), {"cell_size": 4}),
    ((2, 140, 140), {"design": "dense"}),
    ((2, 9, 3), {"manifold": "grassmann"}),
    ((2, 6, 9), {"manifold": "isospectral", "side": "both"}),
    ((2, 9, 6), {"manifold": "sphere"}),
    ((2, 9, 6), {"manifold": "fixed-norm"}),
    ((2, 9, 6), {"manifold": "fixed-norm", "cell_size": 3}),
]


@pytest.mark.usefixtures("each_backend")
@pytest.mark.parametrize("normal", [0, 1e-12, 1])
@pytest.mark.parametrize(("shape", "options"), CASES, ids=str)
def test_a_matrix_rests_while_its_neighbour_moves(shape, options, normal):
    manifold = options.get("manifold", "orthogonal")
    weight = nn.Parameter(random_point(manifold, shape, torch.float32))
    optimizer = geobis.Muon([weight], shape=shape, **options)
    for step in range(3):
        before, weight.grad = weight.detach().clone(), torch.randn(shape)
        if step:
            weight.grad[0] = normal * normal_vector(before, manifold, options.get("side"))[0]
        optimizer.step()
    assert_close(weight.detach()[0], before[0], atol=2e-7, rtol=0)
    assert weight.detach()[1].dist(before[1]) > 0.02 * before[1].norm()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("manifold", ["sphere", "fixed-norm", "orthogonal"])
def test_a_penalty_on_the_norm_moves_nothing(manifold, dtype):
    weight = nn.Parameter(random_point(manifold, (30, 8), torch.float32).to(dtype))
    optimizer, weight.grad = geobis.Muon([weight], manifold=manifold), torch.randn_like(weight)
    optimizer.step()
    before, weight.grad = weight.detach().clone(), 2 * weight.detach()
    optimizer.step()
    assert_close(weight.detach(), before, atol=2e-7, rtol=0)


def test_a_dense_gradient_in_a_few_rows_moves_them_as_a_sparse_one_does():
    start, gradient = geobis.project_(torch.randn(50_000, 16), "sphere"), torch.zeros(50_000, 16)
    gradient[:64] = torch.randn(64, 16)
    dense, sparse = (
        after(start, [each], geobis.Muon, manifold="sphere")
        for each in (gradient, gradient.to_sparse(1))
    )
    assert_close(dense, sparse)
    assert (dense - start).norm().item() == pytest.approx(0.04 * 8, rel=0.01)

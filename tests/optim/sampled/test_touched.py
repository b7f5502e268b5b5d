"""Plain SGD steps only those matrices of a stack that have a gradient."""

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import geobis
from geobis.kernels import matrices
from geobis.optim.sampled import step
from tests.support import after, orthogonality_error, orthonormal

COUNT = 20


def touching(shape, indices, dtype=torch.float64):
    gradient = torch.zeros(shape, dtype=dtype)
    gradient[indices] = torch.randn(len(indices), *shape[1:], dtype=dtype)
    return gradient


@pytest.fixture
def stepped(monkeypatch):
    """The number of matrices in each bucket that is stepped."""
    counts, original = [], step.sampled_step

    def counted(buckets, rule):
        counts.append(buckets[0].points.count)
        return original(buckets, rule)

    monkeypatch.setattr(step, "sampled_step", counted)
    return counts


@pytest.mark.parametrize(
    ("sides", "dtype", "options"),
    [
        ((5, 5), torch.float64, {}),
        ((3, 7), torch.float32, {}),
        ((7, 3), torch.float64, {"manifold": "grassmann", "maximize": True}),
        ((4, 4), torch.bfloat16, {}),
        ((4, 4), torch.complex128, {}),
        ((4, 4), torch.float64, {"radius": "start"}),
        ((4, 6), torch.float64, {"gain": True}),
        ((4, 6), torch.float32, {"manifold": "isospectral"}),
        ((3, 6), torch.float32, {"cell_size": 3}),
    ],
)
def test_it_ends_where_a_step_on_every_matrix_does(monkeypatch, stepped, sides, dtype, options):
    shape = COUNT, *sides
    start = orthonormal(*shape).to(dtype)
    if options.keys() & {"radius", "gain"}:
        start *= torch.rand(COUNT, 1, 1) + 1
    gradients = [touching(shape, each, dtype) for each in ([3, 19], [], [0, 3, 8], range(11))]
    # Neither sign may be overlooked, nor a matrix that starts with zeros.
    gradients[0][3] = -gradients[0][3].abs()
    gradients[0][19, 0] = 0
    cut = after(start, gradients, lr=0.1, shape=shape, **options)
    assert stepped == [2, COUNT, 3, COUNT]
    monkeypatch.setattr(matrices, "LEAST_STACK", COUNT + 1)
    assert_close(cut, after(start, gradients, lr=0.1, shape=shape, **options))


def test_like_stacks_are_each_cut_and_a_new_momentum_ends_that(stepped):
    shape = COUNT, 4, 4
    weights = [nn.Parameter(orthonormal(*shape)) for _ in range(2)]
    optimizer = geobis.SGD(weights, shape=shape)
    for weight, indices in zip(weights, ([1], [2, 5]), strict=True):
        weight.grad = touching(shape, indices)
    optimizer.step()
    optimizer.param_groups[0]["momentum"] = 0.9
    optimizer.step()
    assert stepped[:2] == [1, 2]
    assert sum(stepped[2:]) == 2 * COUNT


def test_a_matrix_that_rests_when_drift_is_due_is_still_corrected():
    shape = COUNT, 4, 4
    start = orthonormal(*shape)
    start[7] *= 1 + 1e-5
    end = after(start, [touching(shape, [0])] * 64, shape=shape)
    assert orthogonality_error(end) < 1e-8

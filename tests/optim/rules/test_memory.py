"""Adam's momentum, whose memory grows while the gradients are noise."""

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import geobis
from tests.support import after, orthonormal


@pytest.mark.parametrize("design", ["dense", "partition", "bernoulli"])
@pytest.mark.parametrize("scale", [1, 1e-20, 1e20])
def test_each_matrix_of_a_batch_slows_down_for_its_own_noise(design, scale):
    weight = nn.Parameter(orthonormal(3, 12, 12).float())
    optimizer = geobis.Adam([weight], 1e-5, design=design, shape=weight.shape)
    steady = torch.randn(12, 12)
    for _ in range(200):
        weight.grad = scale * torch.stack([steady, torch.randn(12, 12), 0 * steady])
        optimizer.step()
    assert_close(optimizer.state[weight]["pace"], torch.tensor([1, 0.1, 1]), atol=0.06, rtol=0)


def test_a_problem_with_no_noise_converges_as_soon_as_with_the_usual_momentum():
    noise = torch.randn(16, 16).double() / 4
    target = ((noise - noise.T) / 2).matrix_exp()

    def steps(lr, memory):
        weight = nn.Parameter(torch.eye(16).double())
        optimizer = geobis.Adam([weight], lr, memory=memory)
        for step in range(2000):
            weight.grad = weight.detach() - target
            if weight.grad.norm() < 1e-4:
                return step
            optimizer.step()
        raise AssertionError("It never converged.")

    for lr in (3e-3, 3e-2, 0.1):
        assert steps(lr, 0.99) <= 1.2 * steps(lr, 0)


@pytest.mark.parametrize("manifold", ["sphere", "euclidean"])
def test_rows_and_free_weights_keep_the_usual_momentum(manifold):
    start, gradients = orthonormal(4, 9), torch.randn(40, 4, 9).double()
    ends = [after(start, gradients, geobis.Adam, manifold=manifold, memory=m) for m in (0, 0.99)]
    assert torch.equal(*ends)


@pytest.mark.parametrize("memory", [1, -0.1, None, "long"])
def test_a_memory_out_of_range_is_refused(memory):
    with pytest.raises(ValueError, match=r"memory=.*\[0, 1\)"):
        geobis.Adam([nn.Parameter(torch.eye(3))], memory=memory)


@pytest.mark.parametrize("second_decay", [0.5, 0.9, 0.95, 0.999])
def test_dead_rows_come_to_rest_whatever_the_second_decay(second_decay):
    def farthest(memory):
        torch.manual_seed(0)
        weight, moves = nn.Parameter(torch.eye(24)), []
        optimizer = geobis.Adam(
            [weight], betas=(min(0.9, second_decay), second_decay), memory=memory
        )
        for step in range(500):
            weight.grad = torch.randn(24, 24)
            weight.grad[:4] *= step < 100
            before = weight.detach().clone()
            optimizer.step()
            moves.append((weight.detach() - before).norm(dim=1).max())
        return max(moves[100:])

    assert farthest(0.99) < 1.5 * farthest(0)


def test_the_automatic_memory_depends_on_the_manifold_and_is_saved():
    groups = [
        {"params": [nn.Parameter(torch.eye(4, 3))], "manifold": manifold}
        for manifold in ("orthogonal", "grassmann", "isospectral")
    ]
    saved = geobis.Adam(groups).state_dict()["param_groups"]
    assert [group["memory"] for group in saved] == [0.99, 0.99, 0]
    assert "memory" not in groups[0]

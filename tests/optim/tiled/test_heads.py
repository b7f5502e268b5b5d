"""Muon's step on a Euclidean group with `whiten=True`."""

import math

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import geobis
from geobis.optim.planning import signs
from tests import oracle
from tests.optim.stored.test_checkpoints import saved_and_loaded
from tests.support import assert_identical

BETAS = 0.6, 0.99


def head(start, **options):
    weight = nn.Parameter(start.clone())
    group = {"params": [weight], "manifold": "euclidean", "whiten": True, "lr": 0.01}
    return weight, geobis.Muon([group], betas=BETAS, **options)


def trained(weight, optimizer, gradients):
    for weight.grad in gradients:
        optimizer.step()
    return weight.detach()


@pytest.mark.parametrize("options", [{}, {"weight_decay": 0.5}, {"maximize": True}], ids=str)
def test_it_follows_the_formula(options):
    start, gradients = torch.randn(30, 12).double(), torch.randn(15, 30, 12).double()
    gradients *= torch.logspace(0, -3, 30)[:, None] * torch.logspace(0, -1, 12)
    ours = trained(*head(start, **options), -gradients if "maximize" in options else gradients)
    decay = options.get("weight_decay", 0)
    assert_close(ours, oracle.run_whitened_head(start, gradients, 0.01, BETAS, decay))


@pytest.mark.parametrize("width", [32, 45])
def test_a_strong_direction_of_the_stream_no_longer_takes_the_step(monkeypatch, width):
    # The wider one has two tiles, of which the second is ragged.
    monkeypatch.setattr(signs.tile_side, "__defaults__", (32,))
    strong = torch.ones(width) / width**0.5
    gradients = torch.randn(60, 200, width) + 30 * torch.randn(60, 200, 1) * strong
    weight, optimizer = head(torch.zeros(200, width))
    before = trained(weight, optimizer, gradients[:-1]).clone()
    moved = trained(weight, optimizer, gradients[-1:]) - before
    assert (gradients[-1] @ strong).norm() > 0.95 * gradients[-1].norm()
    assert (moved @ strong).norm() < 0.6 * moved.norm()
    assert 0.5 < moved.square().mean().sqrt() / 0.01 < 1


@pytest.mark.parametrize("size", [0, 1e-30, 1e-12, 1e25])
def test_a_gradient_of_any_size_takes_a_bounded_step_and_unused_rows_stay(size):
    start, gradients = torch.randn(9, 8), size * torch.randn(5, 9, 8)
    gradients[:, 2] = 0
    weight, optimizer = head(start)
    assert (trained(weight, optimizer, gradients) - start).abs().max() < 0.3
    assert torch.equal(weight[2], start[2])
    assert all(each.isfinite().all() for each in optimizer.state[weight].values())


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_it_resumes_to_the_bit_and_resets(dtype):
    gradients = torch.randn(9, 20, 8).to(dtype)
    weight, optimizer = original = head(torch.randn(20, 8).to(dtype))
    resumed = head(trained(*original, gradients[:4]))
    resumed[1].load_state_dict(saved_and_loaded(optimizer.state_dict()))
    assert_identical(trained(*resumed, gradients[4:]), trained(*original, gradients[4:]))
    optimizer.reset(weight, [3])
    assert optimizer.state[weight]["exp_avg"].any(1).tolist() == [row != 3 for row in range(20)]
    optimizer.reset(weight)
    optimizer.state[weight].pop("master", None)
    assert_identical(trained(*head(weight.detach()), gradients), trained(*original, gradients))


def test_switching_it_in_a_run_starts_the_moments_anew():
    gradients = torch.randn(6, 20, 8)
    weight, optimizer = head(torch.randn(20, 8))
    twin = nn.Parameter(trained(weight, optimizer, gradients).clone())
    optimizer.param_groups[0]["whiten"] = False
    adamw = torch.optim.AdamW([twin], 0.01, BETAS, weight_decay=0)
    assert_close(trained(weight, optimizer, gradients), trained(twin, adamw, gradients))


def test_a_sparse_gradient_steps_as_a_dense_one():
    start, gradients = torch.randn(9, 8), torch.randn(3, 9, 8) * (torch.rand(3, 9, 1) < 0.5)
    sparse = [each.to_sparse(1) for each in gradients]
    assert_close(trained(*head(start), sparse), trained(*head(start), gradients))


def test_a_vocabulary_of_50_000_keeps_half_of_adamws_state():
    weight, optimizer = head(torch.zeros(50_000, 64))
    assert trained(weight, optimizer, [torch.randn(50_000, 64)]).any(1).all()
    held = sum(math.prod(each.shape) for each in optimizer.state[weight].values())
    assert held < 1.02 * weight.numel()


@pytest.mark.parametrize(
    ("start", "manifold"), [(torch.ones(3), "euclidean"), (torch.eye(3), "orthogonal")]
)
def test_what_is_no_free_matrix_is_refused(start, manifold):
    _, optimizer = head(torch.eye(3))
    with pytest.raises(ValueError, match=r"whiten is for a Euclidean group.*matrices"):
        optimizer.add_param_group({"params": [start], "manifold": manifold, "whiten": True})
    assert len(optimizer.param_groups) == 1

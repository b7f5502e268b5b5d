import copy
import math

import pytest
import torch
from torch import nn

import geobis
from geobis.optim.guard import MOST_SKIPS
from tests.covering import pairs
from tests.kernels.launches import as_on_a_gpu, captured
from tests.support import (
    DESIGNS,
    RETRACTIONS,
    after,
    assert_identical,
    build,
    fit_for,
    loss_at,
    orthogonality_error,
    orthonormal,
    train,
)


@pairs(
    fault=[
        ("wide.weight", math.nan),
        ("head.bias", math.inf),
        ("square.weight", -math.inf),
        ("tall.weight", 3e38),
    ],
    optimizer=[geobis.SGD, geobis.Adam, geobis.Muon],
    dtype=[torch.float32, torch.bfloat16],
    design=DESIGNS,
)
def test_a_bad_step_is_skipped_whole_and_named(design, optimizer, dtype, fault):
    (culprit, bad), design = fault, fit_for(optimizer, design)
    model, stepper = build(optimizer, dtype, design=design)
    for _ in ("with no state yet", "and with state"):
        before = copy.deepcopy([model.state_dict(), stepper.state_dict()])
        loss_at(model, 0).backward()
        model.get_parameter(culprit).grad.view(-1)[-1] = bad
        with pytest.warns(RuntimeWarning, match=f"gradient of {culprit} is"):
            stepper.step()
        assert_identical([model.state_dict(), stepper.state_dict()], before)
        train(model, stepper, [0])


@pytest.mark.parametrize("sparse", [False, True])
def test_a_bad_sparse_or_complex_gradient_is_found(sparse):
    weight = nn.Parameter(torch.eye(3, dtype=torch.float32 if sparse else torch.complex64))
    optimizer = geobis.Adam([weight], manifold="sphere" if sparse else "orthogonal")
    weight.grad = (
        (weight.detach() * math.nan).to_sparse(1)
        if sparse
        else torch.full_like(weight, complex(0, math.inf))
    )
    with pytest.warns(RuntimeWarning, match="parameter 0 of group 0"):
        optimizer.step()
    assert not optimizer.state


@pytest.mark.filterwarnings("error:geobis skipped", "ignore:Drawing")
@pairs(
    extreme=[(0, 1e-3), (1e-20, 1e-3), (1e20, 1e-3), (1, 10), (1e20, 1e6)],
    optimizer=[geobis.SGD, geobis.Adam, geobis.Muon],
    design=DESIGNS,
)
def test_extreme_steps_stay_on_the_manifold(design, optimizer, extreme):
    (size, lr), design = extreme, fit_for(optimizer, design)
    model, stepper = build(optimizer, design=design, lr=lr)
    for _ in range(40 if design == "dense" else 8):
        for parameter in model.parameters():
            parameter.grad = size * torch.randn_like(parameter)
        stepper.step()
    assert (
        max(orthogonality_error(layer.weight) for layer in (model.square, model.tall, model.wide))
        < 5e-6
    )
    values = [value for state in stepper.state.values() for value in state.values()]
    assert all(torch.as_tensor(value).isfinite().all() for value in [*values, *model.parameters()])


@pairs(lr=[1e-3, 0.05, 1, 1e3], retraction=RETRACTIONS, shape=[(140, 140), (60, 20)])
def test_long_dense_steps_of_low_rank_keep_orthogonality(shape, retraction, lr):
    gradients = torch.randn(8, shape[0], 1) @ torch.randn(8, 1, shape[1])
    end = after(
        orthonormal(*shape).float(), gradients, lr=lr, design="dense", retraction=retraction
    )
    assert orthogonality_error(end) < 1e-5


@pytest.mark.parametrize("design", ["dense", "partition"])
@pytest.mark.parametrize("shape", [(20, 20), (30, 8)])
def test_a_large_normal_gradient_does_not_grow_the_error(shape, design):
    weight = nn.Parameter(orthonormal(*shape).float())
    optimizer = geobis.SGD([weight], lr=0.1, design=design)
    for _ in range(60):
        weight.grad = 20 * weight.detach() + 0.1 * torch.randn(shape)
        optimizer.step()
    assert orthogonality_error(weight) < 5e-6


@pytest.mark.parametrize("design", DESIGNS)
def test_drift_is_corrected(design):
    start = orthonormal(6, 6).float() * (1 + 3e-5)
    assert (
        orthogonality_error(after(start, torch.randn(64, 6, 6), geobis.Adam, design=design)) < 1e-6
    )


@pytest.mark.parametrize("design", DESIGNS)
def test_weight_decay_spares_constrained_weights_and_no_gradient_changes(design):
    runs = build(design=design, weight_decay=0.5), build(design=design)
    for model, optimizer in runs:
        loss_at(model, 0).backward()
        gradients = [parameter.grad.clone() for parameter in model.parameters()]
        optimizer.step()
        assert_identical([parameter.grad for parameter in model.parameters()], gradients)
    assert torch.equal(runs[0][0].tall.weight, runs[1][0].tall.weight)
    assert runs[0][0].head.weight.norm() < runs[1][0].head.weight.norm()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("design", DESIGNS)
def test_a_rate_of_zero_creates_state_and_moves_nothing(design, dtype):
    model, optimizer = build(dtype=dtype, design=design, retraction="qr", lr=0.0)
    before = copy.deepcopy(model)
    for parameter in model.parameters():
        parameter.grad = torch.zeros_like(parameter)
    optimizer.step()
    assert_identical(model, before)
    assert len(optimizer.state) == 8


@pytest.mark.filterwarnings("ignore:geobis skipped")
@pytest.mark.parametrize("way", ["on the host", "on a device", "in a graph"])
def test_a_run_that_skips_every_step_ends(monkeypatch, way):
    if way != "on the host":
        as_on_a_gpu(monkeypatch)
    model, optimizer = build(design="partition")
    train(model, optimizer, [0])
    step = captured(optimizer).replay if way == "in a graph" else optimizer.step

    def run(value, steps):
        model.head.bias.grad.fill_(value)
        for _ in range(steps):
            step()

    # One good step shows that the run is alive.
    for value, steps in [(math.nan, MOST_SKIPS - 1), (1.0, 1), (math.nan, MOST_SKIPS - 1)]:
        run(value, steps)
    with pytest.raises(RuntimeError, match=f"skipped {MOST_SKIPS} steps in a row"):
        run(math.nan, 2)

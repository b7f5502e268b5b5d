"""A weight that is rewritten by a route that PyTorch does not record is mended or refused."""

import pytest
import torch
from torch import nn

import geobis
from geobis.manifolds import MANIFOLDS
from geobis.optim.writes import AUDIT_INTERVAL
from tests.kernels.launches import as_on_a_gpu
from tests.support import NEEDED, random_point


def running(name, shape, steps, optimizer=geobis.Adam, dtype=torch.float32, **options):
    options |= NEEDED.get(name, {})
    weight = nn.Parameter(random_point(name, shape, torch.float32).to(dtype))
    stepper = optimizer([weight], lr=1e-3, manifold=name, **options)
    weight.grad = torch.randn_like(weight)
    for _ in range(steps):
        stepper.step()
    return weight, stepper


def assert_mended_or_refused(weight, stepper, name, steps, **options):
    try:
        for _ in range(steps):
            stepper.step()
    except ValueError:
        # It stays refused, and by name.
        with pytest.raises(ValueError, match="parameter 0 of group 0 is not on manifold"):
            stepper.step()
    else:
        assert geobis.constraint_error(weight, name, **NEEDED.get(name, {}), **options) < 0.02


@pytest.mark.parametrize("name", sorted(MANIFOLDS.keys() - {"isospectral", "fixed-norm"}))
def test_before_the_first_step_it_is_refused_at_once(name):
    weight, stepper = running(name, (6, 6 if MANIFOLDS[name].square else 4), 0)
    before = weight.data.normal_().clone()
    with pytest.raises(ValueError, match="is not on manifold"):
        stepper.step()
    assert weight.equal(before)
    assert not stepper.state


@pytest.mark.parametrize("name", sorted(MANIFOLDS.keys() - {"fixed-norm"}))
def test_in_a_run_it_lasts_no_longer_than_an_interval(name):
    weight, stepper = running(name, (6, 6 if MANIFOLDS[name].square else 4), 3)
    weight.detach().numpy()[:] = torch.randn_like(weight)
    assert_mended_or_refused(weight, stepper, name, AUDIT_INTERVAL)


@pytest.mark.parametrize("optimizer", [geobis.SGD, geobis.Muon])
@pytest.mark.parametrize("shape", [(150, 150), (100, 200)])
def test_one_entry_of_a_large_matrix_is_found(shape, optimizer):
    weight, stepper = running("orthogonal", shape, 3, optimizer)
    weight.data[5, 7] += 1
    with pytest.raises(ValueError, match="is not on manifold"):
        [stepper.step() for _ in range(AUDIT_INTERVAL)]


def test_a_rotation_that_has_become_a_reflection_is_found():
    weight, stepper = running("rotation", (6, 6), 3)
    weight.data[0].neg_()
    with pytest.raises(ValueError, match="determinant"):
        [stepper.step() for _ in range(AUDIT_INTERVAL)]


def test_a_row_that_no_gradient_touches_is_found():
    weight, stepper = running("sphere", (2500, 64), 1)
    weight.grad = torch.zeros(2500, 64).index_fill_(0, torch.tensor([7]), 1).to_sparse(1)
    weight.data[1234] *= 3
    with pytest.raises(ValueError, match="is not on manifold"):
        [stepper.step() for _ in range(3 * AUDIT_INTERVAL)]


def test_on_a_gpu_a_master_takes_the_write_and_is_then_refused(monkeypatch):
    as_on_a_gpu(monkeypatch)
    weight, stepper = running("orthogonal", (8, 8), 3, dtype=torch.bfloat16, design="partition")
    weight.data.normal_()
    with pytest.raises(ValueError, match="is not on manifold"):
        [stepper.step() for _ in range(AUDIT_INTERVAL)]


def test_a_write_that_stays_on_the_manifold_is_taken():
    weight, stepper = running("orthogonal", (100, 100), 3)
    weight.data.copy_(random_point("orthogonal", (100, 100), torch.float32))
    for _ in range(2 * AUDIT_INTERVAL):
        stepper.step()
    assert geobis.constraint_error(weight) < 1e-5

"""`LBFGS` claims convergence only at an optimum: on a boundary too, and at any scale."""

import numpy as np
import pytest
import scipy.optimize
import torch
from scipy.optimize import linear_sum_assignment
from torch import nn
from torch.testing import assert_close

import geobis
from geobis.manifolds import MANIFOLDS
from tests.solvers.test_lbfgs import closure_of, noise, solve
from tests.support import NEEDED, after, random_point

CONVERGED = ("tolerance_grad", "tolerance_change")


@pytest.mark.parametrize("name", sorted(MANIFOLDS.keys() - {"fixed-norm"}))
@pytest.mark.parametrize("scale", [1e-9, 1e-30, 1e9])
def test_the_answer_does_not_depend_on_the_scale_of_the_loss(name, scale):
    options = NEEDED.get(name, {})
    start = random_point(name, (4, 4 if MANIFOLDS[name].square else 3), torch.float64)
    target = after(start, [noise(*start.shape) / 10], lr=1.0, manifold=name, **options)
    if name == "grassmann":
        found, _ = solve(lambda x: -scale * (target.T @ x).square().sum(), start, name)
        found, target = found @ found.T, target @ target.T
    else:
        found, _ = solve(lambda x: scale * (x - target).square().sum(), start, name, **options)
    assert_close(found, target, atol=2e-5, rtol=0)


STARTS_AND_TARGETS = {
    "simplex": (torch.eye(3)[0], torch.ones(3) / 3),
    "doubly-stochastic": (torch.eye(4), 0.7 * torch.eye(4) + 0.3 * torch.eye(4).roll(1, 0)),
    "poincare": (torch.tensor([1 - 1e-12, 0.0], dtype=torch.float64), torch.tensor([0.2, 0.3])),
    "spd": (torch.tensor([1e-15, 1.0]).diag(), torch.eye(2)),
}


@pytest.mark.parametrize("name", [name for name, each in MANIFOLDS.items() if each.has_boundary])
@pytest.mark.parametrize("with_others", [False, True])
def test_it_leaves_a_boundary_that_is_not_optimal(name, with_others):
    start, target = (each.double() for each in STARTS_AND_TARGETS[name])
    weight, other = nn.Parameter(start.clone()), nn.Parameter(torch.zeros(2).double())
    groups = [{"params": [weight], "manifold": name}, {"params": [other], "manifold": "euclidean"}]
    optimizer = geobis.LBFGS(groups)
    # A steep start in another parameter hides that this one never moved.
    optimizer.step(
        closure_of(
            lambda x, y: (x - target).square().sum() + with_others * (y - 1).square().sum(),
            weight,
            other,
        )
    )
    assert optimizer.result.loss < 1e-8
    assert_close(weight.detach(), target, atol=1e-4, rtol=0)


def test_least_squares_on_the_simplex_end_at_scipys_optimum_from_every_vertex():
    matrix, target = noise(12, 8), noise(12)
    constraint = {"type": "eq", "fun": lambda x: x.sum() - 1}
    expected = scipy.optimize.minimize(
        lambda x: ((matrix.numpy() @ x - target.numpy()) ** 2).sum(),
        np.ones(8) / 8,
        bounds=[(0, 1)] * 8,
        constraints=constraint,
        tol=1e-14,
    ).fun
    for vertex in torch.eye(8).double():
        _, result = solve(lambda x: (matrix @ x - target).square().sum(), vertex, "simplex")
        assert result.loss == pytest.approx(expected, abs=1e-7)
        assert result.reason in CONVERGED


@pytest.mark.parametrize("start", [torch.eye(12), torch.ones(12, 12) / 12])
def test_an_assignment_ends_at_scipys_optimum(start):
    costs = torch.rand(12, 12).double()
    _, result = solve(lambda x: (costs * x).sum(), start.double(), "doubly-stochastic")
    assert result.loss == pytest.approx(costs[linear_sum_assignment(costs)].sum().item(), abs=1e-5)


def test_an_optimal_vertex_is_kept():
    found, result = solve(
        lambda x: x @ torch.arange(3.0).double(), torch.eye(3)[0].double(), "simplex"
    )
    assert_close(found, torch.eye(3)[0].double())
    assert result.reason == "tolerance_grad"


def test_a_group_with_a_rate_of_zero_rests():
    held, free = (nn.Parameter(noise(3)) for _ in "12")
    before = held.detach().clone()
    optimizer = geobis.LBFGS(
        [{"params": [held], "lr": 0}, {"params": [free]}], manifold="euclidean"
    )
    closure = closure_of(lambda x, y: (x - y).square().sum() + x.sum() ** 2, held, free)
    optimizer.step(closure)
    assert held.equal(before)
    assert_close(free.detach(), before)
    optimizer.param_groups[1]["lr"] = 0
    free.data.zero_()
    optimizer.step(closure)
    assert not free.any()


@pytest.mark.parametrize(
    ("answer", "stops"),
    [(12, False), ("done", False), (np.True_, True), (torch.tensor(True), True)],
)
def test_only_a_true_flag_from_the_callback_stops_it(answer, stops):
    _, result = solve(lambda x: x.pow(4).sum(), noise(3), "euclidean", callback=lambda _: answer)
    assert (result.reason == "callback") == stops


@pytest.mark.parametrize(
    ("group", "outcome", "message"),
    [
        ({"lr": 0.1}, UserWarning, "ignores the group's lr"),
        ({"design": "partition"}, UserWarning, "ignores the group's design"),
        ({"momentum": 0.9}, UserWarning, "has no momentum"),
        ({"side": "output"}, ValueError, "side is for"),
        ({"manifold": "fixed-norm", "grow_to": 1.0}, ValueError, "grow_to is for Muon"),
    ],
)
@pytest.mark.filterwarnings("error")
def test_no_key_is_ignored_in_silence(group, outcome, message):
    with pytest.raises(outcome, match=message):
        geobis.LBFGS([{"params": [nn.Parameter(torch.eye(3))], **group}])


def test_an_orbit_whose_tangents_would_dwarf_it_is_refused_at_once():
    weight = nn.Parameter(torch.randn(4, 30_000))
    with pytest.raises(ValueError, match="30000×30000 arrays"):
        geobis.LBFGS([weight], manifold="isospectral")
    geobis.LBFGS([weight], manifold="isospectral", side="output")

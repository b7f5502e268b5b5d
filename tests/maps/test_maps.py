"""Distances and maps against geoopt, and against the textbook at sixty digits."""

import math
from functools import partial

import geoopt
import mpmath
import pytest
import torch
from torch.autograd import gradcheck
from torch.testing import assert_close

from geobis import Adam, constraint_error, distance, expmap, logmap, project_

PEERS = [
    ("sphere", {}, geoopt.Sphere()),
    ("poincare", {}, geoopt.PoincareBall(torch.tensor(1.0).double())),
    ("poincare", {"curvature": 0.3}, geoopt.PoincareBall(torch.tensor(0.3).double())),
    ("lorentz", {}, geoopt.Lorentz()),
    ("lorentz", {"curvature": 4}, geoopt.Lorentz(0.25)),
    ("spd", {}, geoopt.SymmetricPositiveDefinite()),
]
CASES = [case[:2] for case in PEERS]


def points(manifold, options, *batch):
    noise = torch.randn(*batch, 3, 3, dtype=torch.float64) / 4
    if manifold == "spd":
        return noise @ noise.mT + torch.eye(3) / 4
    return project_(noise, manifold, noise.shape, **options)


@pytest.mark.parametrize(("manifold", "options", "peer"), PEERS)
def test_they_are_geoopts_and_broadcast(manifold, options, peer):
    x, y = points(manifold, options), points(manifold, options, 4)
    both, near = (x.expand_as(y), y), {"atol": 1e-5, "rtol": 1e-5}
    assert_close(distance(x, y, manifold, **options), peer.dist(*both), **near)
    tangent = logmap(x, y, manifold, **options)
    assert_close(tangent, peer.logmap(*both), **near)
    assert_close(expmap(x, tangent / 3, manifold, **options), peer.expmap(x, tangent / 3), **near)
    assert_close(expmap(x, tangent, manifold, **options), y, atol=1e-12, rtol=0)


@pytest.mark.parametrize(("manifold", "options"), CASES)
def test_gradients_are_right_even_where_the_points_meet(manifold, options):
    x, y = (points(manifold, options).requires_grad_() for _ in "xy")
    same, still = x.detach().clone().requires_grad_(), torch.zeros_like(x, requires_grad=True)
    cases = [(distance, y), (logmap, y), (expmap, y / 4), (logmap, same), (expmap, still)]
    for function, other in cases:
        assert gradcheck(lambda a, b, f=function: f(a, b, manifold, **options), (x, other))
    (apart := distance(x, same, manifold, **options)).sum().backward()
    assert not torch.cat([apart.flatten(), x.grad.flatten(), same.grad.flatten()]).any()


def textbook(manifold, x, y):
    def dot(left, right):
        return mpmath.fdot(left, right)

    with mpmath.workdps(60):
        x, y = ([mpmath.mpf(entry) for entry in each.tolist()] for each in (x, y))
        if manifold == "sphere":
            return float(mpmath.acos(dot(x, y) / mpmath.sqrt(dot(x, x) * dot(y, y))))
        if manifold == "lorentz":
            x, y = x[1:], y[1:]
            return float(mpmath.acosh(mpmath.sqrt((1 + dot(x, x)) * (1 + dot(y, y))) - dot(x, y)))
        squares = dot(x, x) - 2 * dot(x, y) + dot(y, y)
        return float(mpmath.acosh(1 + 2 * squares / (1 - dot(x, x)) / (1 - dot(y, y))))


@pytest.mark.parametrize("gap", [1e-6, 1e-3, 1.0, -2.0])
@pytest.mark.parametrize(
    ("manifold", "size"), [("sphere", 1), ("poincare", 0.5), ("poincare", 9), ("lorentz", 1e6)]
)
def test_float32_keeps_its_digits_up_close_and_at_the_rim(manifold, size, gap):
    x = torch.nn.functional.normalize(torch.randn(5), dim=0) * size
    y = x + gap * (x + size * 1e-3 * torch.randn(5))
    x, y = (project_(each, manifold).requires_grad_() for each in (x, y))
    found, tangent = distance(x, y, manifold), logmap(x, y, manifold)
    assert found.item() == pytest.approx(textbook(manifold, x, y), rel=1e-6)
    arrived = expmap(x, tangent.clamp(-9, 9), manifold)
    assert constraint_error(arrived, manifold) < 1e-6
    slopes = torch.autograd.grad(found + tangent.sum() + arrived.sum(), (x, y))
    assert torch.cat(slopes).isfinite().all()


def test_positive_definite_matrices_with_a_condition_number_of_1e8():
    basis, logarithms = project_(torch.randn(9, 9).double()), torch.linspace(-9.2, 9.2, 9).double()
    x, y = (basis * (sign * logarithms).exp() @ basis.T for sign in (1, -1))
    assert_close(distance(x, y, "spd"), 2 * logarithms.norm())
    expected = basis * (-2 * logarithms * logarithms.exp()) @ basis.T
    assert logmap(x, y, "spd").dist(expected) < 1e-6 * expected.norm()


def test_the_way_back_from_far_out_on_the_hyperboloid():
    origin, far = project_(torch.tensor([[0, 0, 0], [0, 3e5, 4e5]]).double(), "lorentz")
    assert (
        distance(expmap(far, logmap(far, origin, "lorentz"), "lorentz"), origin, "lorentz") < 1e-3
    )


def test_a_point_outside_the_ball_gives_no_plausible_number():
    for function in (distance, expmap, logmap):
        assert function(torch.ones(2), torch.zeros(2), "poincare").isnan().all()


def test_spheres_may_be_complex_scaled_or_in_columns():
    x, y = project_(torch.randn(2, 4, 3, dtype=torch.complex128), "sphere", (2, 4, 3))
    angles = (x.conj() * y).sum(1).real.acos()
    options = {"radius": 3, "dim": 0}
    assert_close(distance(3 * x.T, 3 * y.T, "sphere", **options), 3 * angles)
    tangent = logmap(3 * x.T, 3 * y.T, "sphere", **options)
    assert_close(tangent.norm(dim=0), 3 * angles)
    assert_close(expmap(3 * x.T, tangent, "sphere", **options), 3 * y.T)


@pytest.mark.parametrize(
    ("other", "manifold", "options", "message"),
    [
        (torch.eye(3), "orthogonal", {}, "no such map"),
        (torch.eye(3), "sphere", {"curvature": 2}, "curvature does not fit"),
        (torch.eye(3), "poincare", {"curvature": -2}, "curvature=-2"),
        (torch.ones(3, 1), "sphere", {}, "one length"),
        (torch.eye(3), "sphere", {"dim": 2}, "dim=2"),
        (torch.ones(3), "spd", {}, "square matrices"),
        (-torch.eye(3), "spd", {}, "y is not positive definite"),
        (torch.ones(3, 3).triu(), "spd", {}, "y is not positive definite. It must be symmetric"),
        (torch.zeros(3), "sphere", {}, "y is zero"),
        (-torch.eye(3), "lorentz", {}, "y has a negative time"),
        ([1, 0, 0], "sphere", {}, "must be tensors"),
    ],
)
def test_bad_input_is_named(other, manifold, options, message):
    with pytest.raises(ValueError, match=message):
        distance(
            torch.eye(3)[[0] * 3] if manifold == "lorentz" else torch.eye(3),
            other,
            manifold,
            **options,
        )


@pytest.mark.parametrize("start", [1, 40, 300])
def test_points_far_out_on_an_axis_keep_their_distance(start):
    radii = torch.tensor([start, start + 1], dtype=torch.float64)
    x, y = torch.stack([radii.cosh(), 0 * radii, radii.sinh()], 1)
    assert distance(x, y, "lorentz").item() == pytest.approx(1, rel=1e-12)
    assert_close(tangent := logmap(x, y, "lorentz"), x.flip(0))
    assert_close(expmap(x, tangent, "lorentz"), y)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_singular_covariances_are_refused_as_the_optimizers_refuse_them(dtype):
    signals = torch.randn(100, 8, 200, dtype=dtype)
    signals -= signals.mean(1, keepdim=True)
    identity = torch.eye(8, dtype=dtype)
    for covariance in signals @ signals.mT:
        for action in (
            partial(distance, identity, covariance, "spd"),
            partial(torch.vmap(partial(logmap, manifold="spd")), covariance[None], identity[None]),
            partial(Adam, [covariance], manifold="spd"),
        ):
            with pytest.raises(ValueError, match="singular") as caught:
                action()
            assert ("float64" in str(caught.value)) == (dtype == torch.float32)


def test_channels_may_have_units_of_their_own():
    x, y = points("spd", {}), points("spd", {})
    units = torch.tensor([1e-13, 1e-11, 1e-9]).double()
    scaled = [(each * units * units[:, None]).float() for each in (x, y)]
    assert_close(distance(*scaled, "spd"), distance(x, y, "spd").float())
    assert_close(distance(x, 1e-200 * x, "spd").item(), 200 * math.log(10) * 3**0.5)


def test_antipodes_have_a_distance_and_no_logarithm():
    x = project_(torch.randn(5), "sphere")
    assert distance(x, -x, "sphere").item() == pytest.approx(math.pi)
    with pytest.raises(ValueError, match="antipodes"):
        logmap(x, -x, "sphere")
    x = project_(x.double(), "sphere")
    tangent = logmap(x, 1e-13 * torch.randn(5) - x, "sphere")
    assert_close(torch.stack([tangent @ x, tangent.norm()]), x.new_tensor([0, math.pi]))

"""The maps' higher derivatives, against finite differences and closed forms."""

from functools import partial

import pytest
import torch
from torch import func
from torch.autograd import gradcheck, gradgradcheck
from torch.autograd.functional import hessian
from torch.testing import assert_close

from geobis import distance, expmap, logmap, mean, project_
from tests.support import random_point

MANIFOLDS = ["sphere", "poincare", "lorentz", "spd", "simplex", "rotation", "grassmann"]
pytestmark = pytest.mark.filterwarnings("ignore:There is a performance drop")


def pair(manifold, kind):
    """For matrices, a multiple has nothing but repeated eigenvalues."""
    noise = torch.randn(2, 3, 3, dtype=torch.float64) / 4
    if manifold == "spd":
        x, y = noise @ noise.mT + torch.eye(3) / 4
        return x, {"apart": y, "meeting": x.clone(), "special": 2 * x}[kind]
    if manifold in ("rotation", "grassmann", "simplex"):
        shape = {"rotation": (4, 4), "grassmann": (4, 2), "simplex": (4,)}[manifold]
        x = random_point(manifold, shape, torch.float64)
        lengths = {"apart": 0.1, "meeting": 0, "special": 0.2 if manifold == "simplex" else 0.7}
        y = expmap(x, lengths[kind] * torch.randn_like(x), manifold)
        return x, x.clone() if kind == "meeting" else y
    x, y = project_(noise[:, 0], manifold)
    if kind == "special":
        return (x, project_(y / 2 - x, "sphere")) if manifold == "sphere" else (centre(manifold), y)
    return x, y if kind == "apart" else x.clone()


def centre(manifold):
    return project_(torch.zeros(3, dtype=torch.float64), manifold)


def squared_distance(x, y, manifold):
    return distance(x, y, manifold) ** 2


@pytest.mark.parametrize(
    ("function", "kind"),
    [
        (squared_distance, "meeting"),
        (squared_distance, "special"),
        (logmap, "apart"),
        (logmap, "meeting"),
        (expmap, "meeting"),
        (expmap, "special"),
    ],
)
@pytest.mark.parametrize("manifold", MANIFOLDS)
def test_second_derivatives_and_transforms(manifold, function, kind):
    x, y = pair(manifold, kind)
    y = logmap(x, y, manifold) if function is expmap else y
    function, weights = partial(function, manifold=manifold), torch.rand_like(x)
    inputs = x.requires_grad_(), y.requires_grad_()
    assert gradcheck(function, inputs, check_forward_ad=True, fast_mode=True)
    assert gradgradcheck(function, inputs, fast_mode=True)

    def loss(y):
        return (function(x.detach(), y) * weights).sum()

    both = torch.stack([y, 1.00001 * y]).detach()
    assert_close(func.vmap(function, (None, 0))(x, both), function(x, both))
    assert_close(func.vmap(func.grad(loss))(both)[0], torch.autograd.grad(loss(y), y)[0])
    expected = hessian(loss, y)
    assert_close(func.hessian(loss)(both[0]), expected)
    assert_close(func.jacrev(func.jacrev(loss))(both[0]), expected)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_the_hessian_of_a_squared_distance_is_twice_the_metric(dtype):
    origin = torch.zeros(3, dtype=dtype)
    loss = partial(squared_distance, origin, manifold="poincare")
    for found in (hessian(loss, origin), func.hessian(loss)(origin)):
        assert_close(found, 8 * torch.eye(3, dtype=dtype))


def test_the_logarithms_derivatives_along_a_ray():
    # The trace of log(tX) is 2·log t and a constant.
    t = torch.ones((), dtype=torch.float64, requires_grad=True)
    matrix = torch.tensor([[1e-3, 0], [0, 1e3]], dtype=torch.float64)
    value = logmap(torch.eye(2).double(), t * matrix, "spd").trace()
    for expected in (2, -2, 4):
        (value,) = torch.autograd.grad(value, t, create_graph=True)
        assert value.item() == pytest.approx(expected, rel=1e-9)


@pytest.mark.parametrize("kind", ["apart", "meeting"])
@pytest.mark.parametrize("manifold", MANIFOLDS)
def test_the_means_derivatives(manifold, kind):
    points, weights = torch.stack(pair(manifold, kind)), torch.tensor([1.0, 2.0]).double()
    inputs = points.requires_grad_(), weights.requires_grad_()

    def function(points, weights):
        # A step of a finite difference leaves the manifold, where a map may take any value.
        return mean(expmap(start, points - start, manifold), manifold, weights)

    start = points.detach().clone()
    assert gradcheck(function, inputs, fast_mode=True, atol=1e-4)
    assert gradgradcheck(function, inputs, fast_mode=True, atol=1e-4)
    expected = mean(start, manifold, weights.detach())
    assert_close(func.vmap(mean, (0, None, None))(start[None], manifold, weights)[0], expected)


@pytest.mark.parametrize("function", [distance, logmap, expmap])
@pytest.mark.parametrize("manifold", ["poincare", "lorentz"])
def test_a_curvature_gets_its_gradient(manifold, function):
    x, y = pair(manifold, "apart")
    curvature = torch.tensor(0.7, dtype=torch.float64, requires_grad=True)

    def scaled(c):
        return function(x / c**0.5, y / c**0.5, manifold, curvature=c)

    assert gradcheck(scaled, curvature)
    assert_close(scaled(curvature), scaled(0.7))


@pytest.mark.parametrize("function", [squared_distance, logmap])
def test_hermitian_matrices(function):
    inputs = [random_point("spd", (3, 3), torch.complex128).requires_grad_() for _ in "xy"]
    assert gradcheck(partial(function, manifold="spd"), inputs, fast_mode=True)
    assert gradgradcheck(partial(function, manifold="spd"), inputs, fast_mode=True)

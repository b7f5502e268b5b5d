"""What every manifold promises, for each kind of block and each retraction."""

from dataclasses import replace
from itertools import product

import geoopt
import pytest
import torch
from torch import nn
from torch.testing import assert_close

import geobis
from geobis import constraint_error
from geobis.blocks.plan import Plan
from geobis.kernels.matrices import Matrices
from geobis.kernels.operands import Direction
from geobis.layout import Layout
from geobis.manifolds import MANIFOLDS
from tests.support import NEEDED, after, random_point, riemannian_gradient

SHAPES = {
    "orthogonal": [(2, 5, 5), (2, 7, 3), (1, 4, 1)],
    "grassmann": [(2, 7, 3)],
    "isospectral": [(2, 4, 6), (1, 6, 3)],
    "rotation": [(2, 3, 3)],
}
# A fixed norm is the sphere, on flattened matrices.
NAMES = [name for name, manifold in MANIFOLDS.items() if not manifold.flattens]


def shapes_of(name):
    return SHAPES.get(name, [(2, 4, 4) if MANIFOLDS[name].square else (2, 5, 4)])


CASES = [
    pytest.param(
        name,
        shape,
        Plan(Layout(*shape), kind, MANIFOLDS[name].retractions[0], block_size=size),
        id=f"{name}-{shape}-{kind}-{size}",
    )
    for name in NAMES
    for shape in shapes_of(name)
    for kind in MANIFOLDS[name].block_kinds
    for size in ([1] if kind in ("givens", "matchings", "whole") else [1, 2, 4])
]
TINY = 1e-7


def minkowski(point):
    return torch.cat([-point[..., :1], point[..., 1:]], -1)


def outside_both_subspaces(x, u):
    inverse = torch.linalg.pinv(x, rtol=1e-10)
    return (u := u - x @ inverse @ u) - u @ inverse @ x


# The Riemannian gradient at x, from the Euclidean gradient g.
GRADIENTS = {
    "doubly-stochastic": geoopt.BirkhoffPolytope().egrad2rgrad,
    "rotation": riemannian_gradient,
    "spd": geoopt.SymmetricPositiveDefinite().egrad2rgrad,
    "fixed-rank": lambda x, g: g - outside_both_subspaces(x, g),
    "orthogonal": riemannian_gradient,
    "grassmann": lambda x, g: g - x @ x.mT @ g,
    "isospectral": lambda x, g: (g @ x.mT - x @ g.mT) / 2 @ x,
    "sphere": geoopt.Sphere().egrad2rgrad,
    "simplex": lambda x, g: x * (g - (x * g).sum(-1, keepdim=True)),
    "lorentz": lambda x, g: geoopt.Lorentz().egrad2rgrad(x, g.clone()),
    "poincare": lambda x, g: g * (1 - x.square().sum(-1, keepdim=True)) ** 2 / 4,
}
# Each is zero exactly for a tangent vector u at x.
NORMAL_PARTS = {
    "doubly-stochastic": lambda x, u: torch.cat([u.sum(-1), u.sum(-2)]),
    "rotation": lambda x, u: x.mT @ u + u.mT @ x,
    "spd": lambda x, u: u - u.mT,
    "fixed-rank": outside_both_subspaces,
    "orthogonal": lambda x, u: x.mT @ u + u.mT @ x,
    "grassmann": lambda x, u: x.mT @ u,
    "isospectral": lambda x, u: x.mT @ u + u.mT @ x,
    "sphere": lambda x, u: (x * u).sum(-1),
    "simplex": lambda x, u: u.sum(-1),
    "lorentz": lambda x, u: (minkowski(x) * u).sum(-1),
}
# The metric, unless it is that of the entries: the inner product of u and v is Σ v·f(x, u).
METRICS = {
    "doubly-stochastic": lambda x, u: u / x,
    "spd": lambda x, u: x.inverse() @ u @ x.inverse(),
    "lorentz": lambda x, u: minkowski(u),
    "simplex": lambda x, u: u / x,
    "poincare": lambda x, u: u * 4 / (1 - x.square().sum(-1, keepdim=True)) ** 2,
}


def problem(name, shape, dtype=torch.float64):
    return random_point(name, shape, dtype), torch.randn(shape, dtype=dtype)


def blocks_at(name, point, gradient, plan):
    manifold = MANIFOLDS[name](**NEEDED.get(name, {}))
    points, slope = manifold.operands(
        Matrices.of(point.contiguous().clone()), Matrices.of(gradient)
    )
    return manifold.blocks(points, manifold.update_momentum(points, Direction(slope), plan), plan)


def each_block(name, point, gradient, plan):
    """Every block as a tangent vector, read off a tiny move along it alone."""
    vectors = []
    for index in range(plan.budget_count * plan.block_count):
        blocks = blocks_at(name, point, gradient, plan)
        blocks.move(torch.tensor([index]), torch.tensor([TINY], dtype=torch.float64))
        vectors.append((point - blocks.point) / TINY)
    return torch.stack(vectors)


@pytest.mark.parametrize(("name", "shape", "plan"), CASES)
def test_blocks_are_tangent_and_sum_to_the_gradient(name, shape, plan):
    point, gradient = problem(name, shape)
    vectors = each_block(name, point, gradient, plan)
    assert_close(vectors.sum(0), GRADIENTS[name](point, gradient), atol=1e-5, rtol=0)
    if name in NORMAL_PARTS:
        assert NORMAL_PARTS[name](point, vectors).abs().max() < 1e-5


@pytest.mark.parametrize(("name", "shape", "plan"), CASES)
def test_norms_and_cosines_are_the_manifolds_own(name, shape, plan):
    point, gradient = problem(name, shape)
    vectors, blocks = (
        each_block(name, point, gradient, plan),
        blocks_at(name, point, gradient, plan),
    )
    gram = vectors.flatten(1) @ METRICS.get(name, lambda x, u: u)(point, vectors).flatten(1).T
    norms, everything = blocks.norms().flatten(), torch.arange(len(gram))
    assert_close(norms, gram.diag().sqrt(), atol=1e-5, rtol=0)
    assert blocks.squared_norm() == pytest.approx(float(gram.sum()), rel=1e-5)
    if plan.blocks != "matchings" or (name == "orthogonal" and shape[1] == shape[2]):
        assert_close(
            blocks.cosines(everything, everything) * norms.outer(norms), gram, atol=1e-5, rtol=0
        )


@pytest.mark.parametrize(("name", "shape", "plan"), CASES)
def test_retractions_are_first_order(name, shape, plan):
    point, gradient = problem(name, shape)
    for retraction in MANIFOLDS[name].retractions:
        blocks = blocks_at(name, point, gradient, replace(plan, retraction=retraction))
        blocks.move_all(TINY)
        assert_close(
            (point - blocks.point) / TINY, GRADIENTS[name](point, gradient), atol=1e-5, rtol=0
        )


@pytest.mark.parametrize("name", NAMES)
def test_a_frame_has_the_gradient_and_its_norm(name):
    point, gradient = problem(name, shapes_of(name)[-1])
    manifold = MANIFOLDS[name](**NEEDED.get(name, {}))
    frame = manifold.frame(point)
    coordinates = manifold.coordinates(frame, gradient)
    velocity = (point - manifold.descend(frame, coordinates, TINY)) / TINY
    assert_close(manifold.tangent(frame, coordinates), coordinates)
    assert_close((gradient * velocity).sum(), coordinates.square().sum(), atol=0, rtol=1e-5)
    # An orbit's frame is scaled by the weight's norm.
    if name != "isospectral":
        assert_close(velocity, GRADIENTS[name](point, gradient), atol=1e-5, rtol=0)


@pytest.mark.parametrize(("name", "shape", "plan"), CASES)
def test_points_stay_on_the_manifold_in_float32(name, shape, plan):
    point, gradient = problem(name, shape, torch.float32)
    for size, retraction in product([0.0, 1e-20, 1.0, 30.0, 1e20], MANIFOLDS[name].retractions):
        for drawn in (None, 1, plan.budget_count * plan.block_count):
            blocks = blocks_at(name, point, gradient * size, replace(plan, retraction=retraction))
            assert blocks.norms().isfinite().all()
            if drawn is None:
                blocks.move_all(1.0)
            else:
                blocks.move(torch.arange(drawn), torch.full((drawn,), 2.0, dtype=torch.float64))
            assert constraint_error(blocks.point, name, shape, **NEEDED.get(name, {})) < 3e-6
            if name == "isospectral":
                assert_close(torch.linalg.svdvals(blocks.point), torch.linalg.svdvals(point))


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("optimizer", [geobis.SGD, geobis.Adam, geobis.LBFGS])
def test_each_optimizer_reaches_a_nearby_point(name, optimizer):
    shape = shapes_of(name)[0]
    start, gradient = problem(name, shape)
    options = {"manifold": name, "shape": shape, **NEEDED.get(name, {})}
    target = after(start, [gradient / 20], lr=1.0, **options)
    weight = nn.Parameter(start.clone())
    rates = {geobis.SGD: {"lr": 0.2, "momentum": 0.8}, geobis.Adam: {"lr": 0.003}}
    stepper = optimizer([weight], **rates.get(optimizer, {}), **options)

    def closure():
        weight.grad = (weight - target).detach()
        return weight.grad.square().sum() / 2

    for _ in range(1 if optimizer is geobis.LBFGS else 100):
        stepper.step(closure)
    assert weight.dist(target) < 0.1 * start.dist(target)
    assert constraint_error(weight, **options) < 1e-10

"""What every geometry promises, for each kind of block and each retraction."""

import geoopt
import pytest
import torch
from torch.testing import assert_close

from geobis import constraint_error
from geobis.geometry.base import Direction, Split
from geobis.geometry.catalogue import GEOMETRIES
from geobis.kernels.matrices import Matrices
from geobis.kernels.operands import Blend
from tests.support import NEEDED, random_point, riemannian_gradient

SHAPES = {
    "orthogonal": [(2, 5, 5), (2, 7, 3), (1, 4, 1)],
    "grassmann": [(2, 7, 3)],
    "isospectral": [(2, 4, 6), (1, 6, 3)],
    "rotation": [(2, 3, 3)],
    "spd": [(2, 4, 4)],
}
CASES = [
    pytest.param(
        name, shape, Split(kind, size, geometry.retractions[0]), id=f"{name}-{shape}-{kind}-{size}"
    )
    for name, geometry in GEOMETRIES.items()
    # A fixed norm is the sphere's geometry, on flattened matrices.
    if not geometry.flattens
    for shape in SHAPES.get(name, [(2, 5, 4)])
    for kind in geometry.block_kinds
    for size in ([1] if kind in ("givens", "matchings", "whole") else [1, 2, 4])
]
TINY = 1e-7


def minkowski(point):
    return torch.cat([-point[..., :1], point[..., 1:]], -1)


def outside_both_subspaces(x, u):
    inverse = torch.linalg.pinv(x, rtol=1e-10)
    return (u := u - x @ inverse @ u) - u @ inverse @ x


GRADIENTS = {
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
# The metric, as the map that lowers an index.
METRICS = {
    "spd": lambda x, u: x.inverse() @ u @ x.inverse(),
    "lorentz": lambda x, u: minkowski(u),
    "simplex": lambda x, u: u / x,
    "poincare": lambda x, u: u * 4 / (1 - x.square().sum(-1, keepdim=True)) ** 2,
}


def problem(name, shape, dtype=torch.float64):
    return random_point(name, shape, dtype), torch.randn(shape, dtype=dtype)


def blocks_at(name, point, gradient, split):
    geometry, points = (
        GEOMETRIES[name](**NEEDED.get(name, {})),
        Matrices.of(point.contiguous().clone()),
    )
    points, slope = geometry.operands(points, Matrices.of(gradient))
    return geometry.blocks(points, Direction(Blend(slope)), split)


def each_block(name, point, gradient, split):
    """Every block as a tangent vector, read off a tiny move along it alone."""
    vectors = []
    for index in range(len(point) * split.count_blocks(*point.shape[1:])):
        blocks = blocks_at(name, point, gradient, split)
        blocks.move(torch.tensor([index]), torch.tensor([TINY], dtype=torch.float64))
        vectors.append((point - blocks.point) / TINY)
    return torch.stack(vectors)


@pytest.mark.parametrize(("name", "shape", "split"), CASES)
def test_blocks_are_tangent_and_sum_to_the_gradient(name, shape, split):
    point, gradient = problem(name, shape)
    vectors = each_block(name, point, gradient, split)
    assert_close(vectors.sum(0), GRADIENTS[name](point, gradient), atol=1e-5, rtol=0)
    if name in NORMAL_PARTS:
        assert NORMAL_PARTS[name](point, vectors).abs().max() < 1e-5


@pytest.mark.parametrize(("name", "shape", "split"), CASES)
def test_norms_and_cosines_are_the_manifolds_own(name, shape, split):
    point, gradient = problem(name, shape)
    vectors, blocks = (
        each_block(name, point, gradient, split),
        blocks_at(name, point, gradient, split),
    )
    gram = vectors.flatten(1) @ METRICS.get(name, lambda x, u: u)(point, vectors).flatten(1).T
    norms, everything = blocks.norms().flatten(), torch.arange(len(gram))
    assert_close(norms, gram.diag().sqrt(), atol=1e-5, rtol=0)
    assert blocks.squared_norm() == pytest.approx(float(gram.sum()), rel=1e-5)
    if split.kind != "matchings" or (name == "orthogonal" and shape[1] == shape[2]):
        assert_close(
            blocks.cosines(everything, everything) * norms.outer(norms), gram, atol=1e-5, rtol=0
        )


@pytest.mark.parametrize(("name", "shape", "split"), CASES)
def test_retractions_are_first_order(name, shape, split):
    point, gradient = problem(name, shape)
    for retraction in GEOMETRIES[name].retractions:
        blocks = blocks_at(name, point, gradient, split._replace(retraction=retraction))
        blocks.move_all(TINY)
        assert_close(
            (point - blocks.point) / TINY, GRADIENTS[name](point, gradient), atol=1e-5, rtol=0
        )


@pytest.mark.parametrize("name", [name for name, each in GEOMETRIES.items() if not each.flattens])
def test_a_frame_has_the_gradient_and_its_norm(name):
    point, gradient = problem(name, SHAPES.get(name, [(2, 5, 4)])[-1])
    frame = GEOMETRIES[name](**NEEDED.get(name, {})).frame(point)
    coordinates = frame.coordinates(gradient)
    velocity = (point - frame.descend(coordinates, TINY)) / TINY
    assert_close(frame.tangent(coordinates), coordinates)
    assert_close((gradient * velocity).sum(), coordinates.square().sum(), atol=0, rtol=1e-5)
    # An orbit's frame is scaled by the weight's norm.
    if name != "isospectral":
        assert_close(velocity, GRADIENTS[name](point, gradient), atol=1e-5, rtol=0)


@pytest.mark.parametrize("size", [0.0, 1e-20, 1.0, 30.0, 1e20])
@pytest.mark.parametrize(("name", "shape", "split"), CASES)
def test_points_stay_on_the_manifold_in_float32(name, shape, split, size):
    point, gradient = problem(name, shape, torch.float32)
    for retraction in GEOMETRIES[name].retractions:
        for drawn in (None, 1, len(point) * split.count_blocks(*shape[1:])):
            blocks = blocks_at(name, point, gradient * size, split._replace(retraction=retraction))
            assert blocks.norms().isfinite().all()
            if drawn is None:
                blocks.move_all(1.0)
            else:
                blocks.move(torch.arange(drawn), torch.full((drawn,), 2.0, dtype=torch.float64))
            assert constraint_error(blocks.point, name, shape, **NEEDED.get(name, {})) < 3e-6
            if name == "isospectral":
                assert_close(torch.linalg.svdvals(blocks.point), torch.linalg.svdvals(point))

"""Means, tangent coordinates and the maps of matrices, against SciPy, pymanopt and pyRiemann."""

import math

import pymanopt
import pytest
import scipy.linalg
import torch
from pyriemann.geometry.mean import mean_riemann
from pyriemann.geometry.tangentspace import tangent_space
from scipy.spatial.transform import Rotation
from torch.testing import assert_close

from geobis import constraint_error, distance, expmap, logmap, mean
from tests.support import random_point

CASES = [
    ("sphere", (4,), torch.float64),
    ("sphere", (4,), torch.complex128),
    ("poincare", (4,), torch.float64),
    ("lorentz", (4,), torch.float64),
    ("simplex", (4,), torch.float64),
    ("spd", (3, 3), torch.float64),
    ("spd", (3, 3), torch.complex128),
    ("rotation", (5, 5), torch.float64),
    ("grassmann", (5, 2), torch.float64),
    ("grassmann", (2, 5), torch.float64),
]


def cloud(manifold, shape, dtype, *batch, spread=0.15):
    centre = random_point(manifold, shape, dtype)
    return expmap(centre, spread * torch.randn(*batch, *shape, dtype=dtype), manifold)


@pytest.mark.parametrize("case", CASES, ids=str)
def test_coordinates_are_as_long_as_the_distance_and_the_maps_undo_each_other(case):
    manifold, points = case[0], cloud(*case, 6)
    x, y = points[0], points[1:]
    features = logmap(x, y, manifold, coordinates=True)
    assert (features.ndim, features.dtype) == (2, torch.float64)
    assert_close(features.norm(dim=1), distance(x, y, manifold))
    assert distance(expmap(x, logmap(x, y, manifold), manifold), y, manifold).max() < 1e-10
    assert not distance(y, y, manifold).any()


@pytest.mark.parametrize("case", CASES, ids=str)
def test_the_pulls_on_a_mean_cancel_in_each_batch(case):
    manifold, points, weights = case[0], cloud(*case, 7, 2), torch.rand(7).double()
    found = mean(points, manifold, weights)
    pulls = logmap(found, points, manifold, coordinates=True)
    assert (weights @ pulls.flatten(1)).abs().max() < 1e-9
    assert constraint_error(found, manifold, found.shape) < 1e-12
    assert distance(mean(points[:, 1], manifold, weights.tolist()), found[1], manifold) < 1e-9


@pytest.mark.parametrize("case", [CASES[2], CASES[3], CASES[5]], ids=str)
def test_the_mean_of_two_far_points_is_halfway(case):
    manifold, points = case[0], cloud(*case, 2, spread=2)
    halves = distance(mean(points, manifold), points, manifold)
    assert_close(halves, distance(*points, manifold).expand(2) / 2)


@pytest.mark.parametrize("dtype", [torch.float64, torch.complex128])
def test_covariances_have_pyriemanns_mean_and_features(dtype):
    points = cloud("spd", (4, 4), dtype, 9, spread=0.5)
    centre = mean(1e-26 * points, "spd") * 1e26
    assert_close(centre, torch.from_numpy(mean_riemann(points.numpy(), tol=1e-12, maxiter=200)))
    expected = torch.from_numpy(tangent_space(points.numpy(), centre.numpy()))
    assert_close(logmap(centre, points, "spd", coordinates=True)[:, :10], expected.real)


@pytest.mark.parametrize("angle", [1e-9, 1.0, 3.0, math.pi - 1e-5])
def test_a_rotations_logarithm_is_scipys(angle):
    x, axis = random_point("rotation", (3, 3), torch.float64), torch.tensor([2, 3, 6]).double() / 7
    turn = torch.from_numpy(Rotation.from_rotvec(axis * angle).as_matrix())
    expected = torch.linalg.cross(torch.eye(3).double(), angle * axis.expand(3, 3))
    assert_close(x.T @ logmap(x, x @ turn, "rotation"), expected, atol=1e-9 * angle + 1e-15, rtol=0)


def test_subspaces_have_scipys_angles_and_pymanopts_logarithm():
    x, y = random_point("grassmann", (2, 7, 3), torch.float64)
    angles = torch.from_numpy(scipy.linalg.subspace_angles(x, y).copy())
    assert_close(distance(x, y, "grassmann"), angles.norm())
    expected = pymanopt.manifolds.Grassmann(7, 3).log(x.numpy(), y.numpy())
    assert_close(logmap(x, y, "grassmann"), torch.from_numpy(expected))


@pytest.mark.parametrize(
    ("manifold", "x", "y", "length"),
    [
        ("rotation", torch.eye(3), torch.tensor([1.0, -1, -1]).diag(), math.pi * 2**0.5),
        ("grassmann", torch.eye(3)[:, :2], torch.eye(3)[:, 1:], math.pi / 2),
        ("simplex", torch.eye(3)[0], torch.eye(3)[1], math.pi),
    ],
)
def test_the_furthest_points_have_a_distance_and_no_logarithm(manifold, x, y, length):
    found = distance(x, torch.stack([y, x]), manifold)
    assert found.tolist() == pytest.approx([length, 0])
    with pytest.raises(ValueError, match=r"no one path|boundary"):
        logmap(x, y, manifold)


@pytest.mark.parametrize(
    ("points", "manifold", "weights", "message"),
    [
        (torch.eye(2), "spd", None, "along a first axis"),
        (torch.eye(2), "sphere", [1], r"weights has shape \(1,\)"),
        (torch.eye(2), "sphere", [2, -1], "not negative"),
        (torch.eye(2), "sphere", [0, 0], "not all zero"),
        (torch.tensor([[1.0, 0], [-1, 0]]), "sphere", None, "no one mean"),
        (torch.eye(2).flip(0)[None], "rotation", None, "points is a reflection"),
        (torch.ones(1, 3, 2), "grassmann", None, "points is not orthonormal"),
        (torch.ones(1, 2), "simplex", None, "no probability vector"),
    ],
)
def test_bad_input_is_named(points, manifold, weights, message):
    with pytest.raises(ValueError, match=message):
        mean(points, manifold, weights)

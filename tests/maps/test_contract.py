"""What the maps of every manifold promise: minima, the cut locus, false input, and memory."""

import math

import numpy as np
import pytest
import scipy.linalg
import scipy.optimize
import torch
from scipy.spatial.transform import Rotation
from torch import nn
from torch.testing import assert_close

from geobis import distance, expmap, logmap, mean, project_
from geobis.manifolds import MANIFOLDS
from tests.support import random_point

NAMES = [name for name, manifold in MANIFOLDS.items() if manifold.has_maps()]


def point_shape(name):
    manifold = MANIFOLDS[name]
    return (3,) if manifold.rowwise else (3, 3) if manifold.square else (4, 2)


def scattered(name, count):
    return random_point(name, (count, *point_shape(name)), torch.float64)


def cost(centre, points, name):
    return distance(centre, points, name).square().sum(0)


@pytest.mark.parametrize("name", NAMES)
def test_no_random_point_beats_the_mean_of_scattered_points(name):
    points = scattered(name, 5 * 6).unflatten(0, (5, 6))
    found = mean(points, name)
    rivals = scattered(name, 400)[:, None]
    nearby = expmap(found, 0.02 * torch.randn(20, *found.shape).double(), name)
    for others in (rivals, nearby):
        assert (cost(found, points, name) <= cost(others, points[:, None], name) + 1e-9).all()
    again = mean(points.clone().requires_grad_(), name)
    assert distance(found, again, name).max() < 1e-7


@pytest.mark.parametrize("requires_grad", [False, True])
def test_a_saddle_of_symmetric_points_is_no_mean(requires_grad):
    axes = torch.eye(2).double()[[0, 0, 0, 1], :, None].requires_grad_(requires_grad)
    angle = distance(mean(axes, "grassmann"), axes[0], "grassmann")
    assert math.degrees(angle.item()) == pytest.approx(22.5)

    turns = torch.tensor([0, 0, 2.4, -2.4]).double()
    points = torch.stack([turns.cos(), turns.sin(), 0 * turns], 1)

    def by_angles(angles):
        height = np.cos(angles[1])
        centre = np.array(
            [np.cos(angles[0]) * height, np.sin(angles[0]) * height, np.sin(angles[1])]
        )
        return (np.arccos(np.clip(points.numpy() @ centre, -1, 1)) ** 2).sum()

    least = by_angles(scipy.optimize.brute(by_angles, [(-3.2, 3.2), (-1.6, 1.6)], Ns=40))
    found = mean(points.clone().requires_grad_(requires_grad), "sphere")
    assert cost(found, points, "sphere").item() == pytest.approx(least, abs=1e-6)


@pytest.mark.parametrize("gap", [0, 1e-7, 1e-5, 1e-3])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_rounded_rotations_near_a_half_turn_have_scipys_distance(gap, dtype):
    starts = Rotation.random(50, rng=0)
    axes = nn.functional.normalize(torch.randn(50, 3).double()).numpy()
    ends = starts * Rotation.from_rotvec(axes * (math.pi - gap))
    x, y = (each.as_matrix().round(6) for each in (starts, ends))
    expected = (Rotation.from_matrix(x).inv() * Rotation.from_matrix(y)).magnitude()
    found = distance(torch.tensor(x, dtype=dtype), torch.tensor(y, dtype=dtype), "rotation")
    assert_close(found.double() / 2**0.5, torch.from_numpy(expected), atol=2e-6, rtol=0)


@pytest.mark.parametrize("gap", [0, 1e-7, 1e-5])
def test_rounded_subspaces_near_a_right_angle_have_scipys_distance(gap):
    for basis in random_point("orthogonal", (20, 5, 3), torch.float64):
        turned = basis[:, 1] * math.sin(gap) + basis[:, 2] * math.cos(gap)
        x = basis[:, :2].round(decimals=6)
        y = torch.stack([basis[:, 0], turned], 1).round(decimals=6)
        expected = np.linalg.norm(scipy.linalg.subspace_angles(x, y))
        assert distance(x, y, "grassmann").item() == pytest.approx(expected, abs=1e-7)


@pytest.mark.parametrize(("start", "heading"), [(45, (1, 0)), (300, (0, 1)), (22, (0.6, 0.8))])
def test_the_mean_of_points_far_out_on_the_hyperboloid(start, heading):
    radii = torch.tensor([start, start + 2]).double()[:, None]
    points = torch.cat([radii.cosh(), radii.sinh() * torch.tensor(heading).double()], 1)
    points[:, 0] = (1 + points[:, 1:].square().sum(1)).sqrt()
    assert distance(mean(points, "lorentz"), points, "lorentz").tolist() == pytest.approx(
        [1, 1], 1e-4
    )


@pytest.mark.parametrize("scale", [1e-12, 1e-100, 1e30])
@pytest.mark.parametrize("size", [1, 3, 20])
def test_covariances_of_any_scales_have_a_mean(scale, size):
    identity = torch.eye(size).double()
    assert_close(mean(torch.stack([scale * identity, identity]), "spd") / scale**0.5, identity)


def test_channels_of_any_scales_have_a_mean():
    scales = torch.tensor([1e-12, 1, 1e6]).double()
    found = mean(torch.stack([scales.diag(), scales.flip(0).diag()]), "spd")
    assert_close(found.diag(), (scales * scales.flip(0)).sqrt(), atol=0, rtol=1e-8)


@pytest.mark.parametrize("name", NAMES)
def test_what_is_no_point_gives_no_plausible_answer(name):
    points = scattered(name, 3)
    false = points.clone()
    false[1] = 3 * points[1].flip(-1) + 0.5
    calls = [
        lambda: distance(false, points, name)[1],
        lambda: distance(points, false, name)[1],
        lambda: logmap(points, false, name)[1],
        lambda: expmap(false, 0 * points, name)[1],
        lambda: mean(false, name),
    ]
    for call in calls:
        if name == "poincare":
            assert call().isnan().all()
        else:
            with pytest.raises(ValueError, match=r"is no"):
                call()


def test_a_point_with_its_time_last_or_another_curvature_is_refused():
    x, y = project_(torch.rand(2, 4), "lorentz")
    with pytest.raises(ValueError, match="time must come first"):
        distance(x.roll(-1), y.roll(-1), "lorentz")
    with pytest.raises(ValueError, match="fit its curvature"):
        distance(x, y, "lorentz", curvature=2)


class Saved(torch.autograd.graph.saved_tensors_hooks):
    """Notes the size of each tensor that autograd keeps."""

    def __init__(self):
        self.sizes = []
        super().__init__(lambda tensor: self.sizes.append(tensor.numel()) or tensor, lambda x: x)


@pytest.mark.parametrize("name", NAMES)
def test_all_pairs_are_taken_in_pieces_with_the_same_derivatives(monkeypatch, name):
    x, y = (scattered(name, count).requires_grad_() for count in (24, 20))

    def derivatives():
        saved = Saved()
        with saved:
            found = distance(x[:, None], y, name)
        slopes = torch.autograd.grad(found.square().sum(), (x, y), create_graph=True)
        curvatures = torch.autograd.grad(slopes[0].square().sum(), y)
        return (found, slopes, curvatures), max(saved.sizes)

    whole, largest = derivatives()
    monkeypatch.setattr("geobis.maps.pieces.PIECE_ENTRIES", 8 * y.numel())
    pieces, largest_of_pieces = derivatives()
    assert_close(pieces, whole)
    assert largest_of_pieces <= 24 * 20 < largest
    slope = torch.func.grad(lambda x: distance(x[:, None], y, name).square().sum())(x)
    assert_close(slope, whole[1][0])

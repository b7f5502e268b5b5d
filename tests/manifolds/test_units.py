"""Checks, steps and maps at any scale that a type can hold, and at any size."""

import pytest
import torch
from torch.testing import assert_close

import geobis
from tests.support import NEEDED, after, orthonormal, random_point

SCALES = [
    (torch.float32, 2.0**-86),
    (torch.float32, 2.0**86),
    (torch.float64, 2.0**-90),
    (torch.float64, 2.0**400),
]
SCALE_FREE = [
    ("spd", {}),
    ("isospectral", {}),
    ("fixed-rank", NEEDED["fixed-rank"]),
    ("fixed-norm", {}),
    ("orthogonal", {"radius": "start"}),
    ("sphere", {"radius": "start"}),
]


@pytest.mark.parametrize(("dtype", "scale"), SCALES)
@pytest.mark.parametrize(("manifold", "options"), SCALE_FREE)
def test_checks_and_steps_follow_the_unit(manifold, options, dtype, scale):
    start, gradients = random_point(manifold, (6, 6), dtype), torch.randn(3, 6, 6, dtype=dtype)
    assert geobis.constraint_error(start * scale, manifold, **options) < 1e-5
    assert_close(geobis.project_(start * scale, manifold, **options) / scale, start)
    # The same loss in other units has a gradient in their reciprocal. A sign ignores that.
    kind = geobis.SGD if manifold in ("spd", "fixed-rank") else geobis.Muon
    slopes = gradients * (
        scale if manifold == "fixed-rank" else 1 / scale if kind is geobis.SGD else 1
    )
    if slopes.abs().max() > 1e30:
        return
    settings = {"lr": 0.05, "manifold": manifold, **options}
    expected = after(start, gradients, kind, **settings)
    assert expected.dist(start) > 0.01
    found = after(start * scale, slopes, kind, **settings) / scale
    assert_close(found, expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize("rows", [2, 384, 1024])
def test_a_reflection_is_no_rotation_at_any_size(rows):
    matrix = orthonormal(rows, rows)
    matrix[0] *= torch.linalg.slogdet(matrix).sign
    matrix = matrix.float()
    assert geobis.constraint_error(matrix, "rotation") < 1e-5
    matrix[0] *= -1
    with pytest.raises(ValueError, match="determinant"):
        geobis.SGD([matrix], manifold="rotation")


@pytest.mark.parametrize("manifold", ["orthogonal", "sphere", "isospectral"])
def test_a_gain_stops_where_float16_ends(manifold):
    weight = torch.nn.Parameter(torch.eye(4).half())
    optimizer = geobis.Muon([weight], lr=2.0, manifold=manifold, gain=True)
    for _ in range(40):
        weight.grad = -weight.detach().sign()
        optimizer.step()
    assert 1e4 < weight.max() < torch.inf


@pytest.mark.parametrize("shape", [(600, 256), (256, 600)])
@pytest.mark.parametrize("weakest", [1.0, 1e-5])
def test_a_large_projection_is_the_polar_factor(shape, weakest):
    matrix = torch.randn(shape, dtype=torch.float64)
    left, values, right = torch.linalg.svd(matrix, full_matrices=False)
    values[-1] *= weakest
    assert_close(geobis.project_(left * values @ right), left @ right, atol=1e-9, rtol=0)

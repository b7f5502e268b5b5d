import math

import pytest
import scipy.linalg
import torch
from torch.testing import assert_close

from geobis import constraint_error, project_
from geobis.manifolds import MANIFOLDS
from tests.support import NEEDED, orthogonality_error, orthonormal


@pytest.mark.parametrize("shape", [(6, 6), (9, 4), (4, 9)])
def test_projection_is_the_polar_factor_in_the_same_storage(shape):
    tensor = torch.randn(shape[::-1]).double().T
    expected, address = scipy.linalg.polar(tensor.numpy())[0], tensor.data_ptr()
    assert project_(tensor) is tensor
    assert (tensor.data_ptr(), tensor.stride()) == (address, (1, shape[0]))
    assert_close(tensor, torch.from_numpy(expected))


@pytest.mark.parametrize("manifold", MANIFOLDS)
@pytest.mark.parametrize("size", [0.0, 1e-20, 1.0, 1e20])
def test_projection_lands_on_the_manifold_and_stays(manifold, size):
    options, rows = NEEDED.get(manifold, {}), 3 if MANIFOLDS[manifold].square else 7
    tensor = project_(torch.randn(rows, 3) * size, manifold, **options)
    assert constraint_error(tensor, manifold, **options) < 1e-6
    slack = 1e-6 * max(size, 10) if manifold in ("spd", "fixed-rank") else 1e-5
    assert_close(project_(tensor.clone(), manifold, **options), tensor, atol=slack, rtol=1.3e-6)


@pytest.mark.parametrize("shape", [(600, 600), (40, 700)])
def test_the_error_is_the_largest_entry_and_the_correction_removes_it(shape):
    tensor = orthonormal(*shape) + 1e-7 * torch.randn(shape)
    assert constraint_error(tensor) == pytest.approx(orthogonality_error(tensor))
    tall = (tensor.T if shape[0] < shape[1] else tensor)[None].contiguous()
    MANIFOLDS["orthogonal"]().correct(tall)
    # What is left is of second order.
    assert orthogonality_error(tall) < 600 * 1e-6**2


@pytest.mark.parametrize(
    ("manifold", "row", "error"),
    [
        ("sphere", [2, 0], 3),
        ("lorentz", [2, 1], 0.5),
        ("lorentz", [-1, 0], 2),
        ("poincare", [1, 0], 1),
    ],
)
def test_the_error_of_a_vector(manifold, row, error):
    assert constraint_error(torch.tensor(row).float(), manifold) == error


@pytest.mark.parametrize("manifold", MANIFOLDS)
def test_a_nan_is_neither_hidden_nor_projected(manifold):
    options = NEEDED.get(manifold, {})
    tensor = project_(torch.randn(4, 4), manifold, **options)
    tensor[1, 1] = math.nan
    assert math.isnan(constraint_error(tensor, manifold, **options))
    with pytest.raises(ValueError, match="NaN"):
        project_(tensor, manifold, **options)


@pytest.mark.parametrize(
    ("tensor", "options", "message"),
    [
        (torch.ones(4, 2, 3, 3), {}, r"shape=\(4, -1\)"),
        (torch.ones(4), {}, "not a matrix"),
        (torch.ones(4, 4), {"shape": (3, -1)}, "product is 16"),
        (torch.ones(4, 4), {"manifold": "stiefel"}, "manifold='stiefel'.*orthogonal"),
        (torch.ones(4, 4).long(), {}, "int64"),
        (torch.ones(4, 4).half(), {"manifold": "poincare"}, "float16"),
    ],
)
def test_bad_input_is_named(tensor, options, message):
    for function in (project_, constraint_error):
        with pytest.raises(ValueError, match=message):
            function(tensor, **options)


@pytest.mark.parametrize("options", [{}, {"radius": 2}, {"radius": "start"}], ids=str)
def test_a_padding_row_stays_zero(options):
    table = torch.nn.Embedding(5, 3, padding_idx=2).weight
    assert not project_(table, "sphere", **options)[2].any()
    assert constraint_error(table, "sphere", **options) < 1e-6


def test_no_option_is_ignored_on_a_free_tensor():
    for function in (project_, constraint_error):
        with pytest.raises(ValueError, match="radius does not fit"):
            function(torch.ones(3), "euclidean", radius=2)

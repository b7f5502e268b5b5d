"""`hadamard`."""

import pytest
import torch
from torch.testing import assert_close

import geobis
from tests.support import orthogonality_error


@pytest.mark.parametrize("n", [1, 2, 3, 12, 28, 50, 92, 576, 896])
def test_hadamard_is_orthogonal_and_flat(n):
    matrix = geobis.hadamard(n, dtype=torch.float64)
    assert orthogonality_error(matrix) < 1e-13
    assert matrix.abs().max() * n**0.5 < (2**0.5 if n in (3, 50, 92) else 1) + 1e-12
    assert_close(geobis.hadamard(n), matrix.float())
    assert n < 12 or not geobis.hadamard(n, 1).equal(matrix.float())


@pytest.mark.parametrize(
    ("n", "dtype", "message"), [(4, torch.int64, "floating-point"), (2**20, None, "at most 65536")]
)
def test_hadamard_refuses_what_it_cannot_give(n, dtype, message):
    with pytest.raises(ValueError, match=message):
        geobis.hadamard(n, dtype=dtype)

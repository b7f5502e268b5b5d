import pytest
import torch
from torch.testing import assert_close

from geobis.kernels import reference
from geobis.kernels.pairs import pair_count, pair_index, pair_rows, round_robin
from tests.support import orthogonality_error, orthonormal


def test_random_bits_are_splitmix64():
    # The generator's published first outputs for the seed 0.
    outputs = [0xE220A8397B1DCDAF, 0x6E789E6AA1B965F4, 0x06C45D188009454F]
    assert reference.random_bits(0, 3, torch.zeros(1)).tolist() == [bits >> 11 for bits in outputs]


@pytest.mark.parametrize("rows", [2, 3, 10, 257])
def test_pairs_are_numbered_as_the_upper_triangle(rows):
    expected, numbers = torch.triu_indices(rows, rows, 1), torch.arange(2 * pair_count(rows))
    assert torch.equal(
        torch.stack(pair_rows(numbers, rows)), torch.cat([expected, expected + rows], 1)
    )
    assert torch.equal(pair_index(expected[1], expected[0], rows), numbers[: pair_count(rows)])


@pytest.mark.parametrize("rows", [2, 3, 8, 11])
def test_round_robin_matchings_cover_each_pair_once(rows):
    rounds = round_robin(rows, torch.device("cpu"))
    assert sorted(rounds.flatten().tolist()) == list(range(pair_count(rows)))
    for matching in rounds:
        assert len(torch.cat(pair_rows(matching, rows)).unique()) == rows - rows % 2


def test_rotations_apply_in_the_order_given():
    point = orthonormal(1, 5, 5)
    first, second = pair_rows(torch.randperm(10), 5)
    angles, expected = torch.randn(10, dtype=torch.float64), point.clone()
    for i, j, angle in zip(first, second, angles, strict=True):
        generator = torch.zeros(5, 5, dtype=torch.float64)
        generator[i, j], generator[j, i] = angle, -angle
        expected = generator.matrix_exp() @ expected
    reference.rotate_pairs(point, first, second, angles)
    assert_close(point, expected)


def test_tiny_rotations_do_not_grow_the_rows():
    # A float32 cosine of this angle is 1, with which the error would reach 2e-5.
    point, angle = orthonormal(1, 8, 8).float(), torch.full((4,), 1e-4)
    for _ in range(2000):
        reference.rotate_pairs(point, torch.arange(4), torch.arange(4, 8), angle)
    assert orthogonality_error(point) < 3e-6

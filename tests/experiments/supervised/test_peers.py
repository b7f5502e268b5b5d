import pytest
import torch

from geobis.experiments.supervised.peers import POGO, RSDM, Landing

SHAPES = [(6, 6), (7, 3), (3, 7)]


def stepped(kind, shape, drift=0.0, **options):
    torch.manual_seed(0)
    start = torch.nn.init.orthogonal_(torch.empty(shape, dtype=torch.float64))
    start += drift * torch.randn_like(start)
    weight = torch.nn.Parameter(start.clone())
    weight.grad = torch.randn_like(start)
    kind([weight], lr=0.1, **options).step()
    return start, weight.grad, weight.detach()


def skew(matrix):
    return (matrix - matrix.T) / 2


def wide(matrices):
    return [matrix.T if len(matrix) > len(matrix.T) else matrix for matrix in matrices]


@pytest.mark.parametrize("shape", SHAPES)
def test_landing_follows_its_field_off_the_manifold(shape):
    start, gradient, end = stepped(Landing, shape, drift=0.05, attraction=0.2)
    if shape[0] < shape[1]:
        start, gradient, end = start.T, gradient.T, end.T
    field = skew(gradient @ start.T) + 2 * (start @ start.T - torch.eye(len(start)))
    torch.testing.assert_close(end, start - 0.1 * field @ start)


@pytest.mark.parametrize("shape", SHAPES)
def test_pogo_follows_its_formula(shape):
    start, gradient, end = wide(stepped(POGO, shape, drift=0.05))
    moved = start - 0.1 * start @ skew(start.T @ gradient)
    torch.testing.assert_close(end, moved + (moved - moved @ moved.T @ moved) / 2)


@pytest.mark.parametrize("shape", SHAPES)
def test_rsdm_rotates_its_rows_by_the_q_factor(shape):
    start, gradient, end = (matrix.T for matrix in wide(stepped(RSDM, shape, cell_size=3)))
    if shape[0] == shape[1]:
        start, gradient, end = start.T, gradient.T, end.T
    rows = (start != end).any(1)
    assert rows.sum() == 3
    torch.testing.assert_close(end.T @ end, start.T @ start)
    rotation = end[rows] @ torch.linalg.pinv(start[rows])
    triangle = rotation.T @ (torch.eye(3) - 0.1 * skew(gradient[rows] @ start[rows].T))
    # The draw's order of the rows permutes the triangle, but keeps its three zeros.
    assert (triangle.abs() < 1e-12).sum() == 3
    assert (triangle.diagonal() > 0).all()


def test_momentum_and_normalising_are_bias_corrected():
    _, gradient, plain = stepped(POGO, (6, 6))
    torch.testing.assert_close(stepped(POGO, (6, 6), momentum=0.9)[2], plain)
    start, _, end = stepped(Landing, (6, 6), normalize=True)
    torch.testing.assert_close(
        end, start - 0.1 * skew(gradient @ start.T) @ start / gradient.norm()
    )

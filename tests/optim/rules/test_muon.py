"""Muon: its sign, the meaning of its rate, and its free groups. Rotations are in test_formulas."""

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import geobis
from geobis.kernels.signs import matrix_sign
from tests import oracle
from tests.covering import in_turn
from tests.optim.stored.test_checkpoints import saved_and_loaded
from tests.support import (
    PATTERNS,
    Network,
    after,
    assert_identical,
    build,
    orthonormal,
    riemannian_gradient,
    run_with_normal_field,
    train,
)

FIXED_NORM = {"manifold": "sphere", "shape": (1, -1), "radius": "start"}


@pytest.mark.parametrize("dtype", [torch.float32, torch.complex64])
@pytest.mark.parametrize("shape", [(40, 40), (40, 200), (200, 40)])
def test_the_sign_is_the_polar_factor_to_a_hundredth(shape, dtype):
    left, right = (orthonormal(side, 40, dtype=dtype) for side in shape)
    matrix = left * torch.logspace(0, -2.3, 40) @ right.mH
    assert torch.linalg.matrix_norm(matrix_sign(matrix[None])[0] - left @ right.mH, 2) < 0.011


@pytest.mark.usefixtures("each_backend")
@pytest.mark.parametrize("rank", [1, 3])
@pytest.mark.parametrize("shape", [(60, 2000), (200, 2000), (200, 200)])
def test_a_gradient_of_low_rank_gets_no_directions_from_rounding(shape, rank):
    basis, start = orthonormal(shape[1], rank).float(), torch.randn(shape)
    gradient, start = torch.randn(shape[0], rank) @ basis.T, start - start @ basis @ basis.T
    ours = after(start, [gradient], geobis.Muon, design="dense", manifold="sphere", radius="start")
    expected = oracle.run_muon_on_spheres(start, gradient[None], 0.04)
    assert (ours - expected).norm() < 0.01 * (expected - start).norm()


@pytest.mark.usefixtures("each_backend")
@pytest.mark.parametrize("dim", [None, 0])
@pytest.mark.parametrize("cell_size", [None, 4])
@pytest.mark.parametrize("shape", [(11, 11), (9, 30), (30, 9)])
def test_spheres_follow_the_formula(shape, cell_size, dim):
    start, gradients = torch.randn(shape).double(), torch.randn(12, *shape).double()
    settings = {"manifold": "sphere", "radius": "start", "cell_size": cell_size, "dim": dim}
    ours = after(start, gradients, geobis.Muon, **settings)
    if dim == 0:
        ours, start, gradients = ours.T, start.T, gradients.mT
    assert_close(ours, oracle.run_muon_on_spheres(start, gradients, 0.04, cell_size))


@pytest.mark.parametrize(
    ("shape", "cell_size"), [((64, 300), None), ((192, 192), 64), ((520, 260), 64)], ids=str
)
def test_a_table_with_no_other_option_follows_the_formula(two_threads, shape, cell_size):
    start, gradients = torch.randn(shape) / 20, torch.randn(5, *shape)
    ours = after(start, gradients, geobis.Muon, manifold="sphere", radius="start")
    expected = oracle.run_muon_on_spheres(start, gradients, 0.04, cell_size)
    assert_close(ours.double(), expected, atol=1e-6, rtol=0)


def test_a_fixed_norm_points_where_torchs_muon_does():
    start, gradients = torch.randn(48, 48), [torch.randn(48, 48) / torch.arange(1, 49) ** 0.5] * 5
    ours = after(start, gradients, geobis.Muon, lr=1e-3, **FIXED_NORM) - start
    theirs = after(start, gradients, torch.optim.Muon, lr=1e-3, weight_decay=0) - start
    assert torch.cosine_similarity(ours.flatten(), theirs.flatten(), 0) > 0.95


@pytest.mark.parametrize("manifold", ["orthogonal", "grassmann"])
@pytest.mark.parametrize("shape", [(30, 4), (7, 200)])
def test_a_thin_matrix_follows_the_sign_of_its_tangent(shape, manifold):
    start, gradient = orthonormal(*shape), torch.randn(shape).double()
    ours = (start - after(start, [gradient], geobis.Muon, lr=1e-8, manifold=manifold)) / 1e-8
    if shape[0] < shape[1]:
        ours, start, gradient = ours.T, start.T, gradient.T
    if manifold == "grassmann":
        gradient = gradient - start @ start.T @ gradient
    expected = riemannian_gradient(start, oracle.sign(riemannian_gradient(start, gradient)))
    assert_close(ours, expected * start.norm() / expected.norm(), atol=1e-6, rtol=0)


@pytest.mark.parametrize("size", [1e-20, 1, 1e20])
@pytest.mark.parametrize("shape", [(32, 32), (24, 96), (300, 20), (192, 192), (640, 160)])
@pytest.mark.parametrize(
    "options",
    [{}, {"radius": 7.0}, {"manifold": "isospectral"}, FIXED_NORM, {"manifold": "sphere"}],
    ids=str,
)
def test_the_rate_is_the_relative_change_at_any_width(options, shape, size):
    start = geobis.project_(torch.randn(shape), **options)
    end = after(start, [size * torch.randn(shape)], geobis.Muon, **options)
    assert (end - start).norm() / start.norm() == pytest.approx(0.04, rel=0.04)
    assert geobis.constraint_error(end, **options) < 2e-6


@pytest.mark.parametrize("options", [{}, {"cell_size": 4}, {"design": "dense", "gain": True}])
@pytest.mark.parametrize("view", [{}, {"manifold": "isospectral"}, FIXED_NORM], ids=str)
@pytest.mark.parametrize("shape", [(9, 9), (9, 5), (140, 140)])
def test_a_gradient_of_zeros_moves_nothing(shape, view, options):
    start = geobis.project_(torch.randn(shape), **view)
    assert_close(
        after(start, [0 * start], geobis.Muon, **view, **options), start, atol=0, rtol=3e-7
    )


@pytest.mark.usefixtures("each_backend")
@in_turn(
    shape=[(1, 12, 12), (2, 14, 6), (1, 6, 14)],
    options=2
    * [
        {},
        {"cell_size": 4},
        {"manifold": "isospectral", "side": "both", "cell_size": 4},
        {"manifold": "sphere"},
        {"manifold": "sphere", "cell_size": 3},
        {"manifold": "fixed-norm", "cell_size": 3},
        {"dtype": torch.complex128, "cell_size": 4},
    ],
)
def test_a_normal_field_changes_no_run(shape, options):
    (start, plain), (_, shifted) = (
        run_with_normal_field(shape, geobis.Muon, size, 0, lr=0.002, **options) for size in (0, 10)
    )
    assert (plain - start).abs().max() > 1e-3
    assert_close(shifted, plain, atol=1e-8, rtol=0)


def test_free_groups_take_adamw_at_a_rate_of_their_own():
    layers = [nn.Linear(3, 3) for _ in "12"]
    layers[1].load_state_dict(layers[0].state_dict())
    groups = geobis.param_groups(layers[0], euclidean={"bias": {"lr": 0.5}})
    theirs = [{"params": [layers[1].weight]}, {"params": [layers[1].bias], "lr": 0.5}]
    optimizers = [
        geobis.Muon(groups, euclidean_lr=0.01, weight_decay=0.1),
        torch.optim.AdamW(theirs, lr=0.01, weight_decay=0.1),
    ]
    for layer, optimizer in zip(layers, optimizers, strict=True):
        scheduler = torch.optim.lr_scheduler.LinearLR(optimizer)
        for _ in range(6):
            optimizer.zero_grad()
            layer(torch.eye(3)).sin().sum().backward()
            optimizer.step()
            scheduler.step()
    assert_close(*(layer.state_dict() for layer in layers))


def test_the_state_of_an_orthogonal_weight_is_one_momentum():
    weight = nn.Parameter(torch.eye(200))
    optimizer, weight.grad = geobis.Muon([weight], gain=True), torch.randn(200, 200)
    optimizer.step()
    tensors = [part for part in optimizer.state[weight].values() if torch.is_tensor(part)]
    assert 0 < sum(part.numel() for part in tensors) - weight.numel() <= 2


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("optimizer", [geobis.SGD, geobis.Adam, geobis.Muon])
@pytest.mark.parametrize(
    "patterns",
    [
        {"orthogonal": dict.fromkeys(PATTERNS, {"gain": True})},  # noqa: RUF024
        {"orthogonal": {"tall.weight": {"radius": "start", "split": [4, 2, 1]}}},
        {"isospectral": {"tall.weight": {"gain": True, "side": "both", "split": [4, 3]}}},
        {"sphere": {"[st]*.weight": {"radius": "start", "shape": (1, -1)}}},
        {"sphere": {"wide.weight": {"radius": 0.5, "dim": 0}}},
        {"fixed_norm": {"*e.weight": {}, "tall.weight": {"split": [4, 3]}}},
    ],
    ids=str,
)
def test_a_new_process_resumes_to_the_bit(patterns, optimizer, dtype):
    def start(weights=None):
        model = Network().to(dtype)
        if weights:
            model.load_state_dict(weights)
        return model, optimizer(geobis.param_groups(model, **patterns), lr=0.02)

    model, stepper = start()
    train(model, stepper, range(20))
    weights, state = saved_and_loaded([model.state_dict(), stepper.state_dict()])
    resumed, fresh = start(weights)
    fresh.load_state_dict(state)
    assert_identical(train(resumed, fresh, range(20, 25)), train(model, stepper, range(20, 25)))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"design": "bernoulli"}, "square.weight.*design='bernoulli'.*partition"),
        ({"scores": "proxy"}, "scores='proxy'.*sign"),
        ({"statistics": True}, "statistics=True.*sign"),
        ({"euclidean_lr": -1}, "euclidean_lr=-1"),
        ({"momentum": 1}, "momentum=1"),
        ({"manifold": "lorentz"}, "lorentz.*geobis.Adam"),
    ],
)
def test_what_a_sign_cannot_do_is_refused(options, message):
    with pytest.raises(ValueError, match=message):
        build(geobis.Muon, **options)


@pytest.mark.parametrize("touched", [[3], [0, 3, 5, 8, 9]])
def test_a_sparse_gradient_moves_its_own_rows_alone(touched):
    table = nn.Embedding(12, 6, sparse=True)
    optimizer = geobis.Muon(geobis.param_groups(table, sphere="weight"), cell_size=3)
    before = table.weight.detach().clone()
    (table(torch.tensor(touched)) * torch.randn(len(touched), 6)).sum().backward()
    optimizer.step()
    assert (table.weight != before).any(1).nonzero().flatten().tolist() == touched
    assert (table.weight - before).norm().item() == pytest.approx(0.04 * len(touched) ** 0.5, 0.01)

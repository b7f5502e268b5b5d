"""What a step means."""

import itertools

import geoopt
import pymanopt
import pytest
import torch
from torch import nn
from torch.testing import assert_close

import geobis
from tests.support import (
    DESIGNS,
    RETRACTIONS,
    SAMPLED,
    after,
    assert_identical,
    assert_mean,
    directions,
    orthogonality_error,
    orthonormal,
    riemannian_gradient,
)


def problem(*shape, dtype=torch.float64):
    return orthonormal(*shape, dtype=dtype), torch.randn(shape, dtype=dtype)


@pytest.mark.parametrize("optimizer", [geobis.SGD, geobis.Adam])
@pytest.mark.parametrize("shape", [(5, 5), (7, 3), (3, 7)])
@pytest.mark.parametrize(
    "options",
    [
        *({"design": design} for design in DESIGNS),
        *(
            {"design": design, "blocks": blocks, "budget": 2}
            for design in ("bernoulli", "pivotal")
            for blocks in ("matchings", "rows", "columns")
        ),
        {"design": "bernoulli", "scores": "proxy"},
        {"design": "pivotal", "scores": "proxy", "blocks": "matchings", "budget": 2},
        {"design": "bernoulli", "floor": 0.1},
        {"design": "bernoulli", "share_budget": True},
    ],
    ids=lambda options: "-".join(map(str, options.values())),
)
def test_the_mean_step_is_the_dense_step(options, shape, optimizer):
    start, gradient = problem(*shape)
    expected = riemannian_gradient(start, gradient)
    if optimizer is geobis.Adam:
        expected = directions(start, gradient, 1, optimizer, design="dense")[0]
    draws = 160 if options["design"] == "dpp" else 2000
    assert_mean(directions(start, gradient, draws, optimizer, **options), expected)


@pytest.mark.parametrize("design", ["dense", "partition", "matching"])
@pytest.mark.parametrize("shape", [(5, 5), (6, 2), (2, 6), (1, 1)])
def test_the_mean_unitary_step_is_the_riemannian_gradient(design, shape):
    start, gradient = problem(*shape, dtype=torch.complex128)
    assert_mean(
        directions(start, gradient, 2000, design=design), riemannian_gradient(start, gradient)
    )


@pytest.mark.parametrize("budget", [2, 12])
@pytest.mark.parametrize("design", ["bernoulli", "pivotal", "uniform", "partition"])
def test_the_second_moment_is_the_closed_form(design, budget):
    start, gradient = problem(6, 6)
    generator = (gradient @ start.T - start @ gradient.T) / 2
    norms = (2**0.5 * generator[*torch.triu_indices(6, 6, 1)].abs()).sort(descending=True).values
    capped = next(m for m in range(budget) if norms[m] * (budget - m) < norms[m:].sum())
    expected = norms[:capped].square().sum() + norms[capped:].sum() ** 2 / (budget - capped)
    if design in ("uniform", "partition"):
        # Cells of 2 hold 3 of the 15 pairs, and cells of at most 5 split 6 rows in half.
        expected = (
            norms.square().sum() * 15 / (budget if design == "uniform" else {2: 3, 12: 6}[budget])
        )
    squares = directions(start, gradient, 4000, design=design, budget=budget).square().sum((1, 2))
    assert_mean(squares, expected, slack=1e-3)

    weight = nn.Parameter(start.clone())
    optimizer = geobis.SGD([("weight", weight)], design=design, budget=budget, statistics=True)
    weight.grad = gradient
    optimizer.step()
    statistics = optimizer.statistics()
    assert statistics["weight/second_moment"] == pytest.approx(float(expected))
    uniform = float(norms.square().sum() * 15 / budget)
    ratio = 1 if design == "partition" else float(expected) / uniform
    assert statistics["weight/ratio_to_uniform"] == pytest.approx(ratio)
    assert statistics["weight/constraint_error"] < 1e-14
    assert design != "pivotal" or statistics["weight/blocks"] == budget
    assert all(type(value) is float for value in statistics.values())


@pytest.mark.parametrize("shape", [(6, 6), (9, 4), (5, 1)])
@pytest.mark.parametrize(
    ("retraction", "manifold"),
    [("qr", geoopt.EuclideanStiefel), ("exp", geoopt.EuclideanStiefelExact)],
)
def test_dense_sgd_follows_geoopt_step_for_step(shape, retraction, manifold):
    start, gradients = orthonormal(*shape), torch.randn(10, *shape).double()
    peer = geoopt.ManifoldParameter(start.clone(), manifold=manifold())
    optimizer = geoopt.optim.RiemannianSGD([peer], lr=0.3)
    for gradient in gradients:
        peer.grad = gradient.clone()
        optimizer.step()
    ours = after(start, gradients, lr=0.3, design="dense", retraction=retraction)
    assert_close(ours, torch.Tensor(peer.data), atol=1e-9, rtol=0)


@pytest.mark.parametrize("shape", [(6, 6), (9, 4)])
def test_the_polar_step_is_pymanopts(shape):
    start, gradient = problem(*shape)
    manifold = pymanopt.manifolds.Stiefel(*shape, retraction="polar")
    expected = manifold.retraction(
        start.numpy(), -0.3 * manifold.projection(start.numpy(), gradient.numpy())
    )
    assert_close(after(start, [gradient], lr=0.3, retraction="polar"), torch.from_numpy(expected))


@pytest.mark.parametrize("dtype", [torch.float64, torch.complex128])
@pytest.mark.parametrize("shape", [(6, 6), (9, 4), (140, 140)])
def test_the_cayley_step_is_the_dense_formula(shape, dtype):
    start, gradient = problem(*shape, dtype=dtype)
    identity = torch.eye(shape[0], dtype=dtype)
    product = (2 * identity - start @ start.mH) @ gradient @ start.mH
    half = 0.3 * (product - product.mH) / 4
    expected = torch.linalg.solve(identity + half, (identity - half) @ start)
    assert_close(after(start, [gradient], lr=0.3, design="dense"), expected)


@pytest.mark.parametrize("lr", [0, 1e-4, 0.1, 1.0, 30.0])
@pytest.mark.parametrize("rank", [1, 20])
def test_a_long_matrix_takes_the_qr_step_however_far(rank, lr):
    start = orthonormal(200, 20)
    gradient = torch.randn(200, rank).double() @ torch.randn(rank, 20).double()
    gradient *= 15 / gradient.norm()
    factor, triangle = torch.linalg.qr(start - lr * riemannian_gradient(start, gradient))
    ours = after(start.float(), [gradient.float()], lr=lr)
    assert_close(ours.double(), factor * triangle.diagonal().sign(), atol=2e-5, rtol=0)
    assert orthogonality_error(ours) < 1e-6


@pytest.mark.parametrize("retraction", RETRACTIONS)
def test_a_single_rotation_turns_as_its_retraction_does(retraction):
    start, gradient = problem(2, 2)
    dense = after(start, [gradient], lr=0.5, retraction=retraction)
    assert_close(after(start, [gradient], lr=0.5, retraction=retraction, design="bernoulli"), dense)


@pytest.mark.parametrize(
    ("manifold", "shape"),
    [
        ("orthogonal", (60, 60)),
        ("orthogonal", (400, 5)),
        ("orthogonal", (40, 70)),
        ("grassmann", (400, 5)),
        ("sphere", (9, 50)),
    ],
)
def test_adams_rate_is_the_size_of_an_entrys_step(manifold, shape):
    start = geobis.project_(torch.randn(shape).double(), manifold)
    moves = directions(start, 1e4 * torch.randn(shape).double(), 1, geobis.Adam, manifold=manifold)
    assert moves.square().mean().sqrt() == pytest.approx(1, abs=0.1)


def test_sgd_momentum_is_taken_before_the_projection():
    start, gradients = orthonormal(5, 3), torch.randn(2, 5, 3).double()
    moved = (start - after(start, gradients, lr=1e-8, momentum=0.5)) / 1e-8
    assert_close(
        moved, riemannian_gradient(start, 1.5 * gradients[0] + gradients[1]), atol=1e-6, rtol=0
    )


@pytest.mark.parametrize("shape", [(6, 6), (9, 4)])
def test_projected_momentum_follows_geoopt_step_for_step(shape):
    start, gradients = orthonormal(*shape), torch.randn(10, *shape).double()
    # geoopt starts its momentum at the first gradient, and then adds that again.
    gradients[0] = 0
    peer = geoopt.ManifoldParameter(start.clone(), manifold=geoopt.EuclideanStiefel())
    optimizer = geoopt.optim.RiemannianSGD([peer], lr=0.1, momentum=0.9)
    for gradient in gradients:
        peer.grad = gradient.clone()
        optimizer.step()
    ours = after(start, gradients, lr=0.1, momentum=0.9, retraction="qr")
    assert_close(ours, torch.Tensor(peer.data), atol=1e-9, rtol=0)


@pytest.mark.parametrize("dtype", [torch.float32, torch.complex128])
@pytest.mark.parametrize(
    ("ours", "theirs", "options"),
    [
        (geobis.Adam, torch.optim.AdamW, {"weight_decay": 0.1}),
        (geobis.SGD, torch.optim.SGD, {"momentum": 0.9}),
        (geobis.Adam, torch.optim.AdamW, {"weight_decay": 0.1, "maximize": True}),
        (geobis.SGD, torch.optim.SGD, {"maximize": True}),
        (geobis.SGD, torch.optim.SGD, {"momentum": 0.9, "nesterov": True}),
        (geobis.SGD, torch.optim.SGD, {"momentum": 0.9, "nesterov": True, "maximize": True}),
    ],
)
def test_euclidean_groups_step_as_torch_does(ours, theirs, options, dtype):
    stored = torch.randn(4, 6, dtype=dtype)
    for start in (stored, stored.T):
        gradients = torch.randn(5, *start.shape, dtype=dtype)
        expected = after(start, gradients, theirs, lr=0.1, **options)
        assert_close(
            after(start, gradients, ours, lr=0.1, manifold="euclidean", **options), expected
        )


@pytest.mark.parametrize("design", DESIGNS[1:])
def test_draws_depend_on_seed_parameter_and_step_alone(design):
    start, gradient = problem(12, 12)

    def moves(seed):
        weights = [nn.Parameter(start.clone()) for _ in "12"]
        optimizer, result = geobis.SGD(weights, lr=1e-9, design=design, seed=seed), []
        for _ in "12":
            for weight in weights:
                weight.data.copy_(start)
                weight.grad = gradient
            optimizer.step()
            result += [weight.detach() - start for weight in weights]
        return result

    state, first = torch.get_rng_state(), moves(0)
    assert torch.equal(state, torch.get_rng_state())
    torch.manual_seed(5)
    assert_identical(moves(0), first)
    assert not any(torch.equal(*pair) for pair in itertools.combinations(first + moves(1), 2))


@pytest.mark.parametrize("design", DESIGNS)
@pytest.mark.parametrize("shape", [(7, 7), (9, 4)])
def test_under_adam_one_loud_matrix_of_a_batch_leaves_the_others_alone(design, shape):
    start, gradient = problem(3, *shape)
    loud = gradient * torch.tensor([1, 1, 1e6])[:, None, None]
    ends = [
        after(start, [g], geobis.Adam, design=design, shape=start.shape) for g in (gradient, loud)
    ]
    assert torch.equal(ends[0][:2], ends[1][:2])


@pytest.mark.parametrize("design", sorted(set(SAMPLED) - {"uniform"}))
def test_a_shared_budget_goes_where_the_gradient_is(design):
    quiet, loud = nn.Parameter(orthonormal(6, 6)), nn.Parameter(orthonormal(9, 4))
    before = quiet.detach().clone()
    optimizer = geobis.SGD(
        [quiet, loud], design=design, budget=5, share_budget=True, statistics=True
    )
    quiet.grad, loud.grad = 1e-9 * torch.randn_like(quiet), torch.randn_like(loud)
    optimizer.step()
    assert torch.equal(quiet, before)
    blocks = optimizer.statistics()["parameter 1 of group 0/blocks"]
    assert blocks == pytest.approx(10, abs=6 if design == "bernoulli" else 0)


@pytest.mark.parametrize("retraction", RETRACTIONS)
@pytest.mark.parametrize("lr", [1e4, 1e6, 1e9])
def test_a_huge_gradient_with_no_tangent_part_stays_on_the_manifold(retraction, lr):
    weight = nn.Parameter(orthonormal(100, 16).float())
    optimizer = geobis.SGD([weight], lr=lr, retraction=retraction)
    for _ in range(40):
        weight.grad = weight.detach().clone()
        optimizer.step()
        # Steps of a million times the gradient magnify its rounding, but that must not build up.
        assert orthogonality_error(weight) < 1e-3


def test_the_qr_step_survives_a_rounding_error_that_cancels_the_point():
    start = torch.eye(300, 4) * (1 + 2**-15)
    end = after(start, [-(2.0**14) * torch.eye(300, 4)], lr=1 + 2**-15)
    assert_close(end, torch.eye(300, 4))

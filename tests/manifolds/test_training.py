"""Curvature, rotations, positive-definite and fixed-rank matrices, and the complex sphere."""

import copy

import geoopt
import pymanopt
import pytest
import torch
from scipy.optimize import minimize
from scipy.spatial.transform import Rotation
from torch import nn
from torch.testing import assert_close

import geobis
from tests.support import after, assert_identical, orthonormal, random_point

RULES = [(geobis.SGD, {"momentum": 0.8}), (geobis.Adam, {})]
CASES = {
    "poincare": ({"curvature": 0.3}, torch.float64),
    "lorentz": ({"curvature": 2.5}, torch.float64),
    "sphere": ({}, torch.complex128),
    "rotation": ({}, torch.float64),
    "spd": ({}, torch.float64),
    "simplex": ({}, torch.float64),
    "fixed-rank": ({"rank": 2}, torch.float64),
}


def point_on(manifold, dtype=None, size=5):
    options, usual = CASES[manifold]
    noise = torch.randn(size, size, dtype=dtype or usual) / 4
    noise = noise @ noise.T + torch.eye(size) / 2 if manifold == "spd" else noise
    noise = noise.softmax(1) if manifold == "simplex" else noise
    return geobis.project_(noise, manifold, **options)


@pytest.mark.usefixtures("each_backend")
@pytest.mark.parametrize("manifold", ["poincare", "lorentz", "spd"])
def test_a_step_follows_geoopts_geodesic(manifold):
    peer = {
        "poincare": geoopt.PoincareBall(torch.tensor(0.3).double()),
        "lorentz": geoopt.Lorentz(torch.tensor(0.4, dtype=torch.float64)),
        "spd": geoopt.SymmetricPositiveDefinite(),
    }[manifold]
    start, gradient = point_on(manifold), torch.randn(5, 5).double()
    slope = gradient.clone()
    if manifold == "lorentz":
        slope[:, 0] *= -1
    riemannian = peer.proju if manifold == "lorentz" else peer.egrad2rgrad
    expected = peer.expmap(start, -0.3 * riemannian(start, slope))
    found = after(start, [gradient], lr=0.3, manifold=manifold, **CASES[manifold][0])
    assert_close(found, expected, atol=1e-6, rtol=0)


@pytest.mark.parametrize("shape", [(7, 5), (5, 9), (3, 3)])
def test_a_step_at_a_fixed_rank_is_pymanopts(shape):
    peer, gradient = pymanopt.manifolds.FixedRankEmbedded(*shape, 2), torch.randn(shape).double()
    start = geobis.project_(torch.randn(shape).double(), "fixed-rank", rank=2)
    left, values, right = (part.numpy() for part in torch.linalg.svd(start))
    point = left[:, :2], values[:2], right[:2]
    left, values, right = peer.retraction(point, peer.projection(point, -0.3 * gradient.numpy()))
    found = after(start, [gradient], lr=0.3, manifold="fixed-rank", rank=2)
    assert_close(found, torch.from_numpy(left * values @ right))


@pytest.mark.usefixtures("each_backend")
@pytest.mark.parametrize(("rule", "settings"), RULES)
@pytest.mark.parametrize("options", [{}, {"budget": 2}, {"gain": True}, {"dim": 0}], ids=str)
def test_the_complex_sphere_is_the_real_one_of_twice_the_length(rule, settings, options):
    def real(tensor):
        return torch.view_as_real(tensor.T if "dim" in options else tensor).flatten(1)

    start, gradients = point_on("sphere"), torch.randn(4, 5, 5, dtype=torch.complex128)
    start = start.T.contiguous() if "dim" in options else start
    settings = {"lr": 0.1, "manifold": "sphere", **settings, **options}
    expected = after(real(start), map(real, gradients), rule, **settings | {"dim": None})
    assert_close(real(after(start, gradients, rule, **settings)), expected)


@pytest.mark.parametrize("manifold", ["poincare", "lorentz", "sphere", "simplex"])
def test_a_sparse_gradient_moves_its_rows_as_a_dense_one_does(manifold):
    gradient = torch.randn_like(start := point_on(manifold))
    gradient[1::2] = 0
    options = {"lr": 0.1, "manifold": manifold, **CASES[manifold][0]}
    sparse = after(start, [gradient.to_sparse(1)], geobis.Adam, **options)
    assert_close(sparse, after(start, [gradient], geobis.Adam, **options))
    assert sparse[1::2].equal(start[1::2])


@pytest.mark.parametrize(("rule", "settings"), RULES)
@pytest.mark.parametrize("manifold", CASES)
def test_each_rule_finds_a_target_and_resumes_exactly(manifold, rule, settings):
    def train(weight, optimizer, steps):
        for _ in range(steps):
            weight.grad = weight.detach() - target
            optimizer.step()

    target, weights = point_on(manifold), [nn.Parameter(point_on(manifold)) for _ in "12"]
    options = {"lr": 0.05, "manifold": manifold, **settings, **CASES[manifold][0]}
    first, second = (rule([weight], **options) for weight in weights)
    train(weights[0], first, 700 if manifold == "simplex" else 350)
    assert weights[0].dist(target) < 1e-3
    weights[1].data.copy_(weights[0])
    second.load_state_dict(copy.deepcopy(first.state_dict()))
    target = point_on(manifold)
    for weight, optimizer in zip(weights, (first, second), strict=True):
        train(weight, optimizer, 3)
    assert_identical(*weights)


@pytest.mark.parametrize(("rule", "settings"), RULES)
@pytest.mark.parametrize("lr", [1.0, 1e12])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_a_matrix_stays_positive_definite_at_any_rate(dtype, lr, rule, settings):
    weight = nn.Parameter(torch.eye(6, dtype=dtype).repeat(3, 1, 1))
    optimizer = rule([weight], lr, manifold="spd", shape=(3, 6, 6), **settings)
    for _ in range(100):
        pushes = torch.eye(6), -torch.eye(6), torch.randn(6, 6)
        weight.grad = torch.stack(pushes).to(dtype) * torch.rand(6, dtype=dtype)
        optimizer.step()
        assert weight.equal(weight.mT)
        assert torch.linalg.eigvalsh(weight.double()).min() > 0
    assert geobis.constraint_error(weight, "spd", weight.shape) == 0


def test_a_covariance_with_a_condition_number_of_1e8_is_found():
    basis = orthonormal(8, 8)
    covariance = geobis.project_(basis * torch.logspace(-8, 0, 8) @ basis.T, "spd")
    weight = nn.Parameter(torch.eye(8).double())
    optimizer = geobis.SGD([weight], lr=0.5, manifold="spd")
    for _ in range(100):
        optimizer.zero_grad()
        (weight.logdet() + torch.linalg.solve(weight, covariance).trace()).backward()
        optimizer.step()
    assert geobis.distance(weight, covariance, "spd") < 1e-5


def test_the_nearest_rotation_is_scipys():
    matrices = torch.randn(50, 3, 3).double()
    expected = [Rotation.align_vectors(each.T, torch.eye(3))[0].as_matrix() for each in matrices]
    found = geobis.project_(matrices.clone(), "rotation", (-1, 3, 3))
    assert_close(found, torch.stack(list(map(torch.from_numpy, expected))))


@pytest.mark.parametrize("rule", [geobis.Adam, geobis.Muon])
def test_a_rotation_steps_as_an_orthogonal_matrix_does(rule):
    start, gradients = point_on("rotation"), torch.randn(20, 5, 5).double()
    assert_identical(
        after(start, gradients, rule, manifold="rotation"), after(start, gradients, rule)
    )


def test_param_groups_knows_them_and_refuses_a_reflection():
    model = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 6), nn.Embedding(9, 3))
    patterns = {"fixed_rank": {"1.weight": {"rank": 2}}, "lorentz": {"2.*": {"curvature": 4}}}
    geobis.Adam(geobis.param_groups(model, rotation="0.weight", **patterns))
    assert model[0].weight.det().item() == pytest.approx(1, abs=1e-5)
    assert torch.linalg.matrix_rank(model[1].weight) == 2
    assert_close(model[2].weight.square() @ torch.tensor([1.0, -1, -1]), torch.full((9,), 0.25))
    model[0].weight.data[0] *= -1
    with pytest.raises(ValueError, match="determinant of −1"):
        geobis.param_groups(model, rotation="0.weight")
    with pytest.raises(ValueError, match="determinant of −1"):
        geobis.SGD([model[0].weight], manifold="rotation")


@pytest.mark.parametrize(
    ("start", "options", "message"),
    [
        (torch.eye(3), {"curvature": 2}, "curvature is for"),
        (torch.eye(3), {"rank": 2}, "rank is for"),
        (torch.eye(3), {"manifold": "fixed-rank"}, "rank=None"),
        (torch.eye(3), {"manifold": "fixed-rank", "rank": 2}, "project_.*rank=2"),
        (torch.eye(3) / 2, {"manifold": "poincare", "curvature": 9}, "project_.*curvature=9"),
        (torch.eye(3) / 2, {"manifold": "poincare", "curvature": -2}, "curvature=-2"),
        (torch.eye(3), {"manifold": "spd", "budget": 1}, "only design='dense'"),
        (torch.ones(3, 3), {"manifold": "spd"}, "positive definite"),
        (torch.eye(3)[:2], {"manifold": "spd"}, "square"),
        (torch.eye(3)[:2], {"manifold": "rotation"}, "takes square matrices"),
    ],
)
def test_what_does_not_fit_is_refused(start, options, message):
    with pytest.raises(ValueError, match=message):
        geobis.Adam([nn.Parameter(start)], **options)


def test_a_groups_own_rank_and_a_unit_curvature_change_nothing():
    for manifold, label in (("orthogonal", {"rank": 8}), ("lorentz", {"curvature": 1})):
        weight = nn.Parameter(geobis.project_(torch.randn(3, 3), manifold))
        expected = after(weight.detach(), [torch.ones(3, 3)], manifold=manifold)
        weight.grad = torch.ones(3, 3)
        geobis.SGD([{"params": [weight], **label}], manifold=manifold).step()
        assert weight.equal(expected)


def minimised(rule, start, loss, manifold, steps, **settings):
    optimizer = rule([weight := nn.Parameter(start.clone())], manifold=manifold, **settings)

    def closure():
        optimizer.zero_grad()
        (value := loss(weight)).backward()
        return value

    for _ in range(steps):
        optimizer.step(closure)
    return weight.detach()


SOLVERS = [(geobis.SGD, {"lr": 0.3}, 500), (geobis.Adam, {"lr": 0.02}, 500), (geobis.LBFGS, {}, 1)]


@pytest.mark.parametrize(("rule", "settings", "steps"), SOLVERS)
def test_a_minimum_on_the_simplexs_boundary_is_scipys(rule, settings, steps):
    target, start = torch.tensor([0.9, 0.5, -0.4, 0.0]).double(), torch.full((4,), 0.25).double()
    rules = {"bounds": [(0, 1)] * 4, "constraints": {"type": "eq", "fun": lambda x: x.sum() - 1}}
    best = torch.from_numpy(minimize(lambda x: ((x - target.numpy()) ** 2).sum(), start, **rules).x)
    assert_close(geobis.project_(target.clone(), "simplex"), best, atol=1e-6, rtol=0)
    found = minimised(
        rule, start, lambda x: (x - target).square().sum(), "simplex", steps, **settings
    )
    assert_close(found, best, atol=2e-3, rtol=0)


@pytest.mark.parametrize(("rule", "settings", "steps"), SOLVERS)
def test_a_hermitian_covariance_is_found(rule, settings, steps):
    covariance = random_point("spd", (4, 4), torch.complex128)

    def loss(x):
        return torch.linalg.slogdet(x)[1] + torch.linalg.solve(x, covariance).trace().real

    found = minimised(rule, torch.eye(4, dtype=torch.complex128), loss, "spd", steps, **settings)
    assert_close(found, covariance, atol=2e-3, rtol=0)

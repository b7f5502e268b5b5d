"""L-BFGS against closed forms, the dense BFGS formula, and pymanopt on its kinds of problem."""

import copy
import io
import math

import pymanopt
import pytest
import torch
from torch import nn
from torch.testing import assert_close

import geobis
from geobis.solvers.history import History
from tests.support import assert_identical, orthonormal


def noise(*shape, dtype=torch.float64):
    return torch.randn(shape, dtype=dtype)


def closure_of(loss, *weights):
    def closure():
        (value := loss(*weights)).backward()
        return value

    return closure


def solve(loss, start, manifold, **options):
    weight = nn.Parameter(start.clone())
    optimizer = geobis.LBFGS([weight], manifold=manifold, **options)
    optimizer.step(closure_of(loss, weight))
    return weight.detach(), optimizer.result


def test_the_direction_is_that_of_the_dense_formula():
    hessian = (root := noise(6, 9)) @ root.T
    history, steps = History(History.empty(gradient := noise(6), 4)), noise(7, 6)
    for step in steps:
        history.add(step, hessian @ step)
        history.add(step, -step)
    identity, last = torch.eye(6).double(), hessian @ steps[-1]
    inverse = identity * (steps[-1] @ last) / (last @ last)
    for step in steps[-4:]:
        weight = 1 / (step @ hessian @ step)
        mix = identity - weight * step.outer(hessian @ step)
        inverse = mix @ inverse @ mix.T + weight * step.outer(step)
    assert_close(history.applied(gradient), inverse @ gradient)


def test_a_quadratic_takes_about_as_many_evaluations_as_it_has_eigenvalues():
    values = torch.logspace(0, 3, 6).double().repeat(5)
    start = noise(30)
    # The evaluations from there to the gradient's tolerance depend on the processor's rounding.
    point, _ = solve(
        lambda x: (values * x * x).sum(), start, "euclidean", history_size=3, max_eval=13
    )
    assert (values * point * point).sum() < 1e-12 * (values * start * start).sum()


def examples():
    """Name, manifold, pymanopt's, the start's shape, and the loss."""
    manifolds, data = pymanopt.manifolds, noise(40, 8)
    gram, turned, spreads = data.T @ data / 40, data @ noise(8, 8), noise(5, 4, 9)
    others = 1 - torch.eye(6).double()

    def karcher(x):
        roots = torch.linalg.solve(torch.linalg.cholesky(x), spreads)
        return torch.linalg.svdvals(roots).log().square().sum()

    return {
        "eigenvector": ("sphere", manifolds.Sphere(8), (8,), lambda x: -x @ gram @ x),
        "subspace": (
            "grassmann",
            manifolds.Grassmann(8, 3),
            (8, 3),
            lambda x: -(x * (gram @ x)).sum(),
        ),
        "pca": (
            "orthogonal",
            manifolds.Stiefel(8, 2),
            (8, 2),
            lambda x: (data - data @ x @ x.T).norm(),
        ),
        "rotations": (
            "rotation",
            manifolds.SpecialOrthogonalGroup(8),
            (8, 8),
            lambda x: (data @ x - turned).square().mean(),
        ),
        "correlations": (
            "columns",
            manifolds.Oblique(3, 8),
            (3, 8),
            lambda x: (x.T @ x - gram).square().sum(),
        ),
        "packing": (
            "columns",
            manifolds.Oblique(3, 6),
            (3, 6),
            lambda x: (5 * (x.T @ x) * others).flatten().logsumexp(0),
        ),
        "mean": ("spd", manifolds.SymmetricPositiveDefinite(4), (4, 4), karcher),
    }


@pytest.mark.parametrize("name", examples())
def test_it_ends_where_pymanopt_does(name):
    manifold, peer, shape, loss = examples()[name]
    manifold, options = ("sphere", {"dim": 0}) if manifold == "columns" else (manifold, {})
    start = torch.eye(4).double() if manifold == "spd" else noise(*shape)
    geobis.project_(start, manifold, **options)
    found, result = solve(loss, start, manifold, **options)
    problem = pymanopt.Problem(peer, pymanopt.function.pytorch(peer)(lambda x: loss(x)))
    solver = pymanopt.optimizers.ConjugateGradient(verbosity=0, min_gradient_norm=1e-7)
    expected = solver.run(problem, initial_point=start.numpy()).cost
    assert [result.loss, loss(found).item()] == pytest.approx([float(expected)] * 2, abs=1e-9)
    assert result.reason == "tolerance_grad"
    assert result.evaluations < 100
    assert geobis.constraint_error(found, manifold, **options) < 1e-13


MIX = [
    ({"manifold": "euclidean"}, torch.float64),
    ({"manifold": "euclidean"}, torch.complex128),
    ({"manifold": "orthogonal", "radius": 3, "split": [1, 2]}, torch.float64),
    ({"manifold": "orthogonal", "gain": True}, torch.complex128),
    ({"manifold": "sphere", "gain": True}, torch.float64),
    ({"manifold": "sphere", "dim": 0}, torch.complex128),
    ({"manifold": "poincare", "curvature": 0.5}, torch.float64),
    ({"manifold": "lorentz", "curvature": 2}, torch.float64),
    ({"manifold": "fixed-rank", "rank": 2}, torch.float64),
]


def test_any_mix_reaches_each_nearest_point():
    groups, targets, nearest = [], [], []
    for options, dtype in MIX:
        start, target = noise(2, 9, 4, dtype=dtype) / 4
        if options["manifold"] == "lorentz":
            geobis.project_(target, **options)
        groups.append({"params": [nn.Parameter(geobis.project_(start, **options))], **options})
        targets.append(target)
        nearest.append(geobis.project_(target.clone(), **options))
    # The best scale is the mean singular value.
    nearest[3] = geobis.project_(nearest[3]) * torch.linalg.svdvals(targets[3]).mean()
    weights, unused = [group["params"][0] for group in groups], nn.Parameter(torch.eye(2).double())
    optimizer = geobis.LBFGS([*groups, {"params": [unused]}], tolerance_grad=1e-10)

    def loss(*points):
        return sum((p - t).abs().square().sum() for p, t in zip(points, targets, strict=True))

    optimizer.step(closure_of(loss, *weights))
    assert_close([*weights, unused], [*nearest, torch.eye(2).double()], atol=1e-7, rtol=0)


@pytest.mark.parametrize("side", ["input", "output", "both"])
def test_an_isospectral_weight_turns_as_far_as_its_side_allows(side):
    start, target = 30 * noise(3, 5), noise(3, 5)
    turns = [geobis.project_(noise(size, size), "rotation") for size in (3, 5)]
    target = turns[0] @ start if side != "input" else start
    target = target @ turns[1] if side != "output" else target
    found, _ = solve(lambda x: (x - target).square().sum(), start, "isospectral", side=side)
    assert_close(found, target, atol=1e-5, rtol=0)


@pytest.mark.parametrize("fault", ["loss", "gradient"])
def test_a_nan_shortens_the_step(fault):
    def loss(x):
        beyond = x.item() > 0.01
        if beyond and fault == "gradient":
            return (x - x).abs().sqrt().sum() - 1
        return (x - 0.008).square().sum() * (math.nan if beyond else 1)

    assert solve(loss, torch.zeros(1).double(), "euclidean")[0].item() == pytest.approx(0.008)


@pytest.mark.parametrize(
    ("options", "count"),
    [
        ({"max_iter": 3}, "iterations"),
        ({"max_eval": 3}, "evaluations"),
        ({"tolerance_change": 0.1}, ""),
    ],
)
def test_it_says_why_it_stopped(options, count):
    matrix, start = noise(30, 30), orthonormal(30, 3)
    _, result = solve(lambda x: (matrix @ x).square().sum(), start, "orthogonal", **options)
    assert result.reason == next(iter(options))
    assert getattr(result, count, 3) == 3


def test_float32_stalls_at_the_optimum():
    matrix, start = torch.randn(30, 30), orthonormal(30, 3, dtype=torch.float32)
    found, result = solve(lambda x: -(matrix @ x).square().sum(), start, "grassmann")
    best = torch.linalg.svdvals(matrix.double())[:3].square().sum()
    assert (result.reason, result.loss) == ("stalled", pytest.approx(-best.item(), rel=1e-5))
    assert result.evaluations < 250
    assert geobis.constraint_error(found) < 1e-6


def test_a_wrong_gradient_or_an_error_leaves_no_worse_point():
    start, target = orthonormal(6, 3), noise(6, 3)
    found, result = solve(lambda x: ((2 * x.detach() - x) * target).sum(), start, "orthogonal")
    assert (found * target).sum() <= (start * target).sum()
    assert result.reason == "stalled"
    weight, seen = nn.Parameter(start.clone()), []

    def loss(x):
        if len(seen) == 4:
            raise KeyboardInterrupt
        seen.append((x * target).sum())
        return seen[-1]

    with pytest.raises(KeyboardInterrupt):
        geobis.LBFGS([weight]).step(closure_of(loss, weight))
    assert (weight * target).sum() == min(seen) < seen[0]


def test_short_steps_and_a_checkpoint_give_the_run_of_one_long_step():
    matrix, start = noise(12, 12), orthonormal(12, 3)

    def loss(x):
        return (matrix @ x).pow(4).sum()

    weight, stored = nn.Parameter(start.clone()), io.BytesIO()
    optimizer = geobis.LBFGS([weight], max_iter=4)
    assert optimizer.step(closure_of(loss, weight)) == loss(start)
    torch.save(optimizer.state_dict(), stored)
    resumed = geobis.LBFGS([weight])
    resumed.load_state_dict(torch.load(io.BytesIO(stored.getvalue())))
    assert_identical(resumed, copy.deepcopy(optimizer))
    resumed.step(closure_of(loss, weight))
    assert_close(weight.detach(), solve(loss, start, "orthogonal", max_iter=8)[0])
    for ours, theirs in ((resumed, geobis.SGD([weight])), (geobis.SGD([weight]), resumed)):
        with pytest.raises(ValueError, match="saved by"):
            ours.load_state_dict(theirs.state_dict())


def test_a_state_of_format_1_loads():
    pair = {"steps": torch.ones(1, 1), "changes": torch.full((1, 1), 4.0)}
    group = {"params": [0], "manifold": "euclidean", "shape": None, "side": "input"}
    group |= {"max_iter": 1, "max_eval": None, "history_size": 50, "optimizer": "LBFGS"}
    group |= {"tolerance_grad": 1e-7, "tolerance_change": 0.0, "format_version": 1}
    optimizer = geobis.LBFGS([weight := nn.Parameter(torch.tensor([7.0]))], manifold="euclidean")
    history = {**pair, "products": torch.full((1, 1), 4.0)}
    optimizer.load_state_dict({"state": {"history": history}, "param_groups": [group]})
    optimizer.step(closure_of(lambda x: 2 * x.square().sum(), weight))
    assert (weight.item(), optimizer.result.evaluations) == (0, 2)


@pytest.mark.parametrize(
    ("group", "options", "message"),
    [
        ({}, {"lr": 1}, "takes no lr"),
        ({}, {"design": "dense"}, "design is not an option"),
        ({}, {"max_iter": 0}, "max_iter=0"),
        ({}, {"manifold": "stiefel"}, "manifold='stiefel'"),
        ({}, {"radius": 2}, "not on manifold"),
        ({"max_iter": 5}, {}, "max_iter holds for all groups"),
        ({"weight_decay": 0.1}, {}, "no weight_decay"),
        ({"params": [nn.Parameter(torch.eye(2).half())]}, {}, "float32 or wider"),
    ],
)
def test_bad_options_are_named(group, options, message):
    with pytest.raises(ValueError, match=message):
        geobis.LBFGS([{"params": [nn.Parameter(torch.eye(2))], **group}], **options)


def test_a_bad_closure_is_named_and_changes_nothing():
    optimizer = geobis.LBFGS([weight := nn.Parameter(torch.eye(2))])
    for closure, message in [
        (None, "needs a closure"),
        (weight.sum, "no gradient"),
        (lambda: weight.sum().backward(), "returned None"),
        (closure_of(lambda x: x.log().sum(), weight), "not finite"),
    ]:
        with pytest.raises(ValueError, match=message):
            optimizer.step(closure)
    assert weight.equal(torch.eye(2))
    assert not optimizer.state


def test_a_nan_gradient_is_not_taken_for_convergence_on_spd():
    with pytest.raises(ValueError, match="not finite"):
        solve(lambda x: (x - x).sqrt().sum(), torch.eye(2), "spd")


@pytest.mark.parametrize("seed", range(4))
def test_a_float32_result_is_polished_in_float64_and_the_reason_is_true(seed):
    torch.manual_seed(seed)
    matrix, point = noise(12, 12), orthonormal(12, 3, dtype=torch.float32)
    for dtype, tolerance in [(torch.float32, 1e-3), (torch.float64, 1e-8), (torch.float64, 1e-12)]:
        point, result = solve(
            lambda x: -(matrix.to(x) @ x).square().sum(),
            point.to(dtype),
            "grassmann",
            tolerance_grad=tolerance,
        )
        assert (result.reason == "tolerance_grad") == (result.gradient <= tolerance)
    assert result.gradient <= 1e-8


def test_a_fixed_rank_grows_from_zero():
    target = torch.block_diag(torch.zeros(3, 3), torch.ones(3, 3)).double()
    found, _ = solve(lambda x: (x - target).square().sum(), 0 * target, "fixed-rank", rank=2)
    assert_close(found, target, atol=1e-6, rtol=0)


def test_a_closure_may_reuse_its_gradients_memory():
    weight, buffer = nn.Parameter(torch.ones(2).double()), torch.empty(2).double()

    def closure():
        weight.grad = buffer.copy_(weight.detach() * torch.tensor([1, 1000]))
        return buffer @ weight.detach() / 2

    (optimizer := geobis.LBFGS([weight], max_iter=9, manifold="euclidean")).step(closure)
    assert optimizer.result.reason == "tolerance_grad"


def test_pytorchs_order_of_arguments_is_refused():
    with pytest.raises(ValueError, match="max_iter=20"):
        geobis.LBFGS([nn.Parameter(torch.eye(2))], 1, 20)


def test_a_search_that_is_cut_short_goes_on_in_the_next_step():
    target, start = (geobis.project_(noise(6), "sphere", radius=0.01) for _ in "12")
    optimizer = geobis.LBFGS([x := nn.Parameter(start)], max_eval=2, manifold="sphere", radius=0.01)
    for _ in range(100):
        optimizer.step(closure_of(lambda x: (x - target).square().sum(), x))
    assert optimizer.result.loss < 1e-12
    with pytest.raises(ValueError, match="not finite"):
        optimizer.step(closure_of(lambda x: x.sum() * math.nan, x))
    assert optimizer.result is None


@pytest.mark.parametrize("seed", range(4))
def test_a_solve_that_only_rounding_stops_has_converged_and_one_at_a_kink_has_not(seed):
    torch.manual_seed(seed)
    matrix, point = 1e6 * noise(30, 30), orthonormal(30, 3)
    best = torch.linalg.svdvals(matrix)[:3].square().sum().item()
    for _ in "12":
        point, result = solve(lambda x: -(matrix @ x).square().sum(), point, "grassmann")
        assert (result.reason, result.loss) == ("tolerance_change", pytest.approx(-best, rel=1e-13))
    _, result = solve(lambda x: 1 + (matrix[:, :3] @ x).abs().max(), noise(3), "euclidean")
    assert result.reason == "stalled"


def test_a_fixed_norm_ends_along_the_target_at_the_norm_of_its_start():
    start, target = noise(6, 4), noise(6, 4)
    found, _ = solve(lambda x: (x - target).square().sum(), start, "fixed-norm")
    assert_close(found, target * start.norm() / target.norm(), atol=1e-6, rtol=0)


@pytest.mark.parametrize("shape", [(40, 3), (3, 40)])
def test_a_preconditioner_of_any_scale_takes_the_stiffness_out(shape):
    stiffness = torch.logspace(0, 5, 120).double().view(shape)
    target = orthonormal(*shape)
    start = geobis.project_(target + noise(*shape) / 30)

    def loss(x):
        return (stiffness * (x - target) ** 2).sum()

    _, plain = solve(loss, start, "orthogonal")
    for scale in (1e-3, 1e3):
        inverse = {"preconditioner": lambda parts, k=scale: [k * parts[0] / stiffness]}
        found, result = solve(loss, start, "orthogonal", **inverse)
        assert_close(found, target, atol=1e-6, rtol=0)
        assert result.evaluations < plain.evaluations / 5


@pytest.mark.parametrize(
    ("manifold", "function", "message"),
    [
        ("spd", list, "preconditioner fits the manifolds"),
        ("sphere", 3, "preconditioner is a int"),
        ("sphere", lambda parts: [parts[0][0]], r"shapes \[\(2, 2\)\]"),
        ("sphere", lambda parts: [-parts[0]], "not positive definite"),
    ],
)
def test_a_bad_preconditioner_is_named(manifold, function, message):
    with pytest.raises(ValueError, match=message):
        solve(torch.sum, torch.eye(2), manifold, preconditioner=function)


def test_a_callback_sees_each_iteration_and_may_stop_as_the_clock_may(capsys):
    matrix, weight, seen = noise(30, 30), nn.Parameter(orthonormal(30, 3)), []

    def loss(x):
        return (matrix @ x).square().sum()

    def callback(result):
        seen.append(result.iterations)
        assert result.loss == loss(weight)
        return result.iterations == 3

    optimizer = geobis.LBFGS([weight], callback=callback, progress=True)
    optimizer.step(closure_of(loss, weight))
    assert (seen, optimizer.result.reason) == ([1, 2, 3], "callback")
    assert "3/1000" in capsys.readouterr().err
    _, result = solve(loss, weight.detach(), "orthogonal", max_time=0)
    assert (result.reason, result.evaluations) == ("max_time", 1)

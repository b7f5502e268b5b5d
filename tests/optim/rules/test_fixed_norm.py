"""The manifold "fixed-norm": its views, and Muon's whitened step and growth on it."""

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import geobis
from geobis.geometry import whitening
from tests import oracle
from tests.optim.test_checkpoints import saved_and_loaded
from tests.support import after, assert_identical, orthonormal


def muon(start, gradients, **options):
    return after(start, gradients, geobis.Muon, manifold="fixed-norm", **options)


def cosine(left, right):
    return float(torch.cosine_similarity(left.flatten(), right.flatten(), 0))


@pytest.mark.usefixtures("each_backend")
@pytest.mark.parametrize("grow_to", [None, 1.1])
@pytest.mark.parametrize("cell_size", [None, 4])
@pytest.mark.parametrize("shape", [(11, 11), (9, 30), (30, 9)])
def test_it_follows_the_formula(shape, cell_size, grow_to):
    start, gradients = torch.randn(shape).double() * 0.9, torch.randn(12, *shape).double()
    gradients[:, 0] *= 10
    ours = muon(start, gradients, lr=0.1, cell_size=cell_size, grow_to=grow_to)
    assert_close(
        ours, oracle.run_muon_on_a_fixed_norm(start, gradients, 0.1, cell_size, grow_to or 0)
    )
    size = grow_to or start.square().mean().sqrt().item()
    assert ours.square().mean().sqrt().item() == pytest.approx(size)


@pytest.mark.parametrize(("rough", "error"), [(torch.float32, 1e-4), (torch.bfloat16, 1e-2)])
@pytest.mark.parametrize(
    ("shape", "cell_size"), [((64, 300), None), ((192, 192), 64), ((520, 260), 64)], ids=str
)
def test_the_defaults_follow_the_formula(two_threads, monkeypatch, shape, cell_size, rough, error):
    monkeypatch.setattr(whitening, "rough_type", lambda *_: rough)
    start, gradients = torch.randn(shape) / 20, torch.randn(5, *shape)
    expected = oracle.run_muon_on_a_fixed_norm(start, gradients, 0.04, cell_size)
    ours = muon(start, gradients)
    assert (ours - expected).norm() < error * (expected - start).norm()
    assert ours.double().norm().item() == pytest.approx(start.double().norm().item(), rel=1e-6)


def test_the_whitener_gives_back_the_sign_that_cells_lose():
    left, right = orthonormal(192, 192), orthonormal(384, 192)
    gradient = (left / torch.arange(1, 193) @ right.T).float()
    start = torch.randn(192, 384)
    first, before, last = (
        muon(start.double(), [gradient.double()] * steps, lr=1e-6) for steps in (1, 39, 40)
    )
    assert cosine(start - first, left @ right.T) < 0.85
    assert cosine(before - last, left @ right.T) > 0.95


@pytest.mark.parametrize("rank", [1, 4])
def test_a_lasting_gradient_of_low_rank_leaves_the_whitener_positive(rank):
    weight = nn.Parameter(torch.randn(192, 192))
    optimizer = geobis.Muon([weight], 1e-3, manifold="fixed-norm")
    weight.grad = torch.randn(192, rank) @ torch.randn(rank, 192)
    for _ in range(150):
        before = weight.detach().clone()
        optimizer.step()
        assert cosine(before - weight.detach(), weight.grad) > 0.02
    assert torch.linalg.eigvalsh(optimizer.state[weight]["whitener"]).min() > 0


@pytest.mark.parametrize(
    ("shape", "options"),
    [
        ((48, 80), {"manifold": "sphere", "shape": (1, -1), "radius": "start"}),
        ((48, 80), {"manifold": "sphere", "radius": "start"}),
        ((48, 80), {"manifold": "fixed-norm"}),
        ((400, 24), {"manifold": "orthogonal", "radius": "start"}),
    ],
    ids=str,
)
def test_the_weak_directions_of_the_momentum_stay_the_gradients(shape, options):
    weight = nn.Parameter(orthonormal(*shape))
    optimizer, mean = geobis.Muon([weight], 0.01, nesterov=False, **options), 0
    basis = orthonormal(shape[1], 3)
    strong = torch.randn(shape[0], 3).double() @ basis.T
    for _ in range(30):
        before, gradient = weight.detach().clone(), strong + 0.01 * torch.randn(shape)
        # Tangent, and still of low rank but for the noise.
        if options["manifold"] == "orthogonal":
            gradient -= before @ (before.T @ gradient)
        else:
            within = before @ basis @ basis.T
            gradient -= within * ((before * gradient).sum(1) / (before * within).sum(1))[:, None]
        weight.grad, mean = gradient, 0.95 * mean + gradient
        optimizer.step()
    assert cosine(before - weight.detach(), oracle.sign(mean)) > 0.9


def test_a_start_at_zero_grows_to_its_radius_and_stays():
    gradients = [torch.randn(40, 30)] * 60
    sizes = [
        muon(torch.zeros(40, 30), gradients[:steps], grow_to=0.5).square().mean().sqrt().item()
        for steps in (1, 10, 30, 60)
    ]
    assert sizes == pytest.approx([0.02, 0.2, 0.5, 0.5], rel=1e-4)


@pytest.mark.parametrize(
    ("optimizer", "lr"), [(geobis.SGD, 0.1), (geobis.Adam, 0.1), (geobis.Muon, 0.1)]
)
@pytest.mark.parametrize(
    ("shape", "options", "matrices"),
    [
        ((3, 8, 5), {}, lambda each: each),
        ((3, 8, 5), {"split": 2}, lambda each: each.view(6, 4, 5)),
        ((12, 5), {"split": [2, 1]}, lambda each: each.split([8, 4])),
        ((5, 12), {"split": 3, "dim": -2}, lambda each: each.chunk(3, 1)),
        ((6, 2, 3, 3), {"shape": (6, -1)}, lambda each: [each.flatten(1)]),
    ],
)
def test_each_matrix_steps_as_it_would_alone(shape, options, matrices, optimizer, lr):
    start, gradients = torch.randn(shape).double(), torch.randn(3, *shape).double()
    settings = {"optimizer": optimizer, "lr": lr, "manifold": "fixed-norm"}
    together = matrices(after(start, gradients, **settings, **options))
    for index, (own, end) in enumerate(zip(matrices(start), together, strict=True)):
        alone = after(own.contiguous(), [matrices(g)[index] for g in gradients], **settings)
        assert_close(end, alone)
        assert_close(end.norm(), own.norm())
        assert not end.allclose(own)


def test_a_radius_is_the_frobenius_norm():
    stack = geobis.project_(torch.randn(2, 4, 3), "fixed-norm", radius=3)
    assert_close(stack.norm(dim=(1, 2)), torch.full((2,), 3.0))
    assert geobis.constraint_error(2 * stack, "fixed-norm", radius=3) == pytest.approx(3)
    assert geobis.constraint_error(2 * stack, "fixed-norm") < 1e-6


def test_lbfgs_finds_the_best_matrix_of_a_norm():
    weight, target = nn.Parameter(torch.randn(4, 6).double()), torch.randn(4, 6).double()
    expected = target * weight.detach().norm() / target.norm()
    solver = geobis.LBFGS([weight], manifold="fixed-norm")

    def closure():
        solver.zero_grad()
        (loss := -(weight * target).sum()).backward()
        return loss

    solver.step(closure)
    assert_close(weight.detach(), expected, atol=1e-5, rtol=0)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_whiteners_resume_to_the_bit_and_reset(dtype):
    def start(values):
        weights = [nn.Parameter(value.detach().to(dtype, copy=True)) for value in values]
        return weights, geobis.Muon(weights, manifold="fixed-norm", grow_to=1.05, cell_size=4)

    def train(weights, optimizer, steps):
        for step in steps:
            torch.manual_seed(step)
            for weight in weights:
                weight.grad = torch.randn_like(weight)
            optimizer.step()
        return weights

    weights, optimizer = start(torch.randn(2, 3, 20, 12))
    resumed = start(train(weights, optimizer, range(5)))
    resumed[1].load_state_dict(saved_and_loaded(optimizer.state_dict()))
    assert_identical(train(*resumed, range(5, 9)), train(weights, optimizer, range(5, 9)))
    assert optimizer.state[weights[0]]["whitener"].shape == (3, 12, 12)
    for weight in weights:
        optimizer.reset(weight)
        optimizer.state[weight].pop("master", None)
    fresh = start(weights)
    assert_identical(train(*fresh, range(3)), train(weights, optimizer, range(3)))


@pytest.mark.parametrize(
    ("shape", "options", "message"),
    [
        ((4, 4), {"grow_to": -1}, "grow_to=-1.*positive"),
        ((4, 4), {"grow_to": 1, "gain": True}, "grow_to=1.*no radius or gain"),
        ((4, 4), {"grow_to": 1, "optimizer": geobis.Adam}, "grow_to is for Muon"),
        ((4, 4), {"grow_to": 1, "manifold": "isospectral"}, "grow_to is for.*fixed-norm"),
        ((4, 4), {"radius": 2}, "not on manifold='fixed-norm'"),
        ((4,), {}, "not a matrix"),
        ((4, 4, 3, 3), {}, r"shape=\(4, -1\)"),
        ((4, 4, 3), {"manifold": "sphere"}, "experts.*fixed-norm"),
    ],
)
def test_what_does_not_fit_is_refused(shape, options, message):
    options = {"optimizer": geobis.Muon, "manifold": "fixed-norm", **options}
    with pytest.raises(ValueError, match=message):
        after(torch.ones(shape), [], **options)


@pytest.mark.parametrize("shape", [(4, -1), (1, -1)])
def test_experts_that_would_not_each_get_a_sign_are_warned_of(shape):
    with pytest.warns(UserWarning, match="stack of matrices.*fixed-norm"):
        geobis.Muon([torch.randn(4, 16, 16)], manifold="sphere", shape=shape, radius="start")


def test_patterns_know_layers_and_change_nothing():
    model = nn.ModuleList([nn.Conv2d(4, 6, 3, groups=2), nn.Linear(3, 5), nn.Module()])
    model[2].experts = nn.Parameter(torch.randn(2, 5, 3))
    before = [each.detach().clone() for each in model.parameters()]
    groups = geobis.param_groups(model, fixed_norm=["*.weight", "*.experts"])
    assert [group.get("shape") for group in groups] == [(2, 3, -1), None, None]
    assert groups[1]["names"] == ["1.weight", "2.experts"]
    assert_identical([each.detach() for each in model.parameters()], before)


@pytest.mark.parametrize(
    ("layer", "message"),
    [(nn.Conv2d(2, 4, 3), "each filter is rescaled"), (nn.BatchNorm2d(4), "normalisation")],
)
def test_a_pattern_that_would_rescale_a_layer_by_surprise_is_warned_of(layer, message):
    with pytest.warns(UserWarning, match=f"weight.*{message}"):
        geobis.param_groups(layer, sphere="weight")

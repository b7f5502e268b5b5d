"""The manifold "fixed-norm": its views, and Muon's whitened step and growth on it."""

import copy

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import geobis
from geobis.optim.tiled.tiles import unpacked
from geobis.updates import whitening
from geobis.updates.muon import Settings, State, Tiling, whitened_step
from tests import oracle
from tests.optim.stored.test_checkpoints import saved_and_loaded
from tests.support import after, assert_identical, orthonormal


def muon(start, gradients, **options):
    return after(start, gradients, geobis.Muon, manifold="fixed-norm", **options)


def cosine(left, right):
    return float(torch.cosine_similarity(left.flatten(), right.flatten(), 0))


@pytest.mark.parametrize("grow_to", [None, 1.0])
@pytest.mark.parametrize(
    ("shape", "options", "side"),
    [
        ((11, 11), {}, 11),
        ((9, 30), {"cell_size": 4}, 9),
        ((27, 9), {"design": "dense"}, 9),
        ((23, 40), {"tile_size": 10}, 8),
    ],
    ids=str,
)
def test_it_follows_the_formula(shape, options, side, grow_to):
    start, gradients = torch.randn(shape).double(), torch.randn(12, *shape).double()
    start *= 0.9 / start.square().mean().sqrt()
    gradients[:, 0] *= 10
    gradients[:, 1] /= 1000
    ours = muon(start, gradients, lr=0.1, grow_to=grow_to, **options)
    cell_size = side if "design" in options else options.get("cell_size")
    operands = start, gradients, 0.1, side, cell_size, grow_to or 0
    assert_close(ours, oracle.run_muon_on_a_fixed_norm(*operands))
    size = grow_to or start.square().mean().sqrt().item()
    assert ours.square().mean().sqrt().item() == pytest.approx(size, rel=5e-4 if grow_to else 1e-9)


@pytest.mark.parametrize("entries", [1, 4 * 8**2])
def test_a_large_matrix_is_whitened_a_few_tiles_at_a_time(monkeypatch, entries):
    counts = []

    def counting(tiles, *operands):
        counts.append(len(tiles))
        return whitening.whiten(tiles, *operands)

    monkeypatch.setattr("geobis.optim.tiled.step.ENTRIES", entries)
    monkeypatch.setattr("geobis.optim.tiled.step.whiten", counting)
    start, gradients = torch.randn(23, 40).double(), torch.randn(4, 23, 40).double()
    ours = muon(start, gradients, lr=0.1, tile_size=8)
    assert_close(ours, oracle.run_muon_on_a_fixed_norm(start, gradients, 0.1, 8))
    assert counts == 4 * ([1] * 15 if entries == 1 else [4, 4, 4, 3])


@pytest.mark.parametrize(
    ("shape", "rough", "options", "error"),
    [
        ((64, 300), torch.float32, {}, 1e-4),
        ((330, 130), torch.float32, {}, 1e-4),
        ((64, 100), torch.bfloat16, {}, 0.03),
        ((64, 100), torch.float32, {"half_state": True}, 0.03),
    ],
    ids=str,
)
def test_the_defaults_follow_the_formula(two_threads, monkeypatch, shape, rough, options, error):
    monkeypatch.setattr(whitening, "rough_type", lambda *_: rough)
    start, gradients = torch.randn(shape) / 20, torch.randn(5, *shape)
    expected = oracle.run_muon_on_a_fixed_norm(start, gradients, 0.04, min(shape))
    ours = muon(start, gradients, **options)
    assert (ours - expected).norm() < error * (expected - start).norm()
    assert ours.double().norm().item() == pytest.approx(start.double().norm().item(), rel=1e-6)


def with_a_falling_spectrum(side):
    """A gradient, and its sign."""
    left, right = orthonormal(side, side), orthonormal(side, side)
    return left / torch.arange(1, side + 1) @ right.T, left @ right.T


def test_whiteners_give_the_sign_of_a_lasting_gradient_and_come_near_at_the_first_step():
    (gradient, sign), start = with_a_falling_spectrum(128), torch.randn(128, 128).double()
    first, before, last = (muon(start, [gradient] * steps, lr=1e-6) for steps in (1, 39, 40))
    assert cosine(gradient, sign) < 0.4
    assert cosine(start - first, sign) > 0.85
    assert cosine(before - last, sign) > 0.95


def test_a_direction_that_suddenly_grows_does_not_take_the_step():
    start, gradients = torch.randn(128, 128), torch.randn(30, 128, 128)
    gradients[-1] += 3 * (strong := torch.randn(128, 1) * torch.randn(128))
    before, last = (muon(start, each, lr=1e-3) for each in (gradients[:-1], gradients))
    assert cosine(gradients[-1], strong) > 0.9
    assert 0 < cosine(before - last, strong) < 0.3


def test_rows_that_are_nearly_dead_leave_the_others_whitened():
    (gradient, _), start = with_a_falling_spectrum(128), torch.zeros(128, 128).double()
    gradient[:6] *= 1e-6
    before, last = (muon(start, [gradient] * steps, lr=1e-6, grow_to=1) for steps in (79, 80))
    left, _, right = torch.linalg.svd(gradient[6:], full_matrices=False)
    assert cosine((before - last)[6:], left @ right) > 0.93


@pytest.mark.parametrize(("rank", "rough"), [(1, torch.bfloat16), (4, torch.float32)], ids=str)
def test_a_lasting_gradient_of_low_rank_leaves_the_whiteners_positive(monkeypatch, rank, rough):
    monkeypatch.setattr(whitening, "rough_type", lambda *_: rough)
    weight = nn.Parameter(torch.randn(96, 96))
    optimizer = geobis.Muon([weight], 1e-3, manifold="fixed-norm")
    weight.grad = torch.randn(96, rank) @ torch.randn(rank, 96)
    for _ in range(150):
        before = weight.detach().clone()
        optimizer.step()
        assert cosine(before - weight.detach(), weight.grad) > 0.02
    assert torch.linalg.eigvalsh(unpacked(optimizer.state[weight]["whiteners"])).min() > 0


@pytest.mark.parametrize("since", [0, 20])
@pytest.mark.parametrize("grow_to", [None, 2.0])
def test_rows_and_columns_with_no_gradient_are_never_turned(since, grow_to):
    start, gradients = torch.randn(40, 24), torch.randn(80, 40, 24)
    gradients[since:, 3:9] = gradients[since:, :, 5] = 0
    before, end = (muon(start, each, grow_to=grow_to) for each in (gradients[:since], gradients))
    assert cosine(end[3:9], before[3:9]) > 1 - 1e-6
    assert cosine(end[:, 5], before[:, 5]) > 1 - 1e-6
    assert cosine(end[9:], before[9:]) < 0.9


@pytest.mark.parametrize("optimizer", [geobis.Muon, geobis.Adam, geobis.SGD])
def test_float16_entries_near_their_limit_stay_finite(optimizer):
    start = (5e4 * torch.randn(16, 16).sign()).half()
    lr = 0.1 if optimizer is geobis.Muon else 5e3
    end = after(start, torch.randn(30, 16, 16).half(), optimizer, lr=lr, manifold="fixed-norm")
    assert end.abs().max() == torch.finfo(torch.float16).max


@pytest.mark.parametrize(
    ("optimizer", "options"), [(geobis.Muon, {"manifold": "fixed-norm"}), (geobis.Adam, {})]
)
def test_freezing_weights_one_by_one_does_not_grow_the_checkpoint(optimizer, options):
    weights = [nn.Parameter(torch.eye(16)) for _ in range(12)]
    stepper, sizes = optimizer(weights, cell_size=4, **options), set()
    for frozen in range(12):
        for place, weight in enumerate(weights):
            weight.grad = torch.randn(16, 16) if place >= frozen else None
        stepper.step()
        states = saved_and_loaded(stepper.state_dict())["state"].values()
        tensors = [each for state in states for each in state.values() if torch.is_tensor(each)]
        sizes.add(sum(each.untyped_storage().nbytes() for each in tensors))
    assert len(sizes) == 1


@pytest.mark.parametrize(("options", "weights"), [({}, 2), ({"half_state": True}, 1)])
def test_the_state_is_two_weights_or_one(options, weights):
    weight = nn.Parameter(torch.randn(128, 256))
    optimizer = geobis.Muon([weight], manifold="fixed-norm", **options)
    weight.grad = torch.randn(128, 256)
    optimizer.step()
    optimizer.load_state_dict(saved_and_loaded(optimizer.state_dict()))
    held = sum(each.nbytes for each in optimizer.state[weight].values() if torch.is_tensor(each))
    assert held / weight.nbytes == pytest.approx(weights, rel=0.005)


def test_groups_with_other_shapes_and_rates_step_as_they_would_alone():
    cases = [((8, 20), 0.1, 0.9), ((19, 8), 0.1, 0.9), ((8, 8), 0.2, 0.9), ((8, 8), 0.1, 0.5)]
    starts = [torch.randn(shape).double() for shape, *_ in cases]
    gradients = [torch.randn(4, *start.shape).double() for start in starts]
    weights = [nn.Parameter(start.clone()) for start in starts]
    settings = [{"lr": lr, "momentum": momentum} for _, lr, momentum in cases]
    groups = [{"params": [weight], **own} for weight, own in zip(weights, settings, strict=True)]
    optimizer = geobis.Muon(groups, manifold="fixed-norm")
    for step in range(4):
        for weight, own in zip(weights, gradients, strict=True):
            weight.grad = own[step]
        optimizer.step()
    for weight, start, own, options in zip(weights, starts, gradients, settings, strict=True):
        assert_close(weight.detach(), muon(start, own, **options))


@pytest.mark.parametrize("radius", ["start", 1.0])
def test_a_sphere_of_one_row_is_a_fixed_norm(radius):
    start, gradients = torch.randn(12, 3, 5), torch.randn(3, 12, 3, 5)
    start /= start.norm()
    ours = after(start, gradients, geobis.Muon, manifold="sphere", shape=(1, -1), radius=radius)
    assert_identical(ours, muon(start, gradients, shape=(12, -1), radius=radius))


def test_the_step_compiles_as_one_graph():
    weights, gradients, momentum = torch.randn(3, 3, 8, 8)
    tiles, real = torch.tensor([[0, 1], [2, 0]]), torch.tensor([[1.0, 1.0], [1.0, 0.0]])
    tiling = Tiling(torch.tensor([0, 0, 1]), tiles, real, torch.tensor([0.0, 99.0]), torch.zeros(2))
    state = State(momentum, torch.eye(8).repeat(2, 3, 1, 1), torch.zeros(2))
    draws = torch.randperm(8).view(1, 1, 4, 2).expand(1, 3, 4, 2)
    operands = weights, gradients, state, tiling, draws, Settings(0.1, 0.9)
    before = copy.deepcopy(operands[:3])
    compiled = torch.compile(whitened_step, fullgraph=True, backend="aot_eager")
    assert_close(compiled(*operands), whitened_step(*operands))
    assert_close(operands[:3], before, atol=0, rtol=0)


@pytest.mark.parametrize(
    ("shape", "options"),
    [
        ((48, 80), {"manifold": "sphere", "radius": "start"}),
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
    assert sizes == pytest.approx([0.02, 0.2, 0.5, 0.5], rel=0.03)
    assert sizes[-1] == pytest.approx(0.5, rel=1e-6)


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
    assert optimizer.state[weights[0]]["whiteners"].shape == (3 * 2, 13, 12)
    for weight in weights:
        optimizer.reset(weight)
        optimizer.state[weight].pop("master", None)
    fresh = start(weights)
    assert_identical(train(*fresh, range(3)), train(weights, optimizer, range(3)))


@pytest.mark.parametrize(
    ("shape", "options", "message"),
    [
        ((4, 4), {"grow_to": -1}, "grow_to=-1.*positive"),
        ((4, 4), {"grow_to": 1, "radius": 2}, "grow_to=1.*no radius"),
        ((4, 4), {"grow_to": 1, "optimizer": geobis.Adam}, "grow_to is for Muon"),
        ((4, 4), {"grow_to": 1, "manifold": "isospectral"}, "grow_to is for.*fixed-norm"),
        ((4, 4), {"tile_size": 0.5}, "tile_size=0.5.*int of at least 2"),
        ((4, 4), {"tile_size": 2, "optimizer": geobis.SGD}, "tile_size is for Muon"),
        ((4, 4), {"half_state": "yes"}, "half_state='yes'.*True or False"),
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

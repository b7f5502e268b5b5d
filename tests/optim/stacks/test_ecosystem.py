"""The optimizers inside the loops that people already have."""

import copy
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn
from torch.optim import lr_scheduler
from torch.testing import assert_close

import geobis
from tests.support import (
    DESIGNS,
    PATTERNS,
    Network,
    after,
    assert_identical,
    batch,
    build,
    loss_at,
    orthonormal,
    train,
)

every_design = pytest.mark.parametrize("design", DESIGNS)


def plain_run(design, steps=3, **options):
    return train(*build(design=design, **options), range(steps))


@every_design
def test_a_closure_is_called_with_gradients_on_and_its_loss_returned(design):
    model, optimizer = build(design=design)

    def closure():
        loss = loss_at(model, 0)
        loss.backward()
        return loss

    expected = loss_at(model, 0)
    with torch.no_grad():
        assert optimizer.step(closure) == expected
    assert_identical(model, plain_run(design, 1))


SCHEDULERS = {
    "LambdaLR": {"lr_lambda": lambda step: step / 3},
    "MultiplicativeLR": {"lr_lambda": lambda step: 0.5},
    "StepLR": {"step_size": 1},
    "MultiStepLR": {"milestones": [1]},
    "ConstantLR": {},
    "LinearLR": {},
    "ExponentialLR": {"gamma": 0.5},
    "PolynomialLR": {},
    "CosineAnnealingLR": {"T_max": 3},
    "CosineAnnealingWarmRestarts": {"T_0": 2},
    "CyclicLR": {"base_lr": 1e-3, "max_lr": 0.1, "step_size_up": 2},
    "OneCycleLR": {"max_lr": 0.1, "total_steps": 8},
    "ReduceLROnPlateau": {"patience": 0},
    "SequentialLR": {"milestones": [2]},
    "ChainedScheduler": {},
}


def test_every_scheduler_is_listed():
    assert set(SCHEDULERS) == set(lr_scheduler.__all__) - {"LRScheduler"}


@pytest.mark.parametrize(
    ("ours", "theirs"), [(geobis.SGD, torch.optim.SGD), (geobis.Adam, torch.optim.Adam)]
)
@pytest.mark.parametrize("name", SCHEDULERS)
def test_schedulers_drive_it_as_they_drive_torchs(name, ours, theirs):
    def schedule(optimizer):
        options = dict(SCHEDULERS[name])
        if name in ("SequentialLR", "ChainedScheduler"):
            options["schedulers"] = [
                lr_scheduler.LinearLR(optimizer),
                lr_scheduler.StepLR(optimizer, 1),
            ]
        return getattr(lr_scheduler, name)(optimizer=optimizer, **options)

    # In the plane, a small rotation is a free scalar: its angle. So torch's optimizer is an oracle.
    plane, angle = nn.Parameter(torch.eye(2).double()), nn.Parameter(torch.zeros(()).double())
    optimizers = ours([plane], lr=0.1, retraction="exp"), theirs([angle], lr=0.1)
    schedulers, turn = (
        [schedule(optimizer) for optimizer in optimizers],
        torch.tensor([[0, 1.0], [-1, 0]]).double(),
    )
    for step in range(5):
        angle.grad = torch.tensor(1.0 + step).double()
        plane.grad = turn @ plane.detach() * angle.grad
        for optimizer, scheduler in zip(optimizers, schedulers, strict=True):
            optimizer.step()
            scheduler.step(*[1.0] * (name == "ReduceLROnPlateau"))
        assert_close(plane.detach(), (turn * angle.detach()).matrix_exp())


@every_design
@pytest.mark.filterwarnings("error")
def test_gradient_scaling_with_clipping_skips_overflows(design):
    expected, plain = build(design=design)
    model, optimizer = build(design=design)
    scaler = torch.amp.GradScaler("cpu", init_scale=1024)
    for step in range(4):
        optimizer.zero_grad()
        scaler.scale(loss_at(model, step) * (torch.inf if step == 1 else 1)).backward()
        scaler.unscale_(optimizer)
        nn.utils.clip_grad_norm_(model.parameters(), 0.1)
        scaler.step(optimizer)
        scaler.update()
        if step != 1:
            plain.zero_grad()
            loss_at(expected, step).backward()
            nn.utils.clip_grad_norm_(expected.parameters(), 0.1)
            plain.step()
    assert_identical(model, expected)
    assert scaler.get_scale() == 512


@every_design
def test_accumulated_gradients_step_as_the_whole_batch(design):
    model, optimizer = build(dtype=torch.float64, design=design)
    inputs, targets = batch(0, torch.float64)
    for part in (slice(8), slice(8, 16)):
        ((model(inputs[part]) - targets[part]).square().mean() / 2).backward()
        kept = model.square.weight.grad
    optimizer.step()
    assert model.square.weight.grad is kept
    assert_close(model.state_dict(), plain_run(design, 1, dtype=torch.float64).state_dict())


@every_design
def test_autocast_and_low_precision_products_are_off_inside_the_step(design):
    start, gradients = orthonormal(70, 40).float(), torch.randn(2, 70, 40)
    options = {"design": design, **({"budget": 8} if design == "dpp" else {})}
    expected, settings = after(start, gradients, **options), torch.backends.mkldnn.matmul
    before, settings.fp32_precision = settings.fp32_precision, "bf16"
    try:
        with torch.autocast("cpu"):
            assert torch.equal(after(start, gradients, **options), expected)
            assert torch.is_autocast_enabled("cpu")
        assert settings.fp32_precision == "bf16"
    finally:
        settings.fp32_precision = before


@every_design
def test_frozen_and_unused_parameters_rest_and_each_counts_its_own_steps(design):
    model, optimizer = build(design=design)
    frozen = model.tall.requires_grad_(False).weight.clone()
    train(model, optimizer, range(2))
    assert torch.equal(model.tall.weight, frozen)
    assert model.tall.weight not in optimizer.state
    train(model.requires_grad_(), optimizer, range(1))
    assert [optimizer.state[layer.weight]["step"] for layer in (model.square, model.tall)] == [3, 1]


@pytest.mark.parametrize("name", ["square", "wide", "head"])
@every_design
def test_autograd_sees_the_step(design, name):
    model, optimizer = build(design=design)
    loss_at(model, 0).backward()
    stale = model.get_submodule(name).weight.square().sum()
    optimizer.step()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        stale.backward()


@every_design
def test_a_compiled_model_and_a_compiled_step(design):
    torch.compiler.reset()
    model, optimizer = build(design=design)
    compiled = torch.compile(model, backend="aot_eager")
    step = torch.compile(lambda: optimizer.step(), backend="eager")
    for index in range(3):
        optimizer.zero_grad()
        loss_at(compiled, index).backward()
        step()
    assert_identical(model, plain_run(design))


@pytest.mark.parametrize("design", ["partition", "bernoulli"])
def test_forked_loader_workers_survive_threaded_steps(two_threads, design):
    weight = nn.Parameter(torch.eye(512))
    optimizer = geobis.Adam([weight], design=design)
    data = torch.utils.data.TensorDataset(torch.randn(8, 512))
    loader = torch.utils.data.DataLoader(
        data, 4, num_workers=1, multiprocessing_context="fork", timeout=60
    )
    for _ in range(2):
        for (inputs,) in loader:
            (inputs @ weight).sum().backward()
            optimizer.step()
    assert optimizer.state[weight]["step"] == 4
    assert torch.get_num_threads() == 2


@every_design
def test_two_optimizers_in_two_threads(design):
    runs = [build(design=design, seed=seed) for seed in (0, 1)]
    expected = [train(*copy.deepcopy(run), range(15)) for run in runs]
    with ThreadPoolExecutor(2) as pool:
        assert_identical(list(pool.map(lambda run: train(*run, range(15)), runs)), expected)


def test_two_threads_may_each_run_threaded_kernels(two_threads):
    def run(seed):
        return after(torch.eye(512), gradients, geobis.Adam, seed=seed)

    gradients = torch.randn(4, 512, 512)
    with ThreadPoolExecutor(2) as pool:
        assert_identical(list(pool.map(run, (0, 1))), [run(0), run(1)])


def test_groups_can_serve_a_second_optimizer_and_be_joined_by_plain_ones():
    groups = geobis.param_groups(Network(), orthogonal=PATTERNS)
    geobis.Adam(groups, lr=1.0)
    optimizer = geobis.SGD(
        [*groups, {"params": nn.Linear(2, 2).parameters(), "manifold": "euclidean"}], lr=0.5
    )
    assert [group["lr"] for group in optimizer.param_groups] == [0.5] * 3


def test_an_inherited_precision_goes_on_following_the_global_one():
    torch.backends.fp32_precision = "tf32"
    try:
        geobis.project_(torch.randn(3, 3))
        assert torch.backends.cuda.matmul.fp32_precision == "tf32"
    finally:
        torch.backends.fp32_precision = "none"
    assert torch.backends.cuda.matmul.fp32_precision == "none"


@pytest.mark.parametrize("rate", [1e-3, 3e-4, 0.1, 7e-5])
@pytest.mark.parametrize("steps", [3, 7, 10, 100])
def test_a_linear_decay_may_end_a_rounding_error_below_zero(rate, steps):
    weight = nn.Parameter(torch.eye(3))
    optimizer = geobis.Adam([weight], rate)
    scheduler = lr_scheduler.LinearLR(optimizer, end_factor=0, total_iters=steps)
    weight.grad = torch.randn(3, 3)
    for _ in range(steps):
        optimizer.step()
        scheduler.step()
    before = weight.detach().clone()
    optimizer.step()
    assert_close(weight.detach(), before, atol=1e-12, rtol=0)


@pytest.mark.parametrize("optimizer", [geobis.SGD, geobis.Adam])
def test_the_keys_that_schedulers_write_are_no_typos(optimizer):
    _, first = build(optimizer)
    lr_scheduler.OneCycleLR(first, 0.1, 10)
    torch.optim.swa_utils.SWALR(first, 0.01)
    assert optimizer(first.param_groups).param_groups[0]["max_momentum"] == 0.95


def test_lazy_meta_and_inference_parameters_may_be_free():
    with torch.inference_mode():
        frozen = nn.Linear(9, 9).requires_grad_(False)
    model = nn.Sequential(frozen, nn.Linear(9, 4), nn.LazyLinear(1))
    model.unused = nn.Linear(3, 3, device="meta")
    groups = geobis.param_groups(model, orthogonal=["1.weight", "unused.weight"])
    del model.unused
    optimizer = geobis.Adam(groups)
    optimizer.load_state_dict(optimizer.state_dict())
    train(model, optimizer, range(2))
    optimizer.load_state_dict(optimizer.state_dict())
    assert optimizer.state[model[2].weight]["exp_avg"].shape == (1, 4)
    with pytest.raises(ValueError, match=r"weight is lazy.*forward pass"):
        geobis.param_groups(nn.LazyLinear(3), orthogonal="weight")


def test_a_model_built_on_the_meta_device_is_checked_once_it_has_values():
    with torch.device("meta"):
        model = Network()
        optimizer = geobis.Adam(geobis.param_groups(model, orthogonal=PATTERNS))
    expected = build(lr=1e-3)
    for parameter, values in zip(model.parameters(), expected[0].parameters(), strict=True):
        torch.utils.swap_tensors(parameter, nn.Parameter(values.detach().clone()))
    assert_identical(train(model, optimizer, range(2)), train(*expected, range(2)))


def test_a_step_in_inference_mode_leaves_state_that_later_steps_can_write():
    model, optimizer = build()
    loss_at(model, 0).backward()
    with torch.inference_mode():
        optimizer.step()
    assert_identical(train(model, optimizer, [1, 2]), plain_run("auto"))


@pytest.mark.parametrize("size", [0.0, 1e-30, 1.0])
@pytest.mark.parametrize(
    "manifold", ["orthogonal", "isospectral", "grassmann", "sphere", "euclidean"]
)
def test_an_eps_below_the_range_of_float32_gives_bounded_steps(manifold, size):
    start, gradients = orthonormal(4, 6).float(), size * torch.randn(3, 4, 6)
    gradients[:, 0] = 0
    end = after(start, gradients, geobis.Adam, eps=1e-50, manifold=manifold)
    assert (end - start).abs().max() < 0.02

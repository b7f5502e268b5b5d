"""The layers against their Jacobians and Fourier transforms, and in a training stack."""

import copy
import math
import pickle

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

import geobis
from geobis.nn import MaxMin, OrthogonalConv1d, OrthogonalConv2d, OrthogonalConvTranspose2d


def scrambled(layer):
    """A layer starts at its kernel's centre, which would hide a wrong delay."""
    for name, parameter in layer.named_parameters():
        parameter.data.normal_()
        if name != "bias":
            geobis.project_(parameter, shape=parameter.shape)
    return layer


@torch.no_grad()
def operator(layer, *sizes):
    shape = layer.in_channels, *sizes
    basis = torch.eye(math.prod(shape), dtype=layer.mixer.dtype).view(-1, *shape)
    return (layer(basis) - layer(0 * basis[:1])).flatten(1)


def train(layer, kind=geobis.Adam, lr=0.3, steps=30, model=None):
    ours = kind.__module__.startswith("geobis")
    optimizer = kind(geobis.param_groups(layer) if ours else layer.parameters(), lr=lr)
    for _ in range(steps):
        optimizer.zero_grad()
        outputs = (model or layer)(torch.randn(2, layer.in_channels, 4, 4))
        (outputs * torch.randn_like(outputs)).sum().backward()
        optimizer.step()
    return layer


AXIS = st.tuples(st.integers(1, 5), st.integers(1, 3), st.integers(1, 2))


@settings(max_examples=150, deadline=None, derandomize=True)
@given(
    kind=st.sampled_from([OrthogonalConv1d, OrthogonalConv2d, OrthogonalConvTranspose2d]),
    axes=st.tuples(AXIS, AXIS),
    channels=st.tuples(st.integers(1, 4), st.integers(1, 9)),
    groups=st.integers(1, 2),
    mode=st.sampled_from(["circular", "zeros"]),
)
def test_every_layer_that_can_be_is_orthogonal_and_exports(kind, axes, channels, groups, mode):
    kernel, stride, dilation = zip(*axes[: kind.dimensions], strict=True)
    fine = [step * -(-5 // step) for step in stride]
    coarse = [size // step for size, step in zip(fine, stride, strict=True)]
    order = -1 if kind.transposed else 1
    arguments = *(groups * each for each in channels[::order]), kernel, stride
    options = {"dilation": dilation, "groups": groups, "padding_mode": mode, "dtype": torch.float64}
    # With pixels that no tap reads, the rank can fall short of both sides.
    read = [{gap * tap % step for tap in range(size)} for size, step, gap in axes[: len(fine)]]
    rank = channels[0] * math.prod(map(len, read))
    if rank < min(channels[1], channels[0] * math.prod(stride)):
        with pytest.raises(ValueError, match="no orthogonal convolution has"):
            kind(*arguments, **options)
        return
    layer = scrambled(kind(*arguments, **options))
    sizes, expected = (fine, coarse)[::order]
    values = torch.linalg.svdvals(operator(layer, *sizes))
    assert values.max() < 1 + 1e-10
    assert mode == "zeros" or values.min() > 1 - 1e-10
    inputs, plain = torch.randn(2, layer.in_channels, *sizes).double(), layer.export()
    assert layer(inputs).shape == (2, layer.out_channels, *expected)
    assert all(type(each).__module__.startswith("torch.nn") for each in plain.modules())
    torch.testing.assert_close(plain(inputs), layer(inputs))


@pytest.mark.parametrize("mode", ["circular", "zeros"])
@pytest.mark.parametrize(("kernel", "stride"), [(3, 1), (2, 1), (3, 2), (4, 2), ((2, 5), (1, 3))])
def test_the_transposed_layer_is_the_adjoint(kernel, stride, mode):
    down = scrambled(OrthogonalConv2d(3, 5, kernel, stride, bias=False, padding_mode=mode))
    up = OrthogonalConvTranspose2d(5, 3, kernel, stride, bias=False, padding_mode=mode)
    up.load_state_dict(down.state_dict())
    coarse = down(torch.zeros(3, 6, 6)).shape[1:]
    torch.testing.assert_close(operator(up, *coarse), operator(down, 6, 6).T)


@pytest.mark.parametrize("padding", [0, 1, 3, (2, 0)])
@pytest.mark.parametrize(
    ("kind", "plain"),
    [(OrthogonalConv2d, nn.Conv2d), (OrthogonalConvTranspose2d, nn.ConvTranspose2d)],
)
def test_zeros_take_any_padding_and_size(kind, plain, padding):
    layer, inputs = scrambled(kind(4, 6, 3, 2, padding, padding_mode="zeros")), torch.randn(4, 5, 7)
    twin = plain(4, 6, 3, 2, padding)
    twin.load_state_dict({"weight": layer.weight, "bias": layer.bias})
    torch.testing.assert_close(layer(inputs), twin(inputs))
    assert torch.linalg.matrix_norm(operator(layer, 5, 7), 2) < 1 + 1e-5


@pytest.mark.parametrize("kind", [geobis.Adam, geobis.SGD, geobis.Muon])
@pytest.mark.parametrize("channels", [(6, 6, 1), (3, 8, 1), (8, 4, 2), (4, 4, 4), (136, 136, 1)])
def test_training_at_a_high_rate_keeps_every_frequency_orthogonal(kind, channels):
    inputs, outputs, groups = channels
    layer = OrthogonalConv2d(inputs, outputs, 3, groups=groups)
    start = layer.weight.detach()
    kernel = train(layer, kind).eval().weight.detach()
    spectrum = torch.fft.fft2(kernel.double(), (4, 4)).unflatten(0, (groups, -1))
    assert (torch.linalg.svdvals(spectrum.permute(0, 3, 4, 1, 2)) - 1).abs().max() < 1e-4
    assert inputs == groups or kernel.dist(start) > 0.5


def test_it_starts_at_the_centre_and_learns_a_kernel_that_is_not():
    layer = OrthogonalConv2d(4, 4, 3, bias=False)
    assert layer.weight[:, :, 1, 1].square().sum().item() == pytest.approx(4, abs=1e-5)
    teacher = train(copy.deepcopy(layer), lr=0.1, steps=10).weight.detach()
    assert teacher[:, :, 1, 1].square().sum() < 3.5
    optimizer = geobis.SGD(geobis.param_groups(layer), lr=0.02, momentum=0.8)
    for _ in range(300):
        optimizer.zero_grad()
        (layer.weight - teacher).square().sum().backward()
        optimizer.step()
    assert layer.weight.dist(teacher) < 1e-2


def test_another_optimizer_is_noticed_and_param_groups_mends_it():
    layer = train(OrthogonalConv2d(4, 4, 3), torch.optim.Adam, lr=1e-3, steps=1)
    for action in (layer.eval, layer.export, nn.Sequential(layer).eval):
        with pytest.raises(RuntimeError, match=r"no longer orthogonal.*param_groups"):
            action()
    spoilt = copy.deepcopy(layer.state_dict())
    geobis.param_groups(layer)
    assert torch.linalg.svdvals(operator(layer.eval(), 4, 4)).max() < 1 + 1e-5
    layer.load_state_dict(spoilt)
    with pytest.raises(RuntimeError, match="no longer orthogonal"):
        layer(torch.zeros(4, 4, 4))


def test_evaluation_builds_the_kernel_once_and_follows_every_change(monkeypatch):
    layer, inputs = scrambled(OrthogonalConv2d(4, 4, 3)).eval(), torch.randn(1, 4, 4, 4)
    built, build = [], geobis.nn.base.build_kernel
    monkeypatch.setattr(geobis.nn.base, "build_kernel", lambda *a: built.append(1) or build(*a))
    with torch.inference_mode():
        layer(inputs)
    layer.requires_grad_(False)(inputs.requires_grad_()).sum().backward()
    assert len(built) == 1
    torch.testing.assert_close(scrambled(layer)(inputs), layer.export()(inputs))
    assert layer.double()(inputs.double()).dtype == torch.float64
    layer.requires_grad_()(inputs.double()).square().sum().backward()
    assert layer.projectors.grad.any()


@pytest.mark.parametrize("mode", ["train", "eval"])
def test_autocast_does_not_reach_the_kernel(mode):
    layer = getattr(scrambled(OrthogonalConv2d(8, 8, 3)), mode)()
    inputs, kernel = torch.randn(2, 8, 4, 4), layer.weight
    with torch.autocast("cpu"), torch.no_grad():
        assert layer(inputs).dtype == torch.bfloat16
        assert layer.weight.equal(kernel)
    torch.testing.assert_close(layer(inputs), layer.export()(inputs))


@pytest.mark.parametrize("kind", [OrthogonalConv2d, OrthogonalConvTranspose2d])
def test_it_compiles_whole_and_pickles(kind):
    layer, inputs = scrambled(kind(2, 12, 3, 2)), torch.randn(2, 2, 4, 4)
    model = nn.Sequential(layer, MaxMin())
    compiled = torch.compile(model, fullgraph=True, backend="aot_eager")
    before = model(inputs)
    train(layer, steps=2, model=compiled)
    assert not before.allclose(model(inputs))
    torch.testing.assert_close(compiled(inputs), model(inputs))
    torch.testing.assert_close(pickle.loads(pickle.dumps(model.eval()))(inputs), model(inputs))


def test_it_can_be_made_on_the_meta_device_and_in_bfloat16():
    layer = OrthogonalConv1d(4, 6, 3, device="meta").eval()
    assert layer(torch.zeros(4, 5, device="meta")).shape == (6, 5)
    layer.to_empty(device="cpu").reset_parameters()
    torch.testing.assert_close(torch.linalg.svdvals(operator(layer, 5)), torch.ones(20))
    half = operator(scrambled(layer).bfloat16().eval(), 5)
    assert (torch.linalg.svdvals(half.float()) - 1).abs().max() < 0.05


def test_param_groups_takes_options_for_the_factors_but_none_that_spoil_them():
    model = nn.Sequential(OrthogonalConv2d(4, 4, 3), nn.Linear(4, 4))
    groups = geobis.param_groups(model, orthogonal={"*.mixer": {"lr": 0.5}})
    assert [(g["manifold"], g["names"], g.get("lr")) for g in groups] == [
        ("orthogonal", ["0.mixer"], 0.5),
        ("orthogonal", ["0.projectors"], None),
        ("euclidean", ["0.bias", "1.weight", "1.bias"], None),
    ]
    for patterns in (
        {"exclude": "0.*"},
        {"sphere": "*.mixer"},
        {"orthogonal": {"*r": {"gain": 1}}},
    ):
        with pytest.raises(ValueError, match=r"0\.mixer is a factor"):
            geobis.param_groups(model, **patterns)


@pytest.mark.parametrize(
    "options",
    [
        {"kernel_size": 0},
        {"kernel_size": (3, 3, 3)},
        {"stride": 1.5},
        {"groups": 3},
        {"padding": 2},
        {"padding": "full"},
        {"padding_mode": "reflect"},
        {"output_padding": 1},
        {"dtype": torch.complex64},
    ],
    ids=str,
)
def test_bad_arguments_are_named(options):
    with pytest.raises(ValueError, match=f"{next(iter(options))}="):
        OrthogonalConvTranspose2d(4, 4, **{"kernel_size": 3, **options})


def test_inputs_that_would_void_the_bound_are_refused():
    with pytest.raises(ValueError, match="does not divide"):
        OrthogonalConv2d(4, 4, 3, 2)(torch.zeros(4, 6, 7))
    with pytest.raises(ValueError, match="even number"):
        MaxMin()(torch.zeros(2, 3))


@pytest.mark.parametrize("kind", [OrthogonalConv2d, OrthogonalConvTranspose2d])
def test_an_image_may_be_smaller_than_the_kernel(kind):
    values = torch.linalg.svdvals(operator(scrambled(kind(3, 3, 7)), 1, 2))
    torch.testing.assert_close(values, torch.ones(6))


def test_the_transposed_layer_takes_an_output_size():
    layer, inputs = (
        OrthogonalConvTranspose2d(4, 4, 3, 2, 1, padding_mode="zeros"),
        torch.ones(4, 3, 3),
    )
    torch.testing.assert_close(layer(inputs, (6, 5)), layer.export()(inputs, (6, 5)))
    assert OrthogonalConvTranspose2d(4, 4, 3, 2)(inputs, (6, 6)).shape == (4, 6, 6)
    with pytest.raises(ValueError, match="output_size"):
        layer(inputs, (7, 7))


def test_function_transforms_work_in_evaluation():
    layer = scrambled(OrthogonalConv2d(4, 4, 3)).eval()
    jacobian = torch.func.jacrev(layer)(torch.zeros(4, 2, 2)).reshape(16, 16)
    torch.testing.assert_close(jacobian.T, operator(copy.deepcopy(layer), 2, 2))


def test_only_the_factors_are_constrained_whatever_the_optimizers_defaults():
    layer = OrthogonalConv2d(4, 4, 3)
    layer.scale = nn.Parameter(torch.full((4, 1, 1), 0.5))
    optimizer = geobis.Adam(geobis.param_groups(layer), lr=0.1, gain=True)
    layer(torch.randn(4, 3, 3)).square().sum().backward()
    optimizer.step()
    assert layer.scale.eq(0.5).all()
    torch.testing.assert_close(torch.linalg.svdvals(operator(layer, 2, 2)), torch.ones(16))


def test_maxmin_sorts_pairs_and_its_jacobian_permutes_even_at_a_tie():
    inputs = torch.randint(3, (40,)).float()
    assert MaxMin(0)(inputs).equal(inputs.view(2, -1).sort(0, descending=True).values.flatten())
    assert MaxMin(0)(torch.tensor([-1000, 1]).bfloat16()).tolist() == [1, -1000]
    jacobian = torch.autograd.functional.jacobian(MaxMin(-1), inputs)
    assert (jacobian @ jacobian.T).equal(torch.eye(40))


def test_stored_factors_keep_their_meaning():
    # Each factor only moves channels about, so the kernel can be worked out by hand.
    layer, identity = OrthogonalConv2d(1, 2, (2, 3), bias=False), torch.eye(2)
    first, second = identity.view(2, 1, 2, 1)
    factors = {"mixer": identity.flip(0)[None], "embedding": 0.6 * first + 0.8 * second}
    layer.load_state_dict({**factors, "projectors": torch.stack([first, second, first])})
    expected = torch.zeros(2, 1, 2, 3)
    expected[1, 0, 0, 2], expected[0, 0, 1, 0] = 0.6, 0.8
    torch.testing.assert_close(layer.weight, expected)


def routes(layer, inputs):
    """Every way to an output, but a pass of training."""
    call = torch.func.functional_call
    return {
        "no_grad": lambda: torch.no_grad()(layer)(inputs),
        "export": lambda: torch.export.export(layer, (inputs,)).module()(inputs),
        "trace": lambda: torch.jit.trace(layer, inputs, check_trace=False)(inputs),
        "vmap": lambda: torch.vmap(layer)(inputs),
        "functional": lambda: call(layer, layer.state_dict(), inputs),
        "ensemble": lambda: torch.vmap(lambda each: call(layer, each, inputs))(
            torch.func.stack_module_state([layer, layer])[0]
        )[0],
        "compile": lambda: torch.no_grad()(
            torch.compile(layer, fullgraph=True, backend="aot_eager")
        )(inputs),
    }


@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning")
@pytest.mark.parametrize("training", [False, True])
def test_no_route_skips_the_check(training):
    layer, inputs = scrambled(OrthogonalConv2d(4, 4, 3)).train(training), torch.randn(2, 4, 4, 4)
    for route in routes(layer, inputs).values():
        torch.testing.assert_close(route(), layer.export()(inputs))
    traced = torch.jit.trace(layer, inputs, check_trace=False)
    layer.mixer.data *= 50
    assert traced(inputs).isnan().all()
    for route in routes(layer, inputs).values():
        with pytest.raises(RuntimeError, match="no longer orthogonal"):
            route()


def test_training_by_another_optimizer_warns_at_its_second_pass():
    with pytest.warns(RuntimeWarning, match=r"no longer orthogonal.*param_groups"):
        train(OrthogonalConv2d(4, 4, 3), torch.optim.Adam, lr=1e-3, steps=2)


def stretch(layer):
    spectrum = torch.fft.fft2(layer.weight.detach().double(), (3, 3))
    return torch.linalg.svdvals(spectrum.permute(2, 3, 0, 1))


def test_small_errors_in_many_entries_do_not_add_up():
    layer = scrambled(OrthogonalConv2d(256, 256, 3))
    layer.mixer.data += 4e-5 * layer.mixer.data @ torch.ones(256, 256)
    assert stretch(layer).max() > 1.01
    assert stretch(layer.eval()).max() < 1 + 1e-5


def test_an_average_of_layers_is_the_nearest_orthogonal_one():
    layer, inputs = OrthogonalConv2d(4, 4, 3), torch.randn(2, 4, 4, 4)
    average = torch.optim.swa_utils.AveragedModel(layer)
    for _ in range(3):
        average.update_parameters(train(layer, lr=0.1, steps=2))
    assert geobis.constraint_error(average.module.mixer[0]) > 1e-3
    outputs = average.eval()(inputs)
    assert (stretch(average.module) - 1).abs().max() < 1e-5
    geobis.param_groups(average)
    torch.testing.assert_close(average(inputs), outputs)


@pytest.mark.parametrize("kind", [OrthogonalConv2d, OrthogonalConvTranspose2d])
@pytest.mark.parametrize(("kernel", "stride"), [(7, 1), (6, 1), ((7, 1), 2), (3, 2)])
def test_an_exported_layer_takes_the_same_sizes_and_can_be_scripted(kind, kernel, stride):
    layer = scrambled(kind(3, 3, kernel, (stride, 1)))
    plain = pickle.loads(pickle.dumps(layer.export()))
    small, large, scripted = torch.randn(2, 3, 2, 1), torch.randn(3, 8, 8), torch.jit.script(plain)
    torch.testing.assert_close(plain(small), layer(small))
    torch.testing.assert_close(scripted(large), layer(large))
    for each in (plain, scripted) if stride > 1 and not kind.transposed else ():
        with pytest.raises((ValueError, torch.jit.Error), match="does not divide"):
            each(torch.zeros(3, 7, 8))


def test_maxmin_sorts_infinities_and_can_be_traced():
    inputs = torch.tensor([[1, math.inf, -math.inf, 2]])
    for layer in (MaxMin(), torch.fx.symbolic_trace(MaxMin()), torch.jit.script(MaxMin())):
        assert layer(inputs).tolist() == [[1, math.inf, -math.inf, 2]]


@pytest.mark.parametrize(
    "write",
    [
        nn.init.kaiming_normal_,
        nn.init.orthogonal_,
        nn.init.dirac_,
        lambda weight: weight.data.normal_(),
        lambda weight: weight.detach()[0].zero_(),
        lambda weight: setattr(weight, "data", torch.zeros_like(weight)),
    ],
)
def test_a_write_to_the_kernel_is_refused(write):
    layer = geobis.nn.OrthogonalConv2d(4, 4, 3)
    before = layer.weight.clone()
    with pytest.raises(RuntimeError, match="reset_parameters"):
        write(layer.weight)
    assert layer.weight.equal(before)


def test_the_kernel_is_read_as_any_tensor():
    layer = geobis.nn.OrthogonalConv2d(4, 4, 3)
    (layer.weight[0].sum() + layer.weight.square().sum()).backward()
    assert layer.mixer.grad.any()
    copies = (
        layer.weight.clone(),
        copy.deepcopy(layer.weight),
        pickle.loads(pickle.dumps(layer.weight)),
    )
    assert {type(each.detach().mul_(2)) for each in copies} == {torch.Tensor}


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("exported", [False, True])
def test_a_trace_refuses_a_size_that_it_would_stretch(exported):
    layer = geobis.nn.OrthogonalConv2d(2, 8, 3, stride=2, bias=False).eval()
    traced = torch.jit.trace(layer.export() if exported else layer, torch.randn(1, 2, 4, 4))
    images = torch.randn(3, 2, 6, 8)
    torch.testing.assert_close(traced(images), layer(images))
    for size in ((5, 4), (4, 5)):
        with pytest.raises(RuntimeError):
            traced(torch.randn(1, 2, *size))

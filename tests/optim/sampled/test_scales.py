"""The options `radius` and `gain`, under every rule."""

import math

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import geobis
from tests.covering import pairs
from tests.support import after, orthogonality_error, orthonormal

RULES = [
    (geobis.SGD, {"momentum": 0.9}),
    (geobis.Adam, {}),
    (geobis.Muon, {}),
]
VIEWS = [
    ((8, 8), {}),
    ((20, 5), {}),
    ((5, 20), {"cell_size": 4}),
    ((20, 5), {"manifold": "grassmann"}),
    ((6, 9), {"manifold": "sphere"}),
    ((6, 9), {"manifold": "sphere", "shape": (1, -1)}),
]


def start_on(shape, options):
    view = {key: options[key] for key in options.keys() & {"manifold", "shape"}}
    return geobis.project_(torch.randn(shape).double(), **view)


@pytest.mark.usefixtures("each_backend")
@pairs(radius=[3.0, "start"], rules=RULES, view=VIEWS)
def test_a_radius_scales_the_run_and_keeps_the_rates_meaning(view, rules, radius):
    (optimizer, rule), (shape, options) = rules, view
    start, gradients = start_on(shape, options), torch.randn(20, *shape).double()
    ours = after(3 * start, gradients, optimizer, lr=0.03, radius=radius, **rule, **options)
    # Muon's rate is relative, and the others' is a length.
    lr = 0.03 if optimizer is geobis.Muon else 0.01
    assert_close(ours, 3 * after(start, gradients, optimizer, lr=lr, **rule, **options))


@pytest.mark.parametrize(
    "options",
    [
        {"design": "bernoulli"},
        {"scores": "proxy"},
        {"budget": 3, "blocks": "rows"},
        {"budget": 3, "manifold": "sphere"},
        {"design": "weighted-partition"},
    ],
    ids=str,
)
@pytest.mark.parametrize(("optimizer", "rule"), RULES[:2])
def test_a_radius_scales_a_scored_run_too(optimizer, rule, options):
    start, gradients = start_on((9, 6), options), torch.randn(8, 9, 6).double()
    ours = after(3 * start, gradients, optimizer, lr=0.03, radius=3.0, **rule, **options)
    assert_close(ours, 3 * after(start, gradients, optimizer, lr=0.01, **rule, **options))


@pytest.mark.parametrize(("optimizer", "rule"), RULES)
@pytest.mark.parametrize("options", [{}, {"manifold": "sphere", "shape": (1, -1)}], ids=str)
def test_a_starting_radius_does_not_drift(options, optimizer, rule):
    start = 0.37 * orthonormal(12, 12).float()
    gradients = torch.randn(700, 12, 12)
    end = after(start, gradients, optimizer, lr=1e-3, radius="start", **rule, **options)
    assert end.norm() / start.norm() == pytest.approx(1, abs=4e-7)


def test_a_long_row_keeps_its_norm():
    start = torch.randn(1500, 1500) / 40
    options = {"manifold": "sphere", "shape": (1, -1), "radius": "start"}
    end = after(start, torch.randn(2, 1500, 1500), geobis.Muon, **options)
    assert end.double().norm() / start.double().norm() == pytest.approx(1, abs=2e-7)


def test_each_row_of_a_table_keeps_its_own_start_and_padding_stays_zero():
    table = nn.Embedding(7, 4, padding_idx=2, sparse=True)
    before = table.weight.detach().clone()
    optimizer = geobis.Adam(geobis.param_groups(table, sphere={"weight": {"radius": "start"}}), 0.1)
    assert torch.equal(table.weight, before)
    for step in range(5):
        optimizer.zero_grad()
        table(torch.tensor([step, 2, 6])).sum().backward()
        optimizer.step()
    assert_close(table.weight.norm(dim=1), before.norm(dim=1))
    assert (table.weight != before).any(1).tolist() == [True, True, False, True, True, False, True]


def test_weights_loaded_in_a_run_bring_their_own_start():
    weight = nn.Parameter(2 * torch.eye(5))
    optimizer = geobis.Adam([weight], radius="start")
    for scale in (2, 5):
        weight.data.copy_(scale * torch.eye(5))
        weight.grad = torch.randn(5, 5)
        optimizer.step()
        assert orthogonality_error(weight / scale) < 1e-6


@pytest.mark.usefixtures("each_backend")
@pytest.mark.parametrize("maximize", [False, True])
@pytest.mark.parametrize(("optimizer", "rule"), RULES)
@pytest.mark.parametrize(
    ("shape", "options"), [*VIEWS, ((9, 6), {"manifold": "isospectral", "side": "both"})], ids=str
)
def test_a_gain_follows_a_scalar_optimizer_of_torch(shape, options, optimizer, rule, maximize):
    weight, lr = nn.Parameter(2 * start_on(shape, options)), 0.003
    stepper = optimizer([weight], lr, gain=True, maximize=maximize, **rule, **options)
    table = options == {"manifold": "sphere"}
    axes = 1 if table else (0, 1)
    logarithms = nn.Parameter(weight.detach().norm(dim=axes).log())
    peer = (torch.optim.SGD if optimizer is geobis.SGD else torch.optim.Adam)(
        [logarithms], 1.0, maximize=maximize, **rule
    )
    for _ in range(15):
        weight.grad, before = torch.randn(shape).double(), logarithms.detach().clone()
        logarithms.grad = (weight.grad * weight.detach()).sum(axes)
        entry = weight.detach().square().mean(axes).sqrt()
        rate = {
            geobis.SGD: lr / weight.detach().square().sum(axes),
            # On an isospectral weight Adam's rate is an angle.
            geobis.Adam: lr / 4 * (math.sqrt(shape[0]) if "side" in options else 1 / entry),
            geobis.Muon: lr / 4,
        }[optimizer]
        stepper.step()
        peer.step()
        logarithms.data = before + rate * (logarithms.data - before)
        assert_close(weight.detach().norm(dim=axes).log(), logarithms.detach(), atol=1e-9, rtol=0)


@pytest.mark.parametrize(
    ("optimizer", "lr"), [(geobis.SGD, 0.1), (geobis.Adam, 0.1), (geobis.Muon, 0.2)]
)
def test_a_gain_finds_the_nearest_multiple_of_a_rotation(optimizer, lr):
    target = 2.5 * torch.eye(6) + torch.randn(6, 6) / 3
    left, values, right = torch.linalg.svd(target)
    weight = nn.Parameter(torch.eye(6))
    stepper = optimizer([weight], lr, gain=True)
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(stepper, 400)
    for _ in range(400):
        weight.grad = weight.detach() - target
        stepper.step()
        scheduler.step()
    assert_close(weight.detach(), values.mean() * left @ right, atol=2e-3, rtol=0)


@pytest.mark.parametrize("optimizer", [geobis.SGD, geobis.Adam, geobis.Muon])
@pytest.mark.parametrize("size", [1e-30, 9e29])
def test_a_gain_survives_any_gradient_and_a_rate_of_zero_changes_no_bit(optimizer, size):
    start, gradients = 0.3 * orthonormal(8, 8).float(), size * torch.rand(5, 8, 8)
    end = after(start, gradients, optimizer, gain=True)
    assert geobis.constraint_error(end, gain=True) < 1e-5
    assert torch.equal(after(start, gradients, optimizer, gain=True, lr=0), start)


@pytest.mark.parametrize("optimizer", [geobis.SGD, geobis.Adam, geobis.Muon])
def test_a_gain_that_is_driven_to_zero_leaves_the_weight_on_its_manifold(optimizer):
    weight = nn.Parameter(torch.eye(4))
    stepper = optimizer([weight], 2.0, gain=True)
    for _ in range(300):
        weight.grad = weight.detach() / weight.detach().abs().max()
        stepper.step()
    assert 0 < weight.abs().max() < 1e-3
    assert geobis.constraint_error(weight, gain=True) < 1e-5


@pytest.mark.parametrize(("optimizer", "rule"), RULES)
def test_a_complex_weight_takes_a_radius_and_a_gain(optimizer, rule):
    start = 2 * orthonormal(6, 6, dtype=torch.complex128)
    gradients = torch.randn(5, 6, 6, dtype=torch.complex128) - 3 * start
    assert orthogonality_error(after(start, gradients, optimizer, radius=2, **rule) / 2) < 1e-12
    grown = after(start, gradients, optimizer, gain=True, **rule)
    assert grown.norm() > 1.001 * start.norm()
    assert orthogonality_error(grown * 6**0.5 / grown.norm()) < 1e-12


@pytest.mark.parametrize(
    ("options", "scale"),
    [({"radius": 2}, 2), ({"gain": True}, 1), ({"radius": 3, "gain": True}, 3)],
)
def test_a_fresh_weight_starts_at_its_radius(options, scale):
    layer = nn.Linear(9, 5)
    geobis.Adam(geobis.param_groups(layer, orthogonal={"weight": options}))
    assert orthogonality_error(layer.weight / scale) < 1e-6


def test_start_keeps_a_fresh_weights_norm():
    layer = nn.Linear(9, 5)
    norm = layer.weight.norm().item()
    geobis.param_groups(layer, orthogonal={"weight": {"radius": "start"}})
    assert orthogonality_error(layer.weight * 5**0.5 / norm) < 1e-6


def test_a_learnt_gain_is_not_projected_away():
    layer = nn.Linear(4, 4)
    layer.weight.data = 1.7 * torch.eye(4)
    with pytest.warns(UserWarning, match="weight, the weight keeps its own scale"):
        geobis.param_groups(layer, orthogonal={"weight": {"gain": True, "radius": 1}})
    assert torch.equal(layer.weight, 1.7 * torch.eye(4))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        *(({"radius": value}, "radius=.*positive") for value in (0, -1, math.nan, "own", True)),
        ({"gain": 0.5}, "gain=0.5.*radius"),
        ({"radius": 2, "manifold": "isospectral"}, "radius does not fit"),
        ({"gain": True, "manifold": "poincare"}, "gain does not fit"),
        ({"gain": True, "manifold": "euclidean"}, "gain does not fit"),
        ({"radius": 2}, r"not on.*project_\(parameter, 'orthogonal', radius=2\)"),
        ({}, "give radius='start'"),
    ],
    ids=str,
)
def test_a_scale_that_does_not_fit_is_refused(options, message):
    with pytest.raises(ValueError, match=message):
        geobis.Adam([{"params": [nn.Parameter(torch.eye(3) / 2)], **options}])


@pytest.mark.parametrize("change", [{"gain": True}, {"radius": 1.0}, {"split": 2}], ids=str)
def test_the_constraint_cannot_change_in_a_run_or_by_a_checkpoint(change):
    weight = nn.Parameter(torch.eye(4))
    optimizer, weight.grad = geobis.Adam([weight]), torch.ones(4, 4)
    with pytest.raises(ValueError, match=f"saved with {min(change)}="):
        optimizer.load_state_dict(geobis.Adam([weight], **change).state_dict())
    optimizer.param_groups[0].update(change)
    with pytest.raises(ValueError, match=f"{min(change)} cannot change"):
        optimizer.step()

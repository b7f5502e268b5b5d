"""`param_groups` gives the constraint that the user meant, or says why not."""

import copy
import warnings

import geoopt
import pytest
import torch
from torch import nn
from torch.testing import assert_close

import geobis
from tests.support import PATTERNS, Network, assert_identical, orthogonality_error, orthonormal

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


def fit(model, inputs, steps=5, **patterns):
    optimizer = geobis.Adam(geobis.param_groups(model, **patterns), 0.05)
    for _ in range(steps):
        optimizer.zero_grad()
        model(inputs).float().sin().sum().backward()
        optimizer.step()
    return optimizer


@pytest.mark.parametrize(
    ("layer", "inputs"),
    [
        (lambda: nn.Conv2d(16, 16, 1, groups=4, bias=False), (16, 2, 2)),
        (lambda: nn.Conv2d(4, 24, 2, 2, groups=2, bias=False), (4, 4, 2)),
        (lambda: nn.Conv1d(6, 6, 1, groups=6, bias=False), (6, 3)),
        (lambda: nn.ConvTranspose2d(8, 4, 2, 2, groups=2, bias=False), (8, 2, 2)),
        (lambda: nn.ConvTranspose1d(12, 3, 2, 2, groups=3, bias=False), (12, 3)),
    ],
)
def test_a_grouped_convolution_is_an_orthogonal_operator(layer, inputs):
    model, inputs = layer(), torch.randn(inputs)
    fit(model, inputs, orthogonal="weight")
    jacobian = torch.autograd.functional.jacobian(model, inputs).reshape(-1, inputs.numel())
    assert orthogonality_error(jacobian) < 2e-6


def test_overlapping_windows_are_warned_of_before_anything_changes():
    model = nn.Conv2d(8, 8, 3)
    before = copy.deepcopy(model)
    with pytest.raises(UserWarning, match=r"weight, .*not orthogonal.*Lipschitz"):
        geobis.param_groups(model, orthogonal="weight")
    assert_identical(model, before)


@pytest.mark.parametrize(("manifold", "rows"), [("orthogonal", 4), ("grassmann", 4), ("sphere", 1)])
def test_a_start_with_no_nearest_point_is_refused(manifold, rows):
    model = nn.Sequential(nn.Linear(9, 4), nn.Linear(9, 4))
    nn.init.zeros_(model[1].weight[:rows])
    before = copy.deepcopy(model)
    with pytest.raises(ValueError, match=r"1.weight: .*zeros.*at random"):
        geobis.param_groups(model, **{manifold: "*.weight"})
    assert_identical(model, before)


def test_a_trained_weight_is_warned_of():
    torch.manual_seed(0)
    model, inputs = nn.Linear(64, 48), torch.randn(256, 64)
    targets, optimizer = (
        inputs[:, :3] @ torch.randn(3, 48),
        torch.optim.Adam(model.parameters(), 0.01),
    )
    for _ in range(20):
        optimizer.zero_grad()
        (model(inputs) - targets).square().mean().backward()
        optimizer.step()
    with pytest.raises(UserWarning, match=r"weight, .*no fresh random start.*isospectral"):
        geobis.param_groups(model, orthogonal="weight")


@pytest.mark.parametrize("shape", [(2, 2), (9, 9), (1, 50), (16, 16), (300, 4), (100, 300)])
@pytest.mark.parametrize(
    "initialise",
    [
        nn.init.kaiming_uniform_,
        nn.init.normal_,
        nn.init.trunc_normal_,
        lambda w: nn.init.orthogonal_(w, 2),
    ],
)
def test_a_fresh_weight_is_not(shape, initialise):
    for _ in range(10):
        model = nn.Linear(*shape)
        initialise(model.weight)
        geobis.param_groups(model, orthogonal="weight")
        assert orthogonality_error(model.weight) < 1e-6


@pytest.mark.parametrize("sparse", [False, True])
@pytest.mark.parametrize(
    ("manifold", "dtype"),
    [
        ("sphere", torch.float32),
        ("sphere", torch.bfloat16),
        ("poincare", torch.float32),
    ],
)
def test_a_padding_row_stays_zero(manifold, dtype, sparse):
    table = nn.Embedding(20, 6, padding_idx=3, sparse=sparse, dtype=dtype)
    table.weight.data /= 10
    optimizer = fit(table, torch.arange(20), **{manifold: "weight"})
    optimizer.load_state_dict(optimizer.state_dict())
    optimizer.step()
    assert not table.weight[3].any()
    others = table.weight[torch.arange(20) != 3]
    assert geobis.constraint_error(others, manifold) < 3 * torch.finfo(dtype).eps


def test_on_the_hyperboloid_a_padding_row_is_the_origin():
    table = nn.Embedding(9, 3, padding_idx=3)
    fit(table, torch.arange(9), lorentz="weight")
    assert table.weight[3].tolist() == [1, 0, 0]


def test_filters_that_are_orthonormal_only_as_one_matrix_are_warned_of():
    model = nn.Conv1d(8, 8, 1, groups=2)
    nn.init.orthogonal_(model.weight)
    with pytest.raises(UserWarning, match=r"weight, .*as one matrix.*shape"):
        geobis.param_groups(model, orthogonal="weight")


def test_rows_outside_the_ball_are_warned_of():
    with pytest.raises(UserWarning, match=r"rim.*near the origin"):
        geobis.param_groups(nn.Embedding(5, 9), poincare="weight")


@pytest.mark.parametrize(
    ("theirs", "ours", "agree"),
    [
        (geoopt.Stiefel(), "orthogonal", True),
        (geoopt.Sphere(), "sphere", True),
        (geoopt.Euclidean(), "euclidean", True),
        (geoopt.PoincareBall(), "poincare", True),
        (geoopt.PoincareBall(c=2), "poincare", False),
        (geoopt.PoincareBall(), "euclidean", False),
        (geoopt.Sphere(), "orthogonal", False),
    ],
    ids=str,
)
def test_another_librarys_manifold_is_warned_of_unless_it_is_ours(theirs, ours, agree):
    start = torch.eye(3) / (2 if ours == "poincare" else 1)
    with warnings.catch_warnings(record=True, action="always") as caught:
        geobis.Adam([("w", geoopt.ManifoldParameter(start, manifold=theirs))], manifold=ours)
    assert [str(each.message)[:25] for each in caught] == ["w carries another library"] * (
        not agree
    )


@pytest.mark.parametrize(
    ("group", "outcome", "message"),
    [
        ({"manifold": "poincare", "c": 2}, ValueError, "c=2.*curvature=c"),
        ({"manifold": "lorentz", "k": 0.5}, ValueError, "k=0.5"),
        ({"curvature": 3}, UserWarning, "'curvature'.*ignores"),
        ({"dim": 768}, ValueError, "dim=768 is for a table"),
        ({"split": "train"}, ValueError, "split='train' is not valid"),
        ({"gains": [1, 2]}, UserWarning, "'gains'.*mean 'gain'"),
    ],
)
def test_keys_that_ask_for_another_geometry_are_not_ignored_in_silence(group, outcome, message):
    with pytest.raises(outcome, match=message):
        geobis.Adam([{"params": [nn.Parameter(torch.eye(3))], **group}])


def test_stacked_experts_take_their_shape_as_an_option():
    model = nn.Bilinear(6, 5, 4, bias=False)
    groups = geobis.param_groups(model, orthogonal={"weight": {"shape": (-1, 6, 5)}})
    model.weight.grad = torch.randn(4, 6, 5)
    geobis.Adam(groups, 0.1).step()
    assert orthogonality_error(model.weight) < 1e-6


def test_options_for_each_pattern_exclusions_and_euclidean_patterns():
    model = Network()
    head = model.head.weight.detach().clone()
    groups = geobis.param_groups(
        model,
        orthogonal={"*.weight": {"lr": 0.5}, "wide.weight": {"lr": 0.25, "cell_size": 2}},
        euclidean={"*.bias": {"weight_decay": 0.0}, "head.weight": {"betas": [0.5, 0.6]}},
        exclude="head.*",
    )
    found = [
        (group["names"], group["manifold"], group["lr"], group["weight_decay"], group["betas"][0])
        for group in geobis.Adam(groups, 1.0, weight_decay=0.1).param_groups
    ]
    assert found == [
        (PATTERNS[:2], "orthogonal", 0.5, 0.1, 0.9),
        (PATTERNS[2:], "orthogonal", 0.25, 0.1, 0.9),
        (["square.bias", "tall.bias", "wide.bias", "head.bias"], "euclidean", 1.0, 0.0, 0.9),
        (["head.weight"], "euclidean", 1.0, 0.1, 0.5),
    ]
    assert torch.equal(model.head.weight, head)


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"exclude": ["haed.weight"]}, "in exclude matches no parameter.*'head.weight'"),
        ({"euclidean": ["tall.*"]}, "tall.weight matches both.*exclude"),
        ({"euclidean": {"*.bias": 0.1}}, r"euclidean=.*\{pattern: \{option: value\}\}"),
        ({"euclidean": {"*.bias": {"weight_decy": 0}}}, "Did you mean 'weight_decay'"),
        ({"euclidean": {"*.bias": {"manifold": "sphere"}}}, "manifold is not an option"),
        ({"exclude": None}, "exclude=None.*list of patterns"),
        ({"lr": 0.1}, "lr is not a manifold"),
    ],
)
def test_bad_patterns_are_refused_with_the_model_unchanged(keywords, message):
    model = Network()
    before = copy.deepcopy(model)
    with pytest.raises(ValueError, match=message):
        geobis.param_groups(model, orthogonal=PATTERNS, **keywords)
    assert_identical(model, before)


@pytest.mark.parametrize("side", ["input", "output"])
def test_a_patterns_side_is_the_layers_however_it_stores_its_weight(side):
    from transformers.pytorch_utils import Conv1D

    linear, transposed, inputs = nn.Linear(5, 7), Conv1D(7, 5), torch.randn(9, 5)
    transposed.load_state_dict({"weight": linear.weight.T, "bias": linear.bias})
    for layer in (linear, transposed):
        fit(layer, inputs, isospectral={"weight": {"side": side}})
    assert_close(transposed.weight.T, linear.weight)


@pytest.mark.parametrize("mark", ["_fsdp_flattened", "ds_id"])
def test_a_flattened_parameter_is_refused_with_what_works(mark):
    model = nn.Linear(4, 4)
    setattr(model.weight, mark, 1)
    for patterns in ({"sphere": "weight"}, {"orthogonal": "block.weight"}):
        with pytest.raises(ValueError, match=r"FSDP1 and DeepSpeed.*FSDP2"):
            geobis.param_groups(model, **patterns)
    # DeepSpeed puts one flat buffer in place of a group's parameters.
    optimizer = geobis.Adam([nn.Parameter(orthonormal(4, 4))])
    optimizer.param_groups[0]["params"] = [nn.Parameter(torch.ones(16))]
    with pytest.raises(ValueError, match=r"FSDP1 and DeepSpeed.*FSDP2"):
        optimizer.step()

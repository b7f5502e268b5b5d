"""Bad input is refused by name, and changes nothing."""

import copy
import logging
import warnings

import numpy as np
import pytest
import torch
from torch import nn

import geobis
from tests.support import (
    PATTERNS,
    Network,
    assert_identical,
    build,
    loss_at,
    orthogonality_error,
    orthonormal,
    train,
)


@pytest.mark.parametrize(
    ("shape", "options", "message"),
    [
        ((6, 6), {"desing": "dense"}, "desing is not an option. Did you mean 'design'"),
        ((6, 6), {"design": "bernouli"}, "design='bernouli'.*Did you mean 'bernoulli'"),
        ((6, 6), {"manifold": "stiefel"}, "manifold='stiefel'.*orthogonal"),
        ((6, 6), {"retraction": "householder"}, "retraction='householder'"),
        ((6, 6), {"lr": -1}, "lr=-1"),
        ((6, 6), {"lr": float("nan")}, "lr=nan"),
        ((6, 6), {"betas": (0.9, 1)}, "betas=1"),
        ((6, 6), {"eps": 0}, "eps=0"),
        ((6, 6), {"seed": 0.5}, "seed=0.5"),
        ((6, 6), {"budget": 16}, "^w: budget=16.*from 1 to 15"),
        ((6, 6), {"budget": 0.0}, "^w: budget=0.0"),
        ((6, 6), {"budget": "all"}, "^w: budget='all'"),
        ((6, 6), {"design": "dense", "budget": 3}, "^w: budget=3 does not fit.*bernoulli"),
        ((6, 6), {"design": "matching", "budget": 3}, "^w: budget=3 does not fit"),
        ((6, 6), {"budget": "scheduled"}, "costs=.*measure_costs"),
        ((6, 6), {"budget": "scheduled", "costs": (1, 0)}, "costs=0"),
        ((6, 6), {"budget": "scheduled", "costs": (1, 1), "design": "partition"}, "does not fit"),
        ((6, 6), {"cell_size": 7}, "^w: cell_size=7.*2 to 6"),
        ((6, 6), {"cell_size": 1}, "cell_size=1"),
        ((6, 6), {"cell_size": 3, "budget": 3}, "one of the two"),
        ((6, 6), {"cell_size": 3, "design": "bernoulli"}, "cell_size=3 does not fit"),
        ((6, 6), {"floor": 0.5, "budget": 3}, "^w: floor=0.5.*at most 0.2"),
        ((6, 6), {"floor": 0, "scores": "proxy"}, "positive floor"),
        ((6, 6), {"scores": "proxy", "blocks": "rows"}, "scores='proxy' is for"),
        ((6, 6), {"share_budget": True, "design": "partition"}, "share_budget=True does not fit"),
        ((6, 6), {"blocks": "rows", "design": "partition"}, "blocks='rows' does not fit"),
        ((6, 6), {"blocks": "matchings", "design": "dense"}, "blocks='matchings' does not fit"),
        ((8, 4096), {"manifold": "isospectral", "design": "bernoulli"}, "4096×4096 array"),
        ((6, 6), {"blocks": "factors"}, "blocks='factors' does not fit"),
        ((6, 6), {"blocks": "givens", "block_size": 2}, "block_size"),
        ((6, 6), {"side": "output"}, "side is for"),
        ((6, 6), {"manifold": "grassmann"}, "whole space"),
        ((6, 6), {"manifold": "sphere", "design": "partition"}, "does not fit manifold='sphere'"),
        ((6, 6), {"manifold": "lorentz", "retraction": "qr"}, r"\['auto', 'exp'\]"),
        ((40, 40), {"design": "dpp", "budget": 200}, "at most 128"),
        ((4096, 8), {"design": "bernoulli", "blocks": "givens"}, "4096×4096 array"),
        ((4096, 8), {"design": "weighted-partition"}, "4096×4096 array"),
        ((4, 3, 3, 3), {}, r"^w: .*shape=\(4, -1\)"),
    ],
)
def test_nonsense_is_refused_with_the_fix(shape, options, message):
    with pytest.raises(ValueError, match=message):
        geobis.Adam([("w", nn.Parameter(orthonormal(*shape)))], **options)


@pytest.mark.parametrize(
    ("tensor", "options", "message"),
    [
        (torch.ones(4, 4), {}, "parameter 0 of group 2 is not on.*project_"),
        (torch.ones(4), {}, "param_groups"),
        (torch.eye(4), {"amsgrad": True, "weight_decay_scale": 2}, "amsgrad is an option of"),
        (torch.eye(4), {"nesterov": True}, "nesterov is an option of SGD"),
        (torch.eye(4), {"maximise": True}, "Did you mean 'maximize'"),
        (torch.eye(4), {"maximize": "false"}, "maximize='false'.*True or False"),
        (torch.eye(4), {"lr_scale": 1, "weight_decay_scale": 2, "seed": -1}, "seed=-1"),
        (torch.eye(4), {"budgett": 3}, "Did you mean 'budget'"),
        (torch.eye(4), {"manifold": "euclidean", "design": "dpp"}, "design does not fit"),
        (torch.eye(4).cfloat(), {"design": "bernoulli"}, "complex"),
    ],
)
def test_a_refused_group_leaves_everything_as_it_was(tensor, options, message):
    _, optimizer = build()
    before, group = (
        copy.deepcopy(optimizer.state_dict()),
        {"params": [nn.Parameter(tensor.clone())], **options},
    )
    with pytest.raises(ValueError, match=message):
        optimizer.add_param_group(group)
    assert_identical(optimizer.state_dict(), before)
    assert torch.equal(group["params"][0], tensor)
    assert group.keys() == {"params", *options}


def test_a_large_float32_start_with_determinant_minus_one_is_accepted_as_it_is():
    start = torch.linalg.qr(torch.randn(1024, 1024)).Q
    start[0] *= -start.slogdet().sign
    weight = nn.Parameter(start.clone())
    geobis.Adam([weight])
    assert torch.equal(weight, start)


def test_options_may_change_in_a_run_but_not_to_nonsense():
    model, optimizer = build(design="pivotal", budget=np.int64(3), statistics=True)
    optimizer.param_groups[0]["budget"] = 5
    train(model, optimizer, [0])
    assert optimizer.statistics()["square.weight/blocks"] == 5
    before = copy.deepcopy([model.state_dict(), dict(optimizer.state_dict()["state"])])
    for key, value in (
        ("budget", 999),
        ("manifold", "sphere"),
        ("lr", float("inf")),
    ):
        group = optimizer.param_groups[0]
        group[key], kept = value, group[key]
        with pytest.raises(ValueError, match=key):
            optimizer.step()
        group[key] = kept
    assert_identical([model.state_dict(), optimizer.state_dict()["state"]], before)


def test_a_weight_written_off_the_manifold_is_refused_at_the_next_step():
    model, optimizer = build()
    nn.init.normal_(model.tall.weight)
    loss_at(model, 0).backward()
    with pytest.raises(ValueError, match=r"tall.weight is not on.*project_"):
        optimizer.step()
    assert not optimizer.state


@pytest.mark.parametrize(
    ("shape", "design"),
    [
        ((64, 64), "dense"),
        ((4096, 8), "dense"),
        ((8, 600), "dense"),
        ((300, 300), "partition"),
        ((200, 500), "partition"),
    ],
)
def test_auto_picks_by_shape(shape, design):
    optimizer = geobis.Adam([nn.Parameter(torch.eye(*shape))])
    assert optimizer.param_groups[0]["plans"][0][0]["design"] == design


def test_param_groups_projects_only_what_is_off_and_logs_it(caplog):
    model = Network()
    nn.init.orthogonal_(model.square.weight)
    before = copy.deepcopy(model)
    with caplog.at_level(logging.INFO, "geobis"):
        groups = geobis.param_groups(
            torch.compile(model), orthogonal=PATTERNS[:2], sphere="wide.w*"
        )
    assert [record.args[0] for record in caplog.records] == PATTERNS[1:]
    assert [group["manifold"] for group in groups] == ["orthogonal", "sphere", "euclidean"]
    assert sum(len(group["params"]) for group in groups) == 8
    assert_identical([model.square, model.head], [before.square, before.head])
    assert orthogonality_error(model.tall.weight) < 1e-6


def test_param_groups_finds_a_tied_weight_by_either_name():
    model = nn.Sequential(nn.Linear(3, 3, bias=False), nn.Linear(3, 3, bias=False))
    model[1].weight = model[0].weight
    (group,) = geobis.param_groups(model, orthogonal=["1.weight"])
    assert (group["manifold"], len(group["params"])) == ("orthogonal", 1)


@pytest.mark.parametrize(
    ("patterns", "message"),
    [
        (
            {"orthogonal": ["square.weight", "tal.weight"]},
            "'tal.weight'.*Did you mean 'tall.weight'",
        ),
        ({"orthogonal": ["square.*"]}, "square.bias: .*not a matrix"),
        ({"orthogonal": ["*.weight"], "sphere": ["head.weight"]}, "head.weight matches both"),
        ({"ortogonal": ["square.weight"]}, "Did you mean 'orthogonal'"),
    ],
)
def test_param_groups_refuses_before_it_projects(patterns, message):
    model = Network()
    before = copy.deepcopy(model)
    with pytest.raises(ValueError, match=message):
        geobis.param_groups(model, **patterns)
    assert_identical(model, before)


@pytest.mark.parametrize(
    ("options", "size"), [({"cell_size": "r*"}, 22), ({"budget": 450}, 10), ({"budget": 1.0}, 100)]
)
def test_the_cell_size_comes_from_the_slides_or_the_budget(options, size):
    (plan,) = geobis.SGD([nn.Parameter(torch.eye(100))], **options).param_groups[0]["plans"][0]
    assert (plan["design"], plan["cell_size"]) == ("partition", size)


def test_param_groups_overrides_no_shape_and_guesses_none():
    with pytest.raises(ValueError, match=r"weight is not on.*shape=\(3, 8, 8\)"):
        geobis.Adam(geobis.param_groups(nn.Linear(8, 24), orthogonal="weight"), shape=(3, 8, 8))
    with pytest.raises(
        ValueError, match=r"""weight has shape.*{"weight": {"shape": \(2, 2, 2\)}}"""
    ):
        geobis.param_groups(nn.Bilinear(2, 2, 2), orthogonal="weight")


def test_a_budget_too_small_for_the_rate_is_warned_of():
    weight = nn.Parameter(torch.eye(256))
    with pytest.warns(UserWarning, match="16 of 32640 blocks.*Raise budget"):
        geobis.Adam([weight], design="bernoulli", budget=16)
    with warnings.catch_warnings(action="error"):
        geobis.Adam([weight], lr=1e-5, design="bernoulli", budget=16)
        geobis.Adam([weight], design="bernoulli")


@pytest.mark.parametrize(
    ("optimizer", "key", "value"),
    [
        (geobis.Adam, "momentum", 0.5),
        (geobis.SGD, "betas", (0.5, 0.9)),
        (geobis.Muon, "memory", 0.9),
    ],
)
def test_another_optimizers_key_is_not_ignored_in_silence(optimizer, key, value):
    with pytest.warns(UserWarning, match=f"has no {key}"):
        optimizer([{"params": [nn.Parameter(torch.eye(3))], key: value}])

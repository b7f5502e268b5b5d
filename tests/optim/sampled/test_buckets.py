"""Parameters step together just as they would alone, and all through the one step."""

import copy

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import geobis
from geobis.optim import sorting
from geobis.optim.sampled import step as sampled
from tests.covering import in_turn, pairs
from tests.support import DESIGNS, PATTERNS, assert_identical, build, train

RULES = [
    (geobis.SGD, {}),
    (geobis.SGD, {"momentum": 0.9}),
    (geobis.Adam, {"betas": (0.8, 0.9), "memory": 0.9}),
    (geobis.Muon, {}),
]


def limit_buckets(monkeypatch, entries):
    monkeypatch.setattr(sorting, "BUCKET_ENTRIES", entries)


@in_turn(
    options=2
    * [
        *({"design": design} for design in ("dense", "partition", "matching")),
        *(
            {"manifold": "isospectral", "side": s, "cell_size": 3}
            for s in ("input", "output", "both")
        ),
        {"retraction": "exp", "cell_size": 3},
        {"manifold": "sphere"},
        {"manifold": "sphere", "radius": "start"},
        {"gain": True, "cell_size": 3},
    ],
    rules=RULES,
)
def test_many_parameters_step_as_each_alone(monkeypatch, options, rules):
    optimizer, rule = rules

    def run(entries):
        limit_buckets(monkeypatch, entries)
        torch.manual_seed(0)
        shapes = [(21, 21)] * 3 + [(9, 21)] * 5 + [(21, 9)] * 2 + [(3, 5, 7)] * 4
        manifold = options.get("manifold", "orthogonal")
        weights = [
            nn.Parameter(geobis.project_(torch.randn(s).double(), manifold, s)) for s in shapes
        ]
        groups = [{"params": weights[:10]}, {"params": weights[10:], "shape": (3, 5, 7)}]
        stepper = optimizer(groups, 0.01, **rule, **options)
        for step in range(18):
            for index, weight in enumerate(weights):
                gradient = torch.randn_like(weight)
                # Now and then one rests, or has a gradient that is stored otherwise.
                gradient = gradient.mT.contiguous().mT if index == step else gradient
                weight.grad = None if index == 5 * step else gradient
            stepper.step()
        return weights, [weight.grad for weight in weights], stepper.state_dict()["state"]

    # Three of 9×21 fit in a bucket, so five of them end on a part-filled one.
    entries = 5 * 21 * 21 if rule else 3 * 9 * 21
    assert_close(run(entries), run(1), atol=1e-10, rtol=0)


def test_like_parameters_share_a_step(monkeypatch):
    sizes = []
    monkeypatch.setattr(
        sampled, "sampled_step", lambda buckets, *_: sizes.append(len(buckets[0].states))
    )
    weights = [nn.Parameter(torch.eye(*shape)) for shape in [(64, 64)] * 32 + [(150, 200)] * 3]
    for weight in weights:
        weight.grad = torch.ones_like(weight)
    geobis.Adam(weights).step()
    assert sizes == [32, 3]


@pytest.mark.usefixtures("two_threads")
@pytest.mark.parametrize("offset", [0, 4])
@pytest.mark.parametrize("side", ["input", "output"])
def test_parameters_that_share_memory_each_get_their_step(monkeypatch, side, offset):
    # Loading a tied model with assign=True leaves two parameters on one storage.
    def run():
        torch.manual_seed(0)
        stored = torch.randn(256 + offset, 384, dtype=torch.float64)
        weights = [nn.Parameter(stored[offset:]), nn.Parameter(stored[:256])]
        stepper = geobis.Adam(weights, manifold="isospectral", side=side)
        for _ in range(4):
            for weight in weights:
                weight.grad = torch.randn_like(weight)
            stepper.step()
        return stored

    together = run()
    limit_buckets(monkeypatch, 1)
    assert_close(together, run(), atol=1e-12, rtol=0)


@pairs(
    dtype=[torch.float32, torch.bfloat16],
    optimizer=[geobis.SGD, geobis.Adam],
    options=[
        *({"design": design} for design in ("auto", *DESIGNS)),
        {"statistics": True},
        {"share_budget": True},
        {"manifold": "isospectral", "side": "both"},
        {"manifold": "sphere"},
    ],
)
def test_without_the_one_step_no_constrained_weight_moves(monkeypatch, options, optimizer, dtype):
    model, stepper = build(optimizer, dtype, **options)
    monkeypatch.setattr(sampled, "sampled_step", lambda *_: None)
    # The first step rounds each new master into its weight.
    before = copy.deepcopy(train(model, stepper, [0]))
    train(model, stepper, range(2))
    for name in PATTERNS:
        assert_identical(model.get_parameter(name), before.get_parameter(name))
    assert not torch.equal(model.head.weight, before.head.weight)

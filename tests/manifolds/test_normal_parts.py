"""Two losses that agree on the manifold give the same run."""

import pytest
import torch
from hypothesis import Phase, given, settings
from hypothesis import strategies as st
from torch import nn
from torch.testing import assert_close

import geobis
from geobis.manifolds import MANIFOLDS
from tests.covering import in_turn, pairs
from tests.support import DESIGNS, PARTITIONS, RETRACTIONS, SAMPLED, run_with_normal_field

RULES = {
    "sgd": (geobis.SGD, {}),
    "momentum": (geobis.SGD, {"momentum": 0.9}),
    "nesterov": (geobis.SGD, {"momentum": 0.9, "nesterov": True, "maximize": True}),
    "adam": (geobis.Adam, {"memory": 0}),
    "memory": (geobis.Adam, {"memory": 0.99}),
}
SMALL = {"budget": 2}
CASES = [
    *({"design": design} for design in DESIGNS),
    *({"manifold": "isospectral", "design": design} for design in DESIGNS),
    *({"manifold": "isospectral", "side": side} for side in ("output", "both")),
    *({"manifold": "isospectral", "side": "both", "design": d} for d in ("partition", "bernoulli")),
    *(
        {"manifold": manifold, "design": design, **({} if design == "dense" else SMALL)}
        for manifold in ("grassmann", "sphere", "lorentz")
        for design in ("dense", *SAMPLED)
    ),
    *({"blocks": blocks, **SMALL} for blocks in ("matchings", "rows", "columns")),
    *({"retraction": retraction} for retraction in RETRACTIONS[1:]),
    *({"retraction": retraction, "design": "partition"} for retraction in RETRACTIONS[1:]),
    {"budget": "scheduled", "costs": (3.0, 1.0)},
    {"blocks": "rows", "budget": "scheduled", "costs": (0.2, 1.0)},
    {"share_budget": True},
    {"manifold": "spd", "lr": 1e-4},
    {"manifold": "fixed-rank", "rank": 2},
    {"manifold": "doubly-stochastic"},
]


def assert_blind(shape, rule, options, seed=0, size=10.0, dtype=torch.float64):
    optimizer, hyperparameters = (RULES | {"muon": (geobis.Muon, {})})[rule]
    options = {"lr": 0.004, **options}
    if options.get("design") == "dpp":
        options = {"budget": 3, **options}
    runs = [
        run_with_normal_field(
            shape, optimizer, scale, seed, steps=20, dtype=dtype, **hyperparameters, **options
        )
        for scale in (0.0, size)
    ]
    (start, plain), (_, shifted) = runs
    assert (plain - start).abs().max() > 1e-4
    assert_close(shifted, plain, atol=1e-8, rtol=0)


@in_turn(options=CASES, rule=["memory", "momentum", "adam", "nesterov", "sgd"])
@settings(max_examples=2, phases=[Phase.generate])
@given(
    rows=st.integers(4, 22),
    columns=st.none() | st.integers(4, 22),
    count=st.integers(1, 2),
    seed=st.integers(0, 1000),
    size=st.floats(1, 100),
)
def test_a_normal_field_changes_no_run(options, rows, columns, count, rule, seed, size):
    columns = rows if MANIFOLDS[options.get("manifold", "orthogonal")].square else columns or rows
    columns += options.get("manifold") == "grassmann" and rows == columns
    assert_blind((count, rows, columns), rule, options, seed, size)


@pytest.mark.usefixtures("each_backend")
@pairs(
    rule=list(RULES),
    shape=[(1, 18, 18), (1, 18, 5), (1, 5, 18)],
    design=["dense", "partition", "uniform"],
)
def test_on_each_backend_under_each_rule(design, shape, rule):
    assert_blind(shape, rule, {"design": design})


@pytest.mark.parametrize("rule", ["momentum", "memory", "muon"])
@pytest.mark.parametrize(
    ("shape", "options"),
    [
        ((1, 140, 140), {}),
        ((1, 140, 140), {"design": "dense"}),
        ((1, 70, 140), {}),
        ((1, 140, 9), {}),
    ],
    ids=str,
)
def test_at_the_sizes_where_the_defaults_change(shape, options, rule):
    assert_blind(shape, rule, options)


@pairs(
    rule=["momentum", "memory", "muon"],
    manifold=["orthogonal", "isospectral"],
    shape=[(1, 6, 6), (1, 3, 18)],
    design=["dense", PARTITIONS[0]],
)
def test_on_complex_matrices(design, shape, manifold, rule):
    assert_blind(shape, rule, {"design": design, "manifold": manifold}, dtype=torch.complex128)


@pytest.mark.parametrize("shift", [0, 10, 100])
@pytest.mark.parametrize(
    ("optimizer", "options"),
    [
        (geobis.SGD, {"lr": 0.1, "momentum": 0.9}),
        (geobis.SGD, {"lr": 0.01, "momentum": 0.9, "cell_size": 10}),
        (geobis.Adam, {"lr": 0.03}),
        (geobis.Adam, {"lr": 0.02, "cell_size": 10}),
    ],
    ids=str,
)
def test_pca_ends_at_the_optimum_whatever_is_added_to_the_diagonal(optimizer, options, shift):
    data = torch.randn(20, 20, dtype=torch.float64)
    matrix = data @ data.T / 20
    weight = nn.Parameter(geobis.project_(torch.randn(20, 4, dtype=torch.float64)))
    stepper = optimizer([weight], **options)
    for _ in range(500):
        weight.grad = -2 * (matrix @ weight + shift * weight).detach()
        stepper.step()
    reached = (weight * (matrix @ weight)).sum()
    assert_close(reached, torch.linalg.eigvalsh(matrix)[-4:].sum(), atol=1e-9, rtol=0)

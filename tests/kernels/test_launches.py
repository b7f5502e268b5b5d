"""How many kernels a step would compile and launch on a GPU, by Triton's own keys."""

import os
from collections import defaultdict

import pytest
import torch
from torch import nn

import geobis
from geobis.kernels import trials
from geobis.kernels.fallback import WithFallback
from tests.kernels.launches import CPU, Dry, Graph, NoWaiting, as_on_a_gpu, captured
from tests.kernels.models import RULES, llama_step, with_gradients
from tests.support import DESIGNS, build, orthonormal, train

pytest.importorskip("triton")
pytestmark = pytest.mark.skipif(
    os.environ.get("TRITON_INTERPRET") == "1", reason="the interpreter compiles nothing"
)
TYPES = [torch.float32, torch.bfloat16]


def cost(stepper, dry):
    """The launches and the operations of a step, in which the host must not wait."""
    dry.launches.clear()
    with NoWaiting(), Graph() as graph:
        stepper.step()
    return [launch[0] for launch in dry.launches], graph.operations


@pytest.mark.parametrize(
    ("rule", "dtype", "most"),
    [
        ("Adam", torch.float32, 54),
        ("Adam", torch.bfloat16, 64),
        ("Muon", torch.float32, 280),
        ("Muon", torch.bfloat16, 311),
    ],
    ids=str,
)
def test_a_llama_of_8_layers_costs_what_one_of_2_does(monkeypatch, rule, most, dtype):
    dry = as_on_a_gpu(monkeypatch, Dry())
    shallow, deep = (cost(llama_step(rule, dtype, layers), dry) for layers in (2, 8))
    assert shallow == deep
    assert 0 < sum(map(len, deep)) <= most


@pytest.mark.parametrize("dtype", TYPES, ids=str)
@pytest.mark.parametrize("rule", [geobis.Adam, geobis.SGD, geobis.Muon])
def test_free_parameters_cost_the_same_in_any_number(monkeypatch, rule, dtype):
    dry, costs = as_on_a_gpu(monkeypatch, Dry()), []
    for count in (2, 100):
        convolution = nn.Conv2d(2, 3, 3).to(memory_format=torch.channels_last)
        model = nn.Sequential(convolution, *(nn.Linear(3, 4) for _ in range(count))).to(dtype)
        options = {"momentum": 0.9} if rule is geobis.SGD else {}
        stepper = rule(with_gradients(model).parameters(), lr=0.01, manifold="euclidean", **options)
        stepper.step()
        costs.append(cost(stepper, dry))
    assert costs[0] == costs[1]
    assert sum(map(len, costs[0])) <= 30


@pytest.mark.parametrize("rule", RULES)
def test_experts_that_miss_steps_need_no_new_kernel(monkeypatch, rule):
    dry = as_on_a_gpu(monkeypatch, Dry())
    experts = [nn.Parameter(orthonormal(16, 16).float()) for _ in range(32)]
    options = {"manifold": "fixed-norm"} if rule == "Muon" else {"design": "partition"}
    stepper, counts = RULES[rule](experts, lr=1e-3, cell_size=8, **options), []
    for step in range(200):
        for expert in experts:
            expert.grad = torch.randn(16, 16) if not step or torch.rand(()) > 0.02 else None
        before = len(dry.launches)
        stepper.step()
        counts.append((len(dry.launches) - before, len(set(dry.launches))))
    launches, kernels = zip(*counts, strict=True)
    assert len({stepper.state[expert]["step"] for expert in experts}) > 5
    assert kernels[-1] == kernels[0] > 0
    assert max(launches) == launches[0]


@pytest.mark.parametrize("dtype", TYPES, ids=str)
@pytest.mark.parametrize("rule", RULES)
def test_a_capture_loads_no_kernel(monkeypatch, rule, dtype):
    dry = as_on_a_gpu(monkeypatch, Dry())
    stepper = llama_step(rule, dtype, 1, lr=torch.tensor(1e-3))
    loaded = set(dry.launches)
    dry.launches.clear()
    captured(stepper)
    assert set() < set(dry.launches) <= loaded


@pytest.mark.parametrize(
    "options",
    [
        *({"design": design} for design in DESIGNS),
        {"design": "bernoulli", "scores": "proxy"},
        {"design": "partition", "dtype": torch.bfloat16, "gain": True},
        {"design": "partition", "manifold": "isospectral", "side": "both"},
        {"optimizer": geobis.SGD, "design": "partition", "momentum": 0},
        {"optimizer": geobis.Muon, "cell_size": 4},
        {"optimizer": geobis.Muon, "manifold": "fixed-norm", "dtype": torch.float16},
        {"manifold": "sphere"},
    ],
    ids=str,
)
def test_the_trials_run_the_very_kernels_that_the_steps_do(monkeypatch, options):
    dry = as_on_a_gpu(monkeypatch, Dry())
    train(*build(**options), range(2))
    assert_tried(dry)


@pytest.mark.parametrize("dtype", TYPES, ids=str)
@pytest.mark.parametrize("rule", RULES)
def test_so_they_do_for_a_llama(monkeypatch, rule, dtype):
    dry = as_on_a_gpu(monkeypatch, Dry())
    llama_step(rule, dtype, 2)
    assert_tried(dry)


def assert_tried(dry):
    tried = Dry()
    assert not [case for case in dry.variants if trials.fault(tried, *case, CPU)]
    assert set() < set(dry.launches) <= set(tried.launches)


def test_a_variant_is_tried_once(monkeypatch):
    backend = as_on_a_gpu(monkeypatch, WithFallback(CPU, Dry()))
    train(*build(design="partition"), range(1))
    assert set(backend.faults.values()) == {None}
    monkeypatch.setattr(trials, "fault", lambda *_: pytest.fail("tried again"))
    train(*build(design="partition"), range(20))


def test_a_narrow_table_is_measured_by_many_programs(monkeypatch):
    rows = pytest.importorskip("geobis.kernels.gpu.rows")
    monkeypatch.setattr(rows, "multiply_rows", defaultdict(lambda: lambda *_: None))
    rows.row_sizes(torch.ones(1, 64_000, 32))
    assert list(rows.multiply_rows) == [(1000,)]

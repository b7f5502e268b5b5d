"""The path that a step takes on a GPU, run on the CPU with the twins for kernels."""

import copy
import math

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import geobis
from tests.kernels.launches import Graph, NoWaiting, as_on_a_gpu, captured
from tests.kernels.models import RULES, llama_step, with_gradients
from tests.support import (
    assert_identical,
    build,
    loss_at,
    orthogonality_error,
    orthonormal,
    train,
)

EACH_RULE = pytest.mark.parametrize(
    "options",
    [
        {"optimizer": geobis.Adam, "betas": (0.5, 0.99)},
        {"optimizer": geobis.Adam, "gain": True},
        {"optimizer": geobis.SGD, "momentum": 0.9},
        {"optimizer": geobis.Muon},
        {"optimizer": geobis.Muon, "manifold": "fixed-norm"},
    ],
    ids=str,
)


@EACH_RULE
def test_weights_that_miss_steps_move_as_they_do_on_the_cpu(monkeypatch, options):
    def run(optimizer, **options):
        torch.manual_seed(0)
        weights = [nn.Parameter(orthonormal(12, 8).float()) for _ in range(4)]
        stepper = optimizer(weights, lr=0.01, cell_size=4, **options)
        for _ in range(90):
            for weight, chance in zip(weights, (1.0, 0.9, 0.8, 0.5), strict=True):
                weight.grad = torch.randn(12, 8) if torch.rand(()) < chance else None
            stepper.step()
        return weights, stepper.state_dict()["state"]

    expected = run(**options)
    as_on_a_gpu(monkeypatch)
    assert_close(run(**options), expected, atol=3e-4, rtol=1e-3)
    assert len({state["step"] for state in expected[1].values()}) > 2


@EACH_RULE
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_a_flag_skips_a_bad_step_without_a_wait(monkeypatch, options, dtype):
    as_on_a_gpu(monkeypatch)
    model, optimizer = build(cell_size=4, dtype=dtype, **options)
    train(model, optimizer, range(63))
    before = copy.deepcopy([model.state_dict(), optimizer.state_dict()])
    model.tall.weight.grad[2, 3] = math.nan
    with NoWaiting():
        optimizer.step()
    with pytest.warns(RuntimeWarning, match="of tall.weight is"):
        assert_identical([model.state_dict(), optimizer.state_dict()], before)


def test_a_flag_skips_the_step_of_a_whitened_head_and_of_gains(monkeypatch):
    as_on_a_gpu(monkeypatch)
    head, hidden = weights = [nn.Parameter(torch.randn(9, 8)) for _ in "12"]
    groups = [
        {"params": [head], "manifold": "euclidean", "whiten": True},
        {"params": [hidden], "manifold": "fixed-norm", "gain": True},
    ]
    optimizer = geobis.Muon(groups)
    head.grad, hidden.grad = torch.randn(2, 9, 8)
    optimizer.step()
    before = copy.deepcopy([weights, optimizer.state_dict()])
    head.grad[0, 0] = hidden.grad[0, 0] = math.nan
    with NoWaiting():
        optimizer.step()
    with pytest.warns(RuntimeWarning, match="skipped"):
        assert_identical([weights, optimizer.state_dict()], before)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("rule", RULES)
def test_the_twins_neither_wait_nor_loop_over_layers(monkeypatch, rule, dtype):
    as_on_a_gpu(monkeypatch)
    graphs = Graph(), Graph()
    for layers, graph in zip((2, 3), graphs, strict=True):
        stepper = llama_step(rule, dtype, layers)
        with NoWaiting(), graph:
            stepper.step()
    assert graphs[0].operations == graphs[1].operations


class TestReplays:
    def model(self):
        torch.manual_seed(0)
        model = nn.Sequential(nn.Embedding(20, 8), nn.Linear(8, 8), nn.Linear(8, 3))
        return with_gradients(model)

    @pytest.mark.filterwarnings("error")
    def test_follow_the_schedule_in_every_group(self, monkeypatch):
        as_on_a_gpu(monkeypatch)

        def run(in_a_graph):
            model = self.model()
            rate = torch.tensor(0.05) if in_a_graph else 0.05
            optimizer = geobis.Muon(model, lr=rate, cell_size=8)
            assert len(optimizer.param_groups) == 4
            schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.6)
            optimizer.step()
            step = captured(optimizer).replay if in_a_graph else optimizer.step
            for _ in range(5):
                schedule.step()
                for parameter in model.parameters():
                    parameter.grad.normal_()
                step()
            return model.state_dict()

        assert_close(run(True), run(False), atol=1e-4, rtol=0)

    def test_warn_of_a_schedule_that_they_cannot_follow(self, monkeypatch):
        as_on_a_gpu(monkeypatch)
        optimizer = geobis.Muon(self.model(), cell_size=8)
        torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.6)
        optimizer.step()
        with pytest.warns(RuntimeWarning, match="will not follow its scheduler"):
            captured(optimizer)

    @pytest.mark.parametrize("options", [{}, {"radius": "start"}, {"gain": True}], ids=str)
    def test_take_out_drift(self, monkeypatch, options):
        as_on_a_gpu(monkeypatch)
        model, optimizer = build(cell_size=4, **options)
        weights = model.square.weight, model.tall.weight, model.wide.weight
        loss_at(model, 0).backward()
        optimizer.step()
        graph = captured(optimizer)

        def errors():
            return [orthogonality_error(w * min(w.shape) ** 0.5 / w.norm()) for w in weights]

        # As much as millions of steps would add up.
        for weight in weights:
            weight.data += 3e-5 * weight.norm() / 3 * torch.randn_like(weight)
        assert min(errors()) > 3e-5
        for _ in range(200):
            graph.replay()
        assert max(errors()) < 2e-6

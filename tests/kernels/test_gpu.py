"""The Triton kernels. Without a GPU they run in Triton's interpreter, on CPU tensors.

The interpreter is chosen when Triton is imported, so these tests then run in a process of their
own, which `test_in_the_interpreter` starts.
"""

import copy
import math
import os
import subprocess
import sys
import warnings
from contextlib import nullcontext

import pytest
import torch
from torch.testing import assert_close

import geobis
from geobis import kernels as selection
from geobis.kernels import cpu, trials
from geobis.kernels.variants import VARIANTS
from tests import oracle
from tests.kernels.launches import Graph, NoWaiting, as_on_a_gpu, captured
from tests.kernels.twins import Twins
from tests.support import (
    after,
    assert_identical,
    batch,
    orthogonality_error,
    orthonormal,
    run_with_normal_field,
)

triton = pytest.importorskip("triton")

INTERPRETED = os.environ.get("TRITON_INTERPRET") == "1"
DEVICE = "cuda" if torch.cuda.is_available() and not INTERPRETED else "cpu"
RUNNABLE = INTERPRETED or DEVICE == "cuda"

if INTERPRETED:
    # Patching the language anew at each launch and each call of a helper is a third of the time.
    from triton.runtime import interpreter

    patch_language, patched = interpreter._patch_lang, set()

    def patch_once(function):
        if function.__module__ not in patched:
            patch_language(function)
            patched.add(function.__module__)
        return interpreter._LangPatchScope()

    interpreter._patch_lang = patch_once


@pytest.mark.skipif(RUNNABLE, reason="the kernels already run in this process")
def test_in_the_interpreter():
    command = [sys.executable, "-m", "pytest", "-q", "-x", "-p", "no:cacheprovider", __file__]
    environment = {**os.environ, "TRITON_INTERPRET": "1"}
    result = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout


def in_rounds(first, second, angles, rows):
    """Rotations in the order in which the GPU takes them."""
    order = (first // rows * rows + (first + second) % rows).argsort(stable=True)
    return first[order], second[order], angles[order]


def use_gpu_kernels(monkeypatch):
    """With no twin to hide behind."""
    gpu = pytest.importorskip("geobis.kernels.gpu")
    if INTERPRETED:
        as_on_a_gpu(monkeypatch, gpu)
    else:
        monkeypatch.setattr(selection, "_on_gpu", lambda _: gpu)
        monkeypatch.setattr(selection, "_select", selection._select.__wrapped__)


class TestAgainstTwins(Twins):
    __test__ = RUNNABLE
    level_tolerance = 2e-5

    @pytest.fixture
    def kernels(self):
        return pytest.importorskip("geobis.kernels.gpu")

    @pytest.fixture
    def like(self):
        return torch.zeros(1, device=DEVICE)

    def in_order(self, first, second, angles, rows):
        return in_rounds(first, second, angles, rows)


@pytest.mark.parametrize(
    ("optimizer", "options"),
    [
        (geobis.Adam, {"cell_size": 3}),
        (geobis.Adam, {"design": "bernoulli", "scores": "proxy"}),
        (geobis.SGD, {"design": "bernoulli"}),
        (geobis.Muon, {"cell_size": 5, "gain": True}),
        (geobis.Muon, {"cell_size": 5, "manifold": "fixed-norm"}),
        (geobis.SGD, {"cell_size": 3, "radius": "start"}),
    ],
    ids=str,
)
class TestWholeSteps:
    __test__ = RUNNABLE

    def start(self, optimizer, options, device):
        torch.manual_seed(0)
        model = torch.nn.Linear(9, 9)
        groups = geobis.param_groups(model, orthogonal="weight")
        model.to(device)
        momentum = {"momentum": 0.5} if optimizer is geobis.SGD else {}
        return model, optimizer(groups, lr=1e-2, **momentum, **options)

    def backward(self, model, step):
        model.zero_grad()
        model(batch(step)[0].to(model.bias.device)).tanh().sum().backward()

    def test_follow_the_cpu_and_never_wait(self, monkeypatch, optimizer, options):
        expected, on_cpu = self.start(optimizer, options, "cpu")
        rotate = cpu.rotate_pairs
        monkeypatch.setattr(
            cpu, "rotate_pairs", lambda point, *pairs: rotate(point, *in_rounds(*pairs, 9))
        )
        # Step 32 measures Adam's noise.
        on_cpu.state[expected.weight]["step"] = 29
        for step in range(4):
            self.backward(expected, step)
            on_cpu.step()
        use_gpu_kernels(monkeypatch)
        model, stepper = self.start(optimizer, options, DEVICE)
        stepper.state[model.weight]["step"] = 29
        for step in range(4):
            self.backward(model, step)
            # The first step reads the weights, to see that they are still on their manifold.
            with NoWaiting() if step else nullcontext():
                stepper.step()
        assert_close(model.weight.cpu(), expected.weight, atol=2e-5, rtol=0)
        assert orthogonality_error(3 * model.weight.cpu() / model.weight.cpu().norm()) < 1e-6

    def test_a_device_flag_skips_a_bad_step(self, monkeypatch, optimizer, options):
        use_gpu_kernels(monkeypatch)
        model, stepper = self.start(optimizer, options, DEVICE)
        self.backward(model, 0)
        stepper.step()
        # The next step would correct the drift, and measure Adam's noise.
        stepper.state[model.weight]["step"] = 63
        before = copy.deepcopy([model.state_dict(), stepper.state_dict()])
        model.weight.grad[2, 3] = math.nan
        with NoWaiting():
            stepper.step()
        with (
            warnings.catch_warnings(action="error"),
            pytest.raises(RuntimeWarning, match="of weight is"),
        ):
            stepper.state_dict()
        assert_identical([model.state_dict(), stepper.state_dict()], before)


def many(count, shape, dtype=torch.float32, optimizer=geobis.Adam, **options):
    """Like weights and a free one, with their gradients, after one step."""
    torch.manual_seed(0)
    starts = [*(orthonormal(*shape) for _ in range(count)), torch.ones(3)]
    weights = [torch.nn.Parameter(start.to(DEVICE, dtype)) for start in starts]
    for weight in weights:
        weight.grad = torch.randn_like(weight)
    groups = [{"params": weights[:-1]}, {"params": weights[-1:], "manifold": "euclidean"}]
    stepper = optimizer(groups, **{"design": "partition", "lr": 0.01, **options})
    stepper.step()
    return weights, stepper


class TestLaunches:
    __test__ = RUNNABLE

    @pytest.mark.parametrize(
        ("shape", "dtype", "options", "launches"),
        [
            ((8, 8), torch.float32, {"cell_size": 4}, 6),
            # One is for the free weight's master.
            ((5, 8), torch.bfloat16, {"cell_size": 4}, 9),
            ((5, 8), torch.bfloat16, {"cell_size": 4, "manifold": "isospectral"}, 9),
            ((70, 3), torch.float32, {"cell_size": 70}, 7),
            ((8, 3), torch.float32, {"cell_size": 4, "optimizer": geobis.Muon}, 8),
        ],
        ids=str,
    )
    def test_a_batch_costs_the_same_few_at_any_size(
        self, monkeypatch, shape, dtype, options, launches
    ):
        use_gpu_kernels(monkeypatch)
        graphs = Graph(), Graph()
        for count, graph in zip((2, 3), graphs, strict=True):
            stepper = many(count, shape, dtype, **options)[1]
            with NoWaiting(), graph.recording():
                stepper.step()
        assert graphs[0].launches == graphs[1].launches
        assert len(graphs[0].launches) == launches
        assert graphs[0].operations == graphs[1].operations
        assert len(graphs[0].operations) <= 50


class TestTrials:
    __test__ = RUNNABLE

    @pytest.mark.parametrize("name", VARIANTS)
    def test_each_kernel_passes_with_room_to_spare(self, name):
        gpu = pytest.importorskip("geobis.kernels.gpu")
        assert trials.difference(gpu, name, (), torch.device(DEVICE)) < 0.3


class TestGraphs:
    __test__ = RUNNABLE

    @pytest.mark.parametrize(
        ("dtype", "options"),
        [
            (torch.float32, {"betas": (0.5, 0.9), "memory": 0.9, "gain": True}),
            (torch.bfloat16, {"manifold": "isospectral", "side": "both"}),
            (torch.float32, {"optimizer": geobis.SGD, "momentum": 0.9}),
            (torch.float32, {"optimizer": geobis.Muon}),
            (torch.bfloat16, {"optimizer": geobis.Muon, "manifold": "fixed-norm"}),
        ],
        ids=str,
    )
    @pytest.mark.filterwarnings("ignore:geobis skipped")
    def test_replays_are_ordinary_steps(self, monkeypatch, dtype, options):
        use_gpu_kernels(monkeypatch)

        def run(in_a_graph):
            # With a single cell, the draws do not matter.
            lr, shape = torch.tensor(0.01, device=DEVICE), (8 if "manifold" in options else 5, 8)
            weights, stepper = many(1, shape, dtype, lr=lr, cell_size=8, **options)
            # Step 16 measures Adam's noise.
            stepper.state[weights[0]]["step"] = 12
            step = captured(stepper).replay if in_a_graph else stepper.step
            for turn in range(6):
                lr *= 0.8
                for weight in weights:
                    weight.grad.normal_()
                weights[0].grad[0, 0] = math.nan if turn == 1 else 1.0
                (stepper.step if turn == 2 else step)()
            return weights, stepper.state_dict()["state"]

        assert_close(run(True), expected := run(False), atol=2e-5, rtol=1e-5)
        assert expected[1][0]["step"] == 17

    def test_each_replay_draws_anew(self, monkeypatch):
        use_gpu_kernels(monkeypatch)
        (weight, _), stepper = many(1, (20, 20), cell_size=2)
        graph, pairs = captured(stepper), set()
        for _ in range(3):
            before = weight.detach().clone()
            graph.replay()
            turned = (weight.detach() @ before.T).triu(1).abs() > 1e-5
            assert turned.sum() == 10
            pairs |= set(map(tuple, turned.nonzero().tolist()))
        assert len(pairs) > 24

    def test_a_capture_needs_a_step_before_it(self, monkeypatch):
        use_gpu_kernels(monkeypatch)
        weights, stepper = many(1, (8, 8))
        stepper.reset(weights[0])
        with pytest.raises(RuntimeError, match="Take an ordinary"):
            captured(stepper)


class TestFormulas:
    __test__ = RUNNABLE

    @pytest.mark.parametrize(
        ("optimizer", "formula", "rule", "shape", "steps"),
        [
            (geobis.SGD, oracle.SGD, {"momentum": 0.9}, (18, 18), 3),
            (geobis.SGD, oracle.SGD, {"momentum": 0.9}, (7, 18), 3),
            # Step 16 measures the noise.
            (geobis.Adam, oracle.Adam, {"betas": (0.5, 0.99), "memory": 0.9}, (18, 18), 18),
            (geobis.Adam, oracle.Adam, {}, (7, 18), 3),
            (geobis.Muon, oracle.Muon, {}, (18, 18), 3),
            (geobis.Muon, oracle.Muon, {}, (7, 18), 3),
        ],
    )
    def test_cells_follow_the_formula(self, monkeypatch, optimizer, formula, rule, shape, steps):
        use_gpu_kernels(monkeypatch)
        start, gradients = orthonormal(*shape).float(), torch.randn(steps, *shape)
        operands = start.to(DEVICE), gradients.to(DEVICE)
        ours = after(*operands, optimizer, lr=0.02, cell_size=9, **rule).cpu().double()
        expected = oracle.run(start, gradients, formula(**rule), 0.02, cell_size=9)
        assert_close(ours, expected, atol=2e-5 if optimizer is geobis.Muon else 2e-6, rtol=0)

    def test_a_table_follows_the_formula(self, monkeypatch):
        use_gpu_kernels(monkeypatch)
        start, gradients = torch.randn(19, 30), torch.randn(4, 19, 30)
        options = {"manifold": "sphere", "radius": "start", "cell_size": 8}
        ours = after(start.to(DEVICE), gradients.to(DEVICE), geobis.Muon, **options).cpu()
        expected = oracle.run_muon_on_spheres(start, gradients, 0.04, cell_size=8)
        assert_close(ours.double(), expected, atol=3e-6, rtol=0)

    @pytest.mark.parametrize("options", [{"cell_size": 4}, {"design": "uniform"}], ids=str)
    def test_a_normal_field_changes_no_run(self, monkeypatch, options):
        use_gpu_kernels(monkeypatch)
        common = {"steps": 4, "dtype": torch.float32, "device": DEVICE, "lr": 0.02, **options}
        ends = [run_with_normal_field((1, 8, 8), geobis.Adam, size, 0, **common) for size in (0, 3)]
        assert_close(*ends, atol=1e-5, rtol=0)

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
from itertools import product

import pytest
import torch
from torch.overrides import TorchFunctionMode
from torch.testing import assert_close

import geobis
from geobis import kernels as selection
from geobis.kernels import cpu, reference
from tests import oracle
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


@pytest.mark.skipif(RUNNABLE, reason="the kernels already run in this process")
def test_in_the_interpreter():
    command = [sys.executable, "-m", "pytest", "-q", "-x", "-p", "no:cacheprovider", __file__]
    environment = {**os.environ, "TRITON_INTERPRET": "1"}
    result = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout


@pytest.mark.skipif(INTERPRETED, reason="the interpreter compiles nothing")
@pytest.mark.parametrize(
    ("module", "name", "types", "constants"),
    [
        ("rows", "measure_row", "*fp32 *fp32 i32", [1024]),
        (
            "cells",
            "products",
            "*fp32 *fp32 *fp32 *i64 *fp32 *i1 *fp32 *fp32 *fp32 *fp32 i32 i32 i32",
            [True, 64, 64, 512],
        ),
        ("cells", "cayley", "*fp32 *i64 *fp32 *fp64 *fp32 fp32 i32 i32", [32, 0]),
        ("cells", "cayley", "*fp32 *i64 *fp32 *fp64 *fp32 fp32 i32 i32", [64, 5]),
        ("cells", "whiten", "*fp32 *fp32", [64, 5]),
        ("cells", "update", "*fp32 *fp32 *i64 *i1 i32 i32 i32", [64, 64, 512]),
        ("givens", "score_tile", "*fp32 *fp32 *fp32 *fp32 i32", [False, 32]),
        ("givens", "score_tile", "*fp32 *fp32 *fp32 *fp32 i32", [True, 32]),
        ("givens", "multiply_pair", "*fp32 *fp32 *i64 *i64 *fp32 i32", [1024]),
        ("givens", "rotate_panel", "*fp32 *i64 *i64 *fp32 *fp32 *i64 i32 i32", [32]),
        ("sampling", "fill_random", "*i64 i64 i32", [256]),
        ("sampling", "spend", "*fp32 *fp64 *fp64 fp32 i32 i32", [32, 256, 4096]),
        ("sampling", "mark_drawn", "*fp32 *fp64 *fp64 *i1 i64 i32 i32", [256]),
    ],
)
@pytest.mark.parametrize("ones", [False, True])
def test_compiles_for_sm90_without_tf32(module, name, types, constants, ones):
    from triton.backends.compiler import GPUTarget
    from triton.compiler import ASTSource

    source = pytest.importorskip(f"geobis.kernels.gpu.{module}")
    kernel = getattr(source, name)
    signature = dict(
        zip(kernel.arg_names, types.split() + ["constexpr"] * len(constants), strict=True)
    )
    fixed = dict(zip(kernel.arg_names[-len(constants) :], constants, strict=True))
    if ones:
        # A launch turns each size that equals 1 into a constant.
        fixed |= {key: 1 for key, kind in signature.items() if kind == "i32"}
        signature |= dict.fromkeys(fixed, "constexpr")
    options = {"num_stages": source.STAGES} if module == "cells" else {}
    compiled = triton.compile(
        ASTSource(kernel, signature, fixed), target=GPUTarget("cuda", 90, 32), options=options
    )
    assert compiled.asm["cubin"]
    assert compiled.metadata.shared <= 99 * 1024
    assert "tf32" not in compiled.asm["ptx"]


@pytest.mark.skipif(DEVICE == "cuda", reason="here Triton can launch")
def test_where_triton_cannot_launch_the_twins_take_over():
    with pytest.warns(RuntimeWarning, match="plain PyTorch on cuda:1"):
        assert selection._select.__wrapped__(torch.device("cuda", 1), torch.float32) is reference


def in_rounds(first, second, angles, rows):
    """Rotations in the order in which the GPU takes them."""
    order = (first // rows * rows + (first + second) % rows).argsort(stable=True)
    return first[order], second[order], angles[order]


def use_gpu_kernels(monkeypatch):
    if INTERPRETED:
        gpu, select = pytest.importorskip("geobis.kernels.gpu"), selection._select
        choose = lambda device, dtype: gpu if dtype == torch.float32 else select(device, dtype)  # noqa: E731
        monkeypatch.setattr(selection, "_select", choose)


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


class NoWaiting(TorchFunctionMode):
    """Fails on any call by the library that would make the host wait for a GPU."""

    def __torch_function__(self, function, types, args=(), kwargs=None):
        name = getattr(function, "__name__", "")
        waits = name in {
            "item",
            "tolist",
            "cpu",
            "equal",
            "nonzero",
            "__bool__",
            "__float__",
            "__int__",
        }
        if name in ("__getitem__", "__setitem__"):
            parts = args[1] if isinstance(args[1], tuple) else args[1:2]
            waits = any(getattr(part, "dtype", None) == torch.bool for part in parts)
        caller = sys._getframe(1).f_globals["__name__"]
        assert not (waits and caller.startswith("geobis")), f"{caller} calls {name}"
        return function(*args, **kwargs or {})


@pytest.mark.parametrize(
    ("optimizer", "options"),
    [
        *product(
            [geobis.Adam, geobis.SGD],
            [{"cell_size": 3}, {"design": "bernoulli"}, {"design": "bernoulli", "scores": "proxy"}],
        ),
        (geobis.Muon, {"cell_size": 5, "gain": True}),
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
        on_cpu.state[expected.weight]["step"] = 27
        for step in range(7):
            self.backward(expected, step)
            on_cpu.step()
        use_gpu_kernels(monkeypatch)
        model, stepper = self.start(optimizer, options, DEVICE)
        stepper.state[model.weight]["step"] = 27
        for step in range(7):
            self.backward(model, step)
            with NoWaiting():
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


class TestFormulas:
    __test__ = RUNNABLE

    @pytest.mark.parametrize(
        ("optimizer", "formula", "rule"),
        [
            (geobis.SGD, oracle.SGD, {"momentum": 0.9}),
            (geobis.Adam, oracle.Adam, {"betas": (0.5, 0.99), "memory": 0.9}),
            (geobis.Muon, oracle.Muon, {}),
        ],
    )
    @pytest.mark.parametrize("shape", [(18, 18), (7, 18)])
    def test_cells_follow_the_formula(self, monkeypatch, shape, optimizer, formula, rule):
        use_gpu_kernels(monkeypatch)
        start, gradients = orthonormal(*shape).float(), torch.randn(18, *shape)
        operands = start.to(DEVICE), gradients.to(DEVICE)
        ours = after(*operands, optimizer, lr=0.02, cell_size=9, **rule).cpu().double()
        expected = oracle.run(start, gradients, formula(**rule), 0.02, cell_size=9)
        assert_close(ours, expected, atol=2e-5 if optimizer is geobis.Muon else 2e-6, rtol=0)

    def test_a_fixed_norm_follows_the_formula(self, monkeypatch):
        use_gpu_kernels(monkeypatch)
        start, gradients = torch.randn(19, 30), torch.randn(4, 19, 30)
        options = {"manifold": "sphere", "shape": (1, -1), "radius": "start", "cell_size": 8}
        ours = after(start.to(DEVICE), gradients.to(DEVICE), geobis.Muon, **options).cpu()
        expected = oracle.run_muon_on_spheres(start, gradients, 0.04, cell_size=8)
        assert_close(ours.double(), expected, atol=3e-6, rtol=0)

    @pytest.mark.parametrize("options", [{"cell_size": 4}, {"design": "uniform"}], ids=str)
    def test_a_normal_field_changes_no_run(self, monkeypatch, options):
        use_gpu_kernels(monkeypatch)
        common = {"steps": 17, "dtype": torch.float32, "device": DEVICE, "lr": 0.02, **options}
        ends = [run_with_normal_field((1, 8, 8), geobis.Adam, size, 0, **common) for size in (0, 3)]
        assert_close(*ends, atol=1e-5, rtol=0)

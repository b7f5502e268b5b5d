import os
import subprocess
import sys

import numba
import numpy as np
import pytest
import torch

import geobis
from geobis.kernels import cpu, reference
from geobis.kernels.cpu import simd, threads
from geobis.kernels.matrices import Matrices
from geobis.kernels.operands import CellStep, Direction
from tests.kernels.twins import Twins
from tests.support import after, orthonormal


class TestAgainstTwins(Twins):
    @pytest.fixture
    def kernels(self):
        return cpu

    @pytest.fixture(params=[torch.float32, torch.float64])
    def like(self, request):
        return torch.zeros(1, dtype=request.param)

    @pytest.mark.parametrize("step_size", [1e-3, 0.5])
    def test_the_large_dense_step(self, like, step_size):
        point, momentum = orthonormal(2, 300, 300).to(like), self.random(like, 2, 300, 300)
        scales, results = self.scales(like, 2, 300), []
        for module in (cpu, reference):
            points, followed = Matrices.of(point.clone()), Matrices.of(momentum / 300**0.5)
            direction = Direction(followed, carried=[followed])
            module.turn_cells(
                CellStep(points, direction, scales, None, 1, 1.0, 17 * step_size, "cayley")
            )
            results.append([points.read(), followed.read()])
        torch.testing.assert_close(*results, atol=1e3 * torch.finfo(like.dtype).eps, rtol=0)


@pytest.mark.parametrize("team", [True, False])
@pytest.mark.parametrize("design", ["partition", "bernoulli"])
def test_threads_change_no_bit(monkeypatch, design, team):
    # Proxy scores need no library product, whose bits may depend on the threads.
    options = {"design": design, "scores": "proxy" if design == "bernoulli" else "exact"}
    start, gradients = orthonormal(150, 150).float(), torch.randn(2, 150, 150)
    alone = after(start, gradients, geobis.Adam, **options)
    monkeypatch.setattr(threads, "GRAIN", 1)
    if not team:
        monkeypatch.setattr(threads, "_TEAM_ENTRY", None)
    torch.set_num_threads(3)
    assert torch.equal(after(start, gradients, geobis.Adam, **options), alone)
    assert torch.get_num_threads() == 3


@pytest.mark.skipif(not simd._WIDE, reason="the other tests already run without it")
def test_the_kernels_also_work_without_avx512(request):
    # It is kept for the next run, apart from the cache that other tests are writing.
    cache = request.config.rootpath / ".numba_cache"
    environment = {**os.environ, "NUMBA_CPU_NAME": "generic", "NUMBA_CACHE_DIR": str(cache)}
    # These are the kernels whose tiles follow the width of a vector.
    tiled = "cell_step or probes or signs or transpose or rotations or (row_step and lorentz)"
    command = [sys.executable, "-m", "pytest", "-q", __file__, "-k", f"like0 and ({tiled})"]
    result = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout


@numba.njit(nogil=True)
def allocate(first, last, sizes):
    for task in range(first, last):
        sizes[task] = len(np.empty(sizes[task], np.int8))


def test_an_error_on_a_worker_reaches_the_caller(two_threads):
    threads.in_parallel(allocate, 2, 10**9, np.array([1, 2]))
    with pytest.raises(MemoryError):
        threads.in_parallel(allocate, 2, 10**9, np.array([1, 2**60]))


def test_kernels_compile_where_no_directory_is_writable(monkeypatch):
    from numba.core import caching

    def refuse(self):
        raise PermissionError

    monkeypatch.setattr(caching._CacheLocator, "ensure_cache_path", refuse)

    def double(value):
        return 2 * value

    assert simd.kernel(double)(4) == 8


def test_importing_geobis_loads_no_compiler_and_no_experiment():
    heavy = [
        "numba",
        "torch._dynamo",
        "geobis.kernels.gpu",
        "geobis.experiments",
        "sklearn",
        "rich",
    ]
    program = f"import sys, geobis; print([name for name in {heavy} if name in sys.modules])"
    assert subprocess.check_output([sys.executable, "-c", program], text=True).strip() == "[]"


def test_a_damaged_cache_or_a_full_disk_costs_only_a_compilation(tmp_path, monkeypatch):
    from numba.core import caching

    def compiled():
        def triple(value):
            return 3 * value

        return simd.kernel(triple)

    def hits():
        kernel = compiled()
        assert kernel(4) == 12
        return sum(kernel.stats.cache_hits.values())

    monkeypatch.setattr(numba.config, "CACHE_DIR", str(tmp_path))
    assert [hits(), hits()] == [0, 1]
    for pattern in ("*.nbi", "*.nbc"):
        next(tmp_path.rglob(pattern)).write_bytes(b"")
        assert [hits(), hits()] == [0, 1]

    def full(*_):
        raise OSError(28, "No space left on device")

    next(tmp_path.rglob("*.nbi")).write_bytes(b"")
    monkeypatch.setattr(caching.IndexDataCacheFile, "_open_for_write", full)
    assert [hits(), hits()] == [0, 0]


def test_a_long_compilation_says_so_once(monkeypatch, capsys):
    def compile_one(module):
        def halve(value):
            return value / 2

        halve.__module__ = module
        assert numba.njit(halve)(3) == 1.5
        return capsys.readouterr().err

    monkeypatch.setattr(simd, "PATIENCE", 0)
    monkeypatch.setattr(simd.NOTICE, "said", False)
    assert compile_one("the_users_own") == ""
    assert compile_one("geobis.kernels.cpu").startswith("geobis is compiling kernels")
    assert compile_one("geobis.kernels.cpu") == ""


def test_with_numba_switched_off_the_twins_take_over(monkeypatch):
    monkeypatch.setattr(numba.config, "DISABLE_JIT", 1)
    assert geobis.kernels._select.__wrapped__(torch.device("cpu"), torch.float32) is reference


def test_the_team_is_launched_from_the_cache_in_a_later_process(two_threads):
    program = (
        "import torch; from geobis.kernels import cpu; torch.set_num_threads(2);"
        "cpu.row_sizes(torch.ones(999, 999));"
        "print(len(cpu.threads._launcher(cpu.rows.row_sizes).stats.cache_hits))"
    )
    cpu.row_sizes(torch.ones(999, 999))
    assert subprocess.check_output([sys.executable, "-c", program], text=True).strip() == "1"

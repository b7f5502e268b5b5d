"""`self_test` passes here, and tells of each kind of fault."""

import pytest
import torch

import geobis
from geobis.kernels import cpu
from geobis.kernels.fallback import WithFallback
from geobis.recipes import report
from tests.kernels.launches import CPU, as_on_a_gpu
from tests.kernels.test_fallback import Faulty, raises


@pytest.fixture(autouse=True)
def _briefly(monkeypatch):
    monkeypatch.setattr(report, "TIMED_SHAPE", (130, 130))
    monkeypatch.setattr(report, "SHAPE", (130, 140))


def test_it_passes_and_leaves_the_random_numbers_alone(capsys):
    before = torch.get_rng_state()
    assert geobis.self_test("cpu") is True
    printed = capsys.readouterr().out
    assert all(part in printed for part in (torch.__version__, "fused Adam", "All passed"))
    assert torch.get_rng_state().equal(before)


def test_a_wrong_kernel_that_nothing_replaces_fails_its_rules_too(monkeypatch, capsys):
    monkeypatch.setattr(cpu, "turn_cells", lambda _: None)
    assert not geobis.self_test("cpu")
    printed = capsys.readouterr().out
    assert "FAILED turn_cells: it differs" in printed
    assert "FAILED Adam" in printed


@pytest.mark.filterwarnings("error")
def test_on_a_gpu_the_rules_pass_without_it(monkeypatch, capsys):
    as_on_a_gpu(monkeypatch, WithFallback(CPU, Faulty(["turn_cells"], raises)))
    assert not geobis.self_test("cpu")
    failed = [line for line in capsys.readouterr().out.splitlines() if "FAILED" in line]
    assert failed == ["FAILED turn_cells: RuntimeError: out of resource: shared memory"]


@pytest.mark.parametrize("device", ["gpu", "cuda:99", "meta", 1.5])
def test_a_device_that_cannot_be_used_is_named(device):
    with pytest.raises(ValueError, match=f"device=.*{device}.* Give 'cpu'"):
        geobis.self_test(device)

"""What can be checked, on a CPU, of devices that these tests do not have."""

import copy
import re
import traceback
from functools import cache
from importlib.resources import files

import pytest
import torch
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import geobis
from geobis import kernels
from geobis.kernels import reference, widths
from tests.support import DESIGNS, RETRACTIONS, assert_identical, build, loss_at, train


@cache
def lacking_on_mps():
    """The operations that PyTorch's own table gives a CPU kernel, and no MPS or composite one."""
    table = files("torchgen").joinpath("packaged/ATen/native/native_functions.yaml")
    entries = dict(
        re.findall(r"^- func: ([\w.]+)(.*?)(?=^- func: )", table.read_text("utf-8"), re.S | re.M)
    )

    def lacks(name):
        if re.search(r"^    [\w, ]*\b(MPS|Composite\w+)\b[\w, ]*:", entries[name], re.M):
            return False
        if delegate := re.search(r"structured_delegate: ([\w.]+)", entries[name]):
            return lacks(delegate[1])
        return bool(re.search(r"^    [\w, ]*\bCPU\b[\w, ]*:", entries[name], re.M))

    return {name for name in entries if lacks(name)} | {"linalg_qr"}


class AsOnMPS(TorchDispatchMode):
    # These work on the host, after a copy.
    ON_THE_HOST = frozenset(["decomposed", "draw_dpp", "draw_sampford"])

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        wide = any(getattr(leaf, "dtype", None) is torch.float64 for leaf in tree_leaves(result))
        name = function.__name__.removesuffix(".default")
        if wide or name in lacking_on_mps():
            callers = {frame.f_code.co_name for frame, _ in traceback.walk_stack(None)}
            assert callers & self.ON_THE_HOST, f"MPS has no {name}{' in float64' * wide}"
        return result


def test_the_table_of_what_mps_lacks_is_read():
    assert {"take", "linalg_matrix_exp"} <= lacking_on_mps()
    assert not {"bmm", "add.Tensor"} & lacking_on_mps()


@pytest.mark.parametrize(
    "options",
    [
        *({"design": design} for design in DESIGNS),
        *({"retraction": r, "design": d} for r in RETRACTIONS[1:] for d in ("dense", "partition")),
        *({"blocks": blocks, "design": "pivotal"} for blocks in ("matchings", "rows", "columns")),
        *({"manifold": name} for name in ("isospectral", "sphere", "lorentz", "poincare")),
        {"scores": "proxy"},
        {"gain": True},
        {"optimizer": geobis.Muon, "gain": True},
        {"optimizer": geobis.Muon, "manifold": "sphere", "radius": "start", "cell_size": 3},
        {"budget": "scheduled", "costs": (3.0, 1.0)},
    ],
    ids=str,
)
@pytest.mark.filterwarnings("ignore:geobis")
def test_the_fallback_needs_nothing_that_mps_lacks(monkeypatch, options):
    expected = train(*build(lr=1e-3, **options), range(2))
    monkeypatch.setattr(kernels, "_select", lambda *_: reference)
    monkeypatch.setattr(widths, "LIMITED_DEVICES", ("cpu",))
    model, optimizer = build(lr=1e-3, **options)
    for step in range(2):
        optimizer.zero_grad()
        loss_at(model, step).backward()
        with AsOnMPS():
            optimizer.step()
    assert_close(model.state_dict(), expected.state_dict(), atol=1e-4, rtol=0)


def test_a_step_that_a_cuda_graph_could_not_replay_is_refused(monkeypatch):
    model, optimizer = build()
    train(model, optimizer, [0])
    before = copy.deepcopy([model.state_dict(), optimizer.state_dict()])
    for name in ("is_initialized", "is_current_stream_capturing"):
        monkeypatch.setattr(torch.cuda, name, lambda: True)
    with pytest.raises(RuntimeError, match=r"square.weight: .*CUDA graph.*passes alone"):
        optimizer.step()
    assert_identical([model.state_dict(), optimizer.state_dict()], before)


@pytest.mark.parametrize("precision", ["high", "medium"])
def test_the_older_tf32_switch_which_tunable_products_read_is_off_in_a_step(monkeypatch, precision):
    model, optimizer = build()
    seen, settings = [], (torch.backends.cuda.matmul, torch.backends.mkldnn.matmul)
    monkeypatch.setattr(
        geobis.optim.sampled.step, "sampled_step", lambda *_: seen.append(settings[0].allow_tf32)
    )
    torch.set_float32_matmul_precision(precision)
    try:
        before = [each.fp32_precision for each in settings]
        train(model, optimizer, [0])
        assert torch.get_float32_matmul_precision() == precision
        assert [each.fp32_precision for each in settings] == before
    finally:
        torch.set_float32_matmul_precision("highest")
        for each in settings:
            each.fp32_precision = "none"
    assert seen == [False] * 3

"""A kernel that fails on the user's GPU gives way to its twin, and the run is none the worse."""

import sys
import warnings

import pytest
import torch

import geobis
from geobis import kernels
from geobis.kernels import reference
from geobis.kernels.fallback import WithFallback
from geobis.kernels.matrices import Matrices
from geobis.kernels.variants import VARIANTS
from tests.kernels.launches import CPU, as_on_a_gpu, captured
from tests.support import assert_identical, build, loss_at, train

# Each rule's options, and the kernels that it calls.
RUNS = {
    "Adam": ({"cell_size": 4}, ["probe_generators", "random_orders", "turn_cells"]),
    "Muon": (
        {"optimizer": geobis.Muon, "manifold": "sphere", "cell_size": 4},
        ["row_products", "mix", "sign_cells", "combine"],
    ),
}
CASES = [pytest.param(options, n, id=n) for options, names in RUNS.values() for n in names]


class Faulty:
    """The twins, of which some fail from their call number `start` on."""

    def __init__(self, names, fault, start=0):
        self.names, self.fault, self.start, self.calls = names, fault, start, 0

    def __getattr__(self, name):
        def call(*arguments, **keywords):
            self.calls += name in self.names
            if name in self.names and self.calls > self.start:
                return self.fault(name, arguments)
            return getattr(reference, name)(*arguments, **keywords)

        return call


def raises(*_):
    raise RuntimeError("out of resource: shared memory")


def is_slightly_wrong(name, arguments):
    result = getattr(reference, name)(*arguments)
    written = arguments[0] if result is None or name == "sign_cells" else result
    written = getattr(written, "points", written)
    first = (written.parts[0] if isinstance(written, Matrices) else written)[0]
    first += 0.01 if first.is_floating_point() else 1
    return result


def run(monkeypatch, fast, options):
    with monkeypatch.context() as patches:
        as_on_a_gpu(patches, WithFallback(CPU, fast))
        model, optimizer = build(**options)
        return train(model, optimizer, range(6)).state_dict(), optimizer.state_dict()


@pytest.mark.parametrize(("fault", "start"), [(raises, 0), (raises, 5), (is_slightly_wrong, 0)])
@pytest.mark.parametrize(("options", "name"), CASES)
def test_the_run_equals_the_twins_after_one_warning(monkeypatch, options, name, fault, start):
    with pytest.warns(RuntimeWarning, match=f"in place of the kernel {name}") as caught:
        ours = run(monkeypatch, Faulty([name], fault, start), options)
    assert len(caught) == 1
    assert_identical(ours, run(monkeypatch, None, options))


@pytest.mark.filterwarnings("error")
def test_sound_kernels_are_used_in_silence(monkeypatch):
    fast = Faulty(["turn_cells"], None, start=1000)
    run(monkeypatch, fast, RUNS["Adam"][0])
    assert fast.calls > 3 * 6


def test_a_warning_that_is_an_error_comes_after_the_whole_step(monkeypatch):
    ends = []
    for fast in (None, Faulty(VARIANTS, raises)):
        as_on_a_gpu(monkeypatch, WithFallback(CPU, fast))
        model, optimizer = build(cell_size=4)
        loss_at(model, 0).backward()
        if fast:
            with warnings.catch_warnings(action="error"), pytest.raises(RuntimeWarning):
                optimizer.step()
        else:
            optimizer.step()
        ends.append([train(model, optimizer, [1]), optimizer])
    assert_identical(*ends)


def test_a_trial_draws_none_of_the_users_random_numbers(monkeypatch):
    states = [
        (run(monkeypatch, fast, RUNS["Muon"][0]), torch.get_rng_state())[1]
        for fast in (None, Faulty([], None))
    ]
    assert_identical(*states)


def test_a_capture_takes_the_twin_of_a_kernel_that_was_never_tried(monkeypatch):
    backend = as_on_a_gpu(monkeypatch)
    model, optimizer = build(cell_size=4)
    train(model, optimizer, [0])
    backend.fast = Faulty(VARIANTS, raises)
    captured(optimizer)
    assert backend.fast.calls == 0


class TestChoosing:
    def choose(self, monkeypatch, capability=(8, 0)):
        monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: capability)
        return kernels._on_gpu.__wrapped__(torch.device("cuda", 1)).fast

    @pytest.mark.filterwarnings("error")
    def test_triton_unless_it_is_switched_off(self, monkeypatch):
        pytest.importorskip("triton")
        assert self.choose(monkeypatch).__name__ == "geobis.kernels.gpu"
        monkeypatch.setenv("GEOBIS_TRITON", "0")
        assert self.choose(monkeypatch) is None

    def test_an_old_card_warns(self, monkeypatch):
        pytest.importorskip("triton")
        with pytest.warns(RuntimeWarning, match="plain PyTorch on cuda:1 .*too old"):
            assert self.choose(monkeypatch, (6, 1)) is None

    def test_a_missing_triton_warns(self, monkeypatch):
        monkeypatch.delattr(kernels, "gpu", raising=False)
        monkeypatch.setitem(sys.modules, "geobis.kernels.gpu", None)
        with pytest.warns(RuntimeWarning, match="plain PyTorch on cuda:1 in place of Triton"):
            assert self.choose(monkeypatch) is None

import gc

import pytest
import torch
from hypothesis import settings

from geobis import kernels
from geobis.kernels import reference
from geobis.updates import head, whitening

settings.register_profile("quick", derandomize=True, deadline=None, max_examples=60, database=None)
settings.load_profile("quick")
# With PyTorch and its peers loaded, each full collection takes a good part of a second.
gc.set_threshold(50_000)


def pytest_collection_finish():
    gc.freeze()


@pytest.fixture(autouse=True)
def _seeded_on_one_thread():
    # Test processes run side by side, and spinning OpenMP workers would starve each other.
    torch.set_num_threads(1)
    torch.manual_seed(0)


@pytest.fixture(autouse=True)
def _whitening_in_the_working_type(monkeypatch):
    # Only some processors take bfloat16 there. The tests of that type ask for it.
    for module in (head, whitening):
        monkeypatch.setattr(module, "rough_type", lambda _, dtype: dtype)


@pytest.fixture
def two_threads():
    torch.set_num_threads(2)


@pytest.fixture(params=["cpu", "reference"])
def each_backend(request, monkeypatch):
    """The Triton kernels need a process of their own, so `test_gpu.py` repeats such checks."""
    if request.param == "reference":
        monkeypatch.setattr(kernels, "_select", lambda *_: reference)

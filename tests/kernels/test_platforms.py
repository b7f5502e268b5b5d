"""What only another platform would show: NumPy with 32-bit integers, and a second CUDA stream."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch

from geobis.kernels import pairs, transfers
from geobis.kernels.cpu import memory
from geobis.kernels.matrices import Matrices


def test_addresses_beyond_2_gib_do_not_wrap_where_numpys_integer_has_32_bits(monkeypatch):
    def narrow(make):
        return lambda values, dtype=np.int32: make(values, dtype=dtype)

    windows = {**vars(np), "arange": narrow(np.arange), "array": narrow(np.array)}
    monkeypatch.setattr(memory, "np", SimpleNamespace(**windows))
    # No memory is touched, so the stack need not have any.
    part = torch.empty(1)
    addresses = memory.address_table(Matrices([part], (3, 2**15, 2**14)))
    assert (addresses[0] - part.data_ptr()).tolist() == [0, 2**31, 2**32]


def test_a_table_of_addresses_is_used_only_on_the_stream_that_made_it(monkeypatch):
    parts = pytest.importorskip("geobis.kernels.gpu.parts")
    stack = Matrices([torch.ones(2, 2), torch.ones(2, 2)], (2, 2, 2))
    tables = []
    for stream in ("first", "second", "first"):
        for module in (parts, pairs):
            monkeypatch.setattr(module, "current_stream", lambda _, stream=stream: stream)
        tables.append((parts.stack_of(stack)[1], pairs.round_robin(5, torch.device("cpu"))))
    for first, second, again in zip(*tables, strict=True):
        assert first is again
        assert first is not second


def test_a_lasting_constant_is_finished_before_any_stream_gets_it(monkeypatch):
    events = []
    stream = SimpleNamespace(synchronize=lambda: events.append("finished"))
    monkeypatch.setattr(torch.cuda, "current_stream", lambda _: stream)
    make = transfers.lasting(lambda _: SimpleNamespace(is_cuda=True, device="cuda"))
    assert make(1) is make(1)
    assert events == ["finished"]

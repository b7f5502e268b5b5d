"""Ctrl-C at a random moment. The signals go to a process of its own, which runs this file."""

import os
import random
import signal
import subprocess
import sys
import threading
import time

import pytest
import torch
from torch import nn

import geobis
from geobis.kernels.interrupts import uninterrupted


@pytest.mark.skipif(sys.platform == "win32", reason="it needs POSIX signals")
def test_every_ctrl_c_arrives_and_leaves_a_whole_step():
    result = subprocess.run([sys.executable, __file__], capture_output=True, text=True)
    assert result.stdout.split() == ["40"], result.stderr[-4000:]


def test_a_second_ctrl_c_does_not_wait():
    reached = []

    def press_twice():
        with uninterrupted():
            for count in (1, 2):
                signal.raise_signal(signal.SIGINT)
                reached.append(count)

    earlier = signal.signal(signal.SIGINT, signal.default_int_handler)
    with pytest.raises(KeyboardInterrupt):
        press_twice()
    assert signal.signal(signal.SIGINT, earlier) is signal.default_int_handler
    assert reached == [1]


def interrupt_a_run():
    shapes = [(300, 300), (300, 300), (130, 300), (300, 20)]
    weights = [nn.Parameter(geobis.project_(torch.randn(shape))) for shape in shapes]
    for weight in weights:
        weight.grad = torch.randn_like(weight)
    optimizer, arrived = geobis.Adam(weights, 0.01), 0
    for _ in range(17):
        optimizer.step()
    for _ in range(40):
        timer = threading.Timer(random.uniform(0.002, 0.02), os.kill, (os.getpid(), signal.SIGINT))
        try:
            timer.start()
            deadline = time.monotonic() + 20
            while time.monotonic() < deadline:
                optimizer.step()
        except KeyboardInterrupt:
            arrived += 1
        assert max(geobis.constraint_error(weight) for weight in weights) < 1e-5
        assert len({state["step"] for state in optimizer.state.values()}) == 1
        assert torch.backends.cuda.matmul.allow_tf32
        assert torch.is_grad_enabled()
    return arrived


if __name__ == "__main__":
    random.seed(0)
    # A process that was started in the background inherits a SIGINT that is ignored.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    torch.set_num_threads(2)
    torch.backends.cuda.matmul.allow_tf32 = True
    print(interrupt_a_run())

import gzip
import struct
import sys

import numpy as np
import pytest

from geobis.__main__ import main


@pytest.fixture
def command(monkeypatch, capsys):
    """Run the command in this process. Return its output, or its message if it refuses."""

    def run(*arguments, fails=False):
        monkeypatch.setattr(sys, "argv", ["geobis", *map(str, arguments)])
        with pytest.raises(SystemExit) as stopped:
            main()
        output = capsys.readouterr().out
        assert bool(stopped.value.code) == fails, stopped.value.code
        return stopped.value.code if fails else output

    return run


@pytest.fixture(scope="session")
def data_dir(tmp_path_factory):
    """Files in the formats of MNIST and CIFAR-10, in which pixel k is lit for class k."""
    root = tmp_path_factory.mktemp("data")
    mnist, cifar = root / "mnist", root / "cifar-10-batches-bin"
    mnist.mkdir()
    cifar.mkdir()

    labels = (np.arange(60_000) % 10).astype(np.uint8)
    images = np.zeros((60_000, 784), np.uint8)
    images[np.arange(60_000), labels] = 255
    for name, content in {
        "train-images-idx3-ubyte.gz": struct.pack(">4I", 2051, 60_000, 28, 28) + images.tobytes(),
        "train-labels-idx1-ubyte.gz": struct.pack(">2I", 2049, 60_000) + labels.tobytes(),
    }.items():
        (mnist / name).write_bytes(gzip.compress(content, compresslevel=1))

    rows = np.zeros((10_000, 3073), np.uint8)
    rows[:, 0] = labels[:10_000]
    rows[:, 1:785] = images[:10_000]
    rows.tofile(cifar / "data_batch_1.bin")
    rows[::-1].tofile(cifar / "test_batch.bin")
    return root


@pytest.fixture
def config(tmp_path):
    """A small grid of five runs on the bundled digits."""
    path = tmp_path / "small.toml"
    path.write_text(
        """version = 1
[settings]
task = "mlp"
optimizer = "sgd"
lr = 1e-4
statistics = true
[full]
steps = 3
[quick]
steps = 2
[[rows]]
label = "Full gradient"
design = "dense"
[[rows]]
label = "GeoBIS"
design = "bernoulli"
budget = [4, 16]
[[rows]]
label = "Uniform"
design = "uniform"
budget = [4, 16]
"""
    )
    return path

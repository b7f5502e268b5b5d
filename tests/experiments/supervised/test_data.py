import functools
import hashlib
import shutil
import tarfile
import threading
from http.server import HTTPServer, SimpleHTTPRequestHandler

import pooch
import pytest

from geobis.experiments.errors import InputError
from geobis.experiments.supervised import data

load = data.load_images.__wrapped__


def test_mnist_is_centred_and_holds_out_its_last_4000_images(data_dir):
    images = load("mnist", data_dir / "mnist")
    assert images.training.shape == (56_000, 1, 28, 28)
    assert images.training.mean(0).abs().max() < 1e-5
    assert len(images.validation) == 4000
    assert images.validation.flatten(1).argmax(1).equal(images.validation_labels)


def test_cifar_validates_on_its_test_batch(data_dir):
    images = load("cifar10-first-batch", data_dir)
    assert images.training.shape == (10_000, 3, 32, 32)
    assert images.validation_labels.equal(images.training_labels.flip(0))
    assert images.validation.flatten(1).argmax(1).equal(images.validation_labels)


def test_a_missing_batch_is_named(data_dir):
    with pytest.raises(InputError, match=r"data_batch_2\.bin"):
        load("cifar10", data_dir)


@pytest.mark.parametrize(
    ("name", "file", "damage"),
    [
        ("mnist", "mnist/train-images-idx3-ubyte.gz", lambda content: content[:-100]),
        ("mnist", "mnist/train-images-idx3-ubyte.gz", lambda content: b""),
        ("mnist", "mnist/train-labels-idx1-ubyte.gz", lambda content: b"<html>Not found</html>"),
        ("cifar10", "cifar-10-batches-bin/data_batch_1.bin", lambda content: content[:-3073]),
        ("cifar10", "cifar-10-batches-bin/data_batch_1.bin", lambda content: b"\xff" + content[1:]),
    ],
)
def test_a_damaged_file_is_named(data_dir, tmp_path, name, file, damage):
    shutil.copytree((data_dir / file).parent, (tmp_path / file).parent)
    (tmp_path / file).write_bytes(damage((data_dir / file).read_bytes()))
    with pytest.raises(InputError, match="truncated or is the wrong file") as caught:
        load(name, tmp_path)
    assert str(tmp_path / file) in str(caught.value)


@pytest.fixture
def served(data_dir, tmp_path, monkeypatch):
    """A folder on a loopback server, which stands in for the makers' sites."""
    folder = shutil.copytree(data_dir / "mnist", tmp_path / "site")
    handler = functools.partial(SimpleHTTPRequestHandler, directory=folder)
    with HTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        for url in ("MNIST_URL", "CIFAR_URL"):
            monkeypatch.setattr(data, url, f"http://127.0.0.1:{server.server_port}/")
        monkeypatch.setattr(pooch, "os_cache", lambda name: tmp_path / "cache")
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        yield folder
        server.shutdown()


def trust(monkeypatch, folder):
    for path in folder.iterdir():
        checksum = f"md5:{hashlib.md5(path.read_bytes()).hexdigest()}"
        monkeypatch.setitem(data.CHECKSUMS, path.name, checksum)


def test_mnist_is_downloaded_once(served, monkeypatch):
    trust(monkeypatch, served)
    first = load("mnist")
    shutil.rmtree(served)
    assert load("mnist").validation.equal(first.validation)


def test_cifar_is_downloaded_and_unpacked(served, data_dir, monkeypatch):
    with tarfile.open(served / data.CIFAR_ARCHIVE, "w:gz", compresslevel=1) as archive:
        archive.add(data_dir / data.CIFAR_FOLDER, data.CIFAR_FOLDER)
    trust(monkeypatch, served)
    assert len(load("cifar10-first-batch").training) == 10_000


@pytest.mark.parametrize(("name", "reason"), [("mnist", "hash"), ("cifar10", "404")])
def test_a_wrong_or_missing_download_is_refused(served, name, reason):
    with pytest.raises(InputError, match=f"(?s)Could not download.*{reason}.*--data-dir"):
        load(name)

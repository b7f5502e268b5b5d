"""Image data sets, downloaded from their makers or read from a folder.

MNIST is by LeCun, Cortes and Burges, CIFAR-10 by Krizhevsky, and the digits that scikit-learn
bundles by Alpaydin and Kaynak.
"""

import functools
import gzip
import math
import struct
import zlib
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pooch
import torch

from geobis.experiments.errors import InputError, require

MNIST_URL = "https://ossci-datasets.s3.amazonaws.com/mnist/"
MNIST_IMAGES = "train-images-idx3-ubyte.gz"
MNIST_LABELS = "train-labels-idx1-ubyte.gz"
CIFAR_URL = "https://www.cs.toronto.edu/~kriz/"
CIFAR_ARCHIVE = "cifar-10-binary.tar.gz"
CIFAR_FOLDER = "cifar-10-batches-bin"
CHECKSUMS = {
    MNIST_IMAGES: "md5:f68b3c2dcbeaaa9fbdd348bbdeb94873",
    MNIST_LABELS: "md5:d53e105ee54ea40749a09fcbcd1e9432",
    CIFAR_ARCHIVE: "md5:c32a1d4ab5d03f1284b67883e8d87530",
}
MNIST_COUNT = 60_000
MNIST_VALIDATION = 4_000
CIFAR_BATCH = 10_000
DIGITS_VALIDATION = 360
CLASSES = 10


@dataclass(frozen=True)
class Images:
    """Pixels of shape (count, channels, height, width), less the training set's mean image."""

    training: torch.Tensor
    training_labels: torch.Tensor
    validation: torch.Tensor
    validation_labels: torch.Tensor


@functools.lru_cache(maxsize=1)
def load_images(name: str, data_dir: Path | None = None) -> Images:
    """Load a data set. `data_dir` holds its files, or the folder that holds them."""
    if name == "digits":
        digits = require("sklearn.datasets", "experiments").load_digits()
        # The file is ordered by writer, and a split should not be.
        order = np.random.default_rng(0).permutation(len(digits.target))
        return _split(digits.images[order, None], digits.target[order], 16, DIGITS_VALIDATION)
    if name == "mnist":
        return _load_mnist(data_dir)
    return _load_cifar(data_dir, batches=1 if name == "cifar10-first-batch" else 5)


def _split(pixels: np.ndarray, labels: np.ndarray, white: int, held_out: int) -> Images:
    images = torch.from_numpy(pixels.astype(np.float32)).div_(white)
    images -= images[:-held_out].mean(0)
    classes = torch.from_numpy(labels.astype(np.int64))
    return Images(images[:-held_out], classes[:-held_out], images[-held_out:], classes[-held_out:])


def _load_mnist(data_dir: Path | None) -> Images:
    if data_dir is None:
        _download(MNIST_URL, MNIST_IMAGES, "mnist")
        data_dir = _download(MNIST_URL, MNIST_LABELS, "mnist")
    folder = _inside(data_dir, "mnist")
    pixels = _read_idx(folder / MNIST_IMAGES, (MNIST_COUNT, 28, 28))
    labels = _read_idx(folder / MNIST_LABELS, (MNIST_COUNT,))
    _check_labels(labels, folder / MNIST_LABELS)
    return _split(pixels[:, None], labels, 255, MNIST_VALIDATION)


def _load_cifar(data_dir: Path | None, batches: int) -> Images:
    if data_dir is None:
        data_dir = _download(CIFAR_URL, CIFAR_ARCHIVE, "", pooch.Untar(extract_dir="."))
    folder = _inside(data_dir, CIFAR_FOLDER)
    names = [f"data_batch_{index + 1}.bin" for index in range(batches)] + ["test_batch.bin"]
    rows = np.concatenate([_read_cifar_batch(folder / name) for name in names])
    return _split(rows[:, 1:].reshape(-1, 3, 32, 32), rows[:, 0], 255, CIFAR_BATCH)


def _download(url: str, name: str, subfolder: str, processor: object = None) -> Path:
    folder = Path(pooch.os_cache("geobis")) / subfolder
    try:
        pooch.retrieve(url + name, CHECKSUMS[name], fname=name, path=folder, processor=processor)
    except (OSError, ValueError) as error:
        raise InputError(
            f"Could not download {url}{name}: {error}\nPass --data-dir with a copy on disk."
        ) from error
    return folder


def _inside(data_dir: Path, name: str) -> Path:
    return data_dir / name if (data_dir / name).is_dir() else data_dir


def _read(path: Path) -> bytes:
    try:
        return path.read_bytes()
    except OSError as error:
        raise InputError(
            f"Cannot read {path}: {error.strerror}. Point --data-dir at the folder that holds it, "
            "or leave --data-dir out to download it."
        ) from error


def _damaged(path: Path, reason: str) -> InputError:
    return InputError(f"{path} is truncated or is the wrong file: {reason}. Download it again.")


def _read_idx(path: Path, shape: tuple[int, ...]) -> np.ndarray:
    packed = _read(path)
    try:
        content = gzip.decompress(packed)
    except (OSError, EOFError, zlib.error) as error:
        raise _damaged(path, str(error)) from error
    header = struct.pack(f">{len(shape) + 1}I", 0x800 + len(shape), *shape)
    if not content.startswith(header) or len(content) != len(header) + math.prod(shape):
        raise _damaged(path, f"it does not hold an IDX array of shape {shape}")
    return np.frombuffer(content, np.uint8, offset=len(header)).reshape(shape)


def _read_cifar_batch(path: Path) -> np.ndarray:
    content = _read(path)
    width = 1 + 3 * 32 * 32
    if len(content) != CIFAR_BATCH * width:
        raise _damaged(path, f"it has {len(content)} bytes, not {CIFAR_BATCH * width}")
    rows = np.frombuffer(content, np.uint8).reshape(CIFAR_BATCH, width)
    _check_labels(rows[:, 0], path)
    return rows


def _check_labels(labels: np.ndarray, path: Path) -> None:
    if labels.max() >= CLASSES:
        raise _damaged(path, f"it has the label {labels.max()}")

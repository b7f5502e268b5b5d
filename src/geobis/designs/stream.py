"""Random numbers that depend on a few integers alone, and are the same on every device."""

import hashlib

import numpy as np
from torch import Tensor

from geobis.kernels import backend
from geobis.kernels.operands import precise


class Stream:
    """The draws named by `labels`, such as (seed, parameter index, step)."""

    def __init__(self, *labels: int) -> None:
        self._labels = labels
        self._used = 0

    def key(self) -> int:
        """A fresh 63-bit key for a kernel's counter-based generator."""
        self._used += 1
        name = b"%d," * (len(self._labels) + 1) % (*self._labels, self._used)
        return int.from_bytes(hashlib.blake2b(name, digest_size=8).digest(), "little") >> 1

    def uniform(self, count: int, like: Tensor) -> Tensor:
        """`count` numbers in [0, 1), on the device of `like`."""
        return backend(like).random_bits(self.key(), count, like).to(precise(like)) * 2.0**-53

    def on_host(self) -> np.random.Generator:
        """A NumPy generator, for the designs that run on the host."""
        return np.random.default_rng(self.key())

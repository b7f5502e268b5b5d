"""Random numbers that depend on a few integers alone, and are the same on every device."""

import hashlib

import numpy as np
from torch import Tensor

from geobis.kernels import backend
from geobis.kernels.operands import precise


class Stream:
    """The draws of some parameters, each named by integers such as (seed, position, step)."""

    def __init__(self, *names: tuple[int, ...], turn: Tensor | None = None) -> None:
        """Inside a CUDA graph the step cannot be in a name. It is `turn`, on the device."""
        self._names, self.turn = names, turn
        self._used = 0

    def keys(self) -> list[int]:
        """For each parameter, a fresh 63-bit key for a kernel's counter-based generator."""
        self._used += 1
        texts = (b"%d," * (len(name) + 1) % (*name, self._used) for name in self._names)
        digests = (hashlib.blake2b(text, digest_size=8).digest() for text in texts)
        return [int.from_bytes(digest, "little") >> 1 for digest in digests]

    def key(self) -> int:
        """A fresh key, for a design that draws for one parameter at a time."""
        (key,) = self.keys()
        return key

    def uniform(self, count: int, like: Tensor) -> Tensor:
        """`count` numbers in [0, 1), on the device of `like`."""
        return backend(like).random_bits(self.key(), count, like).to(precise(like)) * 2.0**-53

    def on_host(self) -> np.random.Generator:
        """A NumPy generator, for the designs that run on the host."""
        return np.random.default_rng(self.key())

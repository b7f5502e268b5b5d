"""Random numbers that depend on a few integers alone, and are the same on every device."""

import hashlib

import numpy as np
from torch import Tensor

from geobis.kernels import backend
from geobis.kernels.widths import precise


class Stream:
    """Random numbers for some parameters, each *named* by integers like (seed, position, step)."""

    def __init__(self, *names: tuple[int, ...], step: int | Tensor | None = None) -> None:
        """`step` is appended to each name.

        Inside a CUDA graph `step` is a tensor on the device, which cannot be hashed into a key. It
        is then kept as `turn`, for the kernels to read.
        """
        self.turn = step if isinstance(step, Tensor) else None
        self._names = names
        self._used = 0
        self._ending = () if step is None else (step if self.turn is None else 0,)

    def keys(self) -> list[int]:
        """For each parameter, a fresh 63-bit key for a kernel's counter-based generator."""
        self._used += 1
        keys = []
        for name in self._names:
            numbers = *name, *self._ending, self._used
            digest = hashlib.blake2b(b"%d," * len(numbers) % numbers, digest_size=8).digest()
            keys.append(int.from_bytes(digest, "little") >> 1)
        return keys

    def key(self) -> int:
        """A fresh key, for a design that draws for one parameter at a time."""
        (key,) = self.keys()
        return key

    def uniform(self, count: int, like: Tensor) -> Tensor:
        """`count` numbers in [0, 1), on the device of `like`."""
        return backend(like).random_bits(self.key(), count, like).to(precise(like)) * 2.0**-53

    def orders(self, matrices: int, rows: int, like: Tensor) -> Tensor:
        """A random order of the rows, for each matrix of all the parameters."""
        keys = self.keys()
        return backend(like).random_orders(keys, matrices // len(keys), rows, like, self.turn)

    def on_host(self) -> np.random.Generator:
        """A NumPy generator, for the designs that run on the host."""
        return np.random.default_rng(self.key())

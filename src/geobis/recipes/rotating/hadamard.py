"""Orthogonal matrices whose entries are all about equally large."""

import math
from functools import partial

import torch
from torch import Tensor

from geobis.kernels.reference import CHUNK
from geobis.optim.options import check_integer

# This already takes 17 GB in float32.
LARGEST_ORDER = 2**16


def _is_prime(number: int) -> bool:
    return number > 2 and all(number % factor for factor in range(2, math.isqrt(number) + 1))


def _circulant(column: Tensor) -> Tensor:
    """The matrix with column[i − j] at (i, j), made with no index of its own size."""
    return torch.cat([column[1:], column]).unfold(0, len(column), 1).flip(1)


def _conference(prime: int) -> Tensor:
    """Paley's matrix of order prime + 1: zeros on the diagonal, and orthogonal rows of signs."""
    numbers = torch.arange(prime)
    characters = -torch.ones(prime, dtype=torch.int8)
    characters[numbers.square() % prime], characters[0] = 1, 0
    matrix = torch.nn.functional.pad(_circulant(characters), (1, 0, 1, 0))
    matrix[0, 1:], matrix[1:, 0] = 1, characters[-1]
    return matrix


def _signs(n: int) -> Tensor | None:
    """A Hadamard matrix of this order, if Sylvester's doubling or Paley's primes give one."""
    pair = torch.tensor([[1, 1], [1, -1]], dtype=torch.int8)
    identity = partial(torch.eye, dtype=torch.int8)
    if n == 1:
        return pair[:1, :1]
    if n % 2 == 0 and (half := _signs(n // 2)) is not None:
        return torch.kron(pair, half.contiguous())
    if n % 4 == 0 and _is_prime(n - 1):
        return _conference(n - 1) + identity(n)
    if n % 8 == 4 and _is_prime(n // 2 - 1):
        other = pair.new_tensor([[1, -1], [-1, -1]])
        return torch.kron(_conference(n // 2 - 1), pair) + torch.kron(identity(n // 2), other)
    return None


def sylvester(n: int) -> Tensor:
    """The Hadamard matrix of a power of two, in the order in which fast kernels apply it."""
    signs = _signs(n)
    assert signs is not None
    return signs.double() / math.sqrt(n)


def hadamard(n: int, seed: int = 0, *, dtype: torch.dtype | None = None) -> Tensor:
    """A random orthogonal n×n matrix with entries of nearly equal size, which spreads an outlier.

    At the usual widths they are all ±1/√n. At any other it is Hartley's basis of cos + sin, whose
    entries are at most √2 times that. Its rows and columns get random signs, and a random order.

    Examples:
        >>> hadamard(576).abs().unique() * 24
        tensor([1.])
    """
    check_integer("n", n, 1)
    check_integer("seed", seed, 0)
    if n > LARGEST_ORDER:
        raise ValueError(f"n={n} asks for a matrix of n² entries. Give at most {LARGEST_ORDER}.")
    dtype = dtype or torch.get_default_dtype()
    if not (dtype.is_floating_point or dtype.is_complex):
        raise ValueError(f"dtype={dtype} cannot hold entries of 1/√n. Give a floating-point type.")
    generator = torch.Generator().manual_seed(seed)
    matrix = torch.empty(n, n, dtype=dtype)
    with torch.device("cpu"):
        row_signs, rows, column_signs, columns = _shuffles(n, generator)
        signs = _signs(n)
        turns = torch.arange(n).double() * (2 * math.pi / n)
        waves = turns.cos() + turns.sin()
        # A few rows at a time, so that it takes little memory beyond the result.
        for some in torch.arange(n).split(max(CHUNK // n, 1)):
            taken = rows[some]
            entries = (
                waves[taken[:, None] * columns % n] if signs is None else signs[taken][:, columns]
            )
            entries = entries.double() * row_signs[some, None] * column_signs / math.sqrt(n)
            matrix[some] = entries.to(matrix)
    return matrix


def _shuffles(n: int, generator: torch.Generator) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Random signs and a random order for the rows, and the same for the columns."""
    column_signs = 2 * torch.randint(2, (n,), generator=generator) - 1
    columns = torch.randperm(n, generator=generator)
    row_signs = 2 * torch.randint(2, (n,), generator=generator) - 1
    return row_signs, torch.randperm(n, generator=generator), column_signs, columns

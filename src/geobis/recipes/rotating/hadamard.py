"""Orthogonal matrices whose entries are all about equally large."""

import math

import torch
from torch import Tensor

from geobis.optim.options import check_integer


def _is_prime(number: int) -> bool:
    return number > 2 and all(number % factor for factor in range(2, math.isqrt(number) + 1))


def _conference(prime: int) -> Tensor:
    """Paley's matrix of order prime + 1: zeros on the diagonal, and orthogonal rows of signs."""
    numbers = torch.arange(prime)
    characters = -torch.ones(prime, dtype=torch.float64)
    characters[numbers.square() % prime], characters[0] = 1, 0
    matrix = torch.nn.functional.pad(characters[numbers[:, None] - numbers], (1, 0, 1, 0))
    matrix[0, 1:], matrix[1:, 0] = 1, characters[-1]
    return matrix


def _signs(n: int) -> Tensor | None:
    """A Hadamard matrix of this order, if Sylvester's doubling or Paley's primes give one."""
    pair = torch.tensor([[1.0, 1], [1, -1]], dtype=torch.float64)
    identity = torch.eye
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
    generator = torch.Generator().manual_seed(seed)
    with torch.device("cpu"):
        if (matrix := _signs(n)) is None:
            turns = (torch.arange(n)[:, None] * torch.arange(n) % n).double() * (2 * math.pi / n)
            matrix = turns.cos() + turns.sin()
        for _ in range(2):
            signs = 2 * torch.randint(2, (n,), generator=generator) - 1
            matrix = (matrix[:, torch.randperm(n, generator=generator)] * signs).T
    dtype = dtype or torch.get_default_dtype()
    device = torch.get_default_device()
    return (matrix / math.sqrt(n)).to(dtype).to(device).contiguous()

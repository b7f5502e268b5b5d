"""The copies of the command that `torchrun` starts. Without it there is one."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

from torch import distributed

Value = TypeVar("Value")


@contextmanager
def joined() -> Iterator[None]:
    if not distributed.is_torchelastic_launched():
        yield
        return
    distributed.init_process_group("gloo")
    try:
        yield
    finally:
        distributed.destroy_process_group()


def rank() -> int:
    return distributed.get_rank() if distributed.is_initialized() else 0


def count() -> int:
    return distributed.get_world_size() if distributed.is_initialized() else 1


def gather(value: Value) -> list[Value]:
    """Every replica's value, in the order of their ranks."""
    values: list[Any] = [value] * count()
    if count() > 1:
        distributed.all_gather_object(values, value)
    return values


def leader(value: Value) -> Value:
    """Rank 0's value, for a decision that all replicas must take alike."""
    return gather(value)[0]

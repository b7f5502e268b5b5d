"""The calibration text, as rows of token ids."""

from collections.abc import Iterable, Iterator, Mapping
from itertools import islice
from typing import Any

import torch
from torch import Tensor

WINDOW = 256
# It reads at most this many windows, so the batches may be endless.
MOST_READ = 1024
# Of those it takes about this many tokens, evenly. Every fourth window is held out for the trials.
MOST_TOKENS = 6144
HELD_OUT = 4


def windows_of(batches: Iterable[Any], vocabulary: int) -> tuple[list[Tensor], list[Tensor]]:
    """Windows to learn from, and others to test on, or a `ValueError`."""
    windows = list(islice(_windows(batches, vocabulary), MOST_READ))
    if not windows:
        raise ValueError("batches has no two tokens in a row. Give some thousand tokens of text.")
    if len(windows) == 1:
        # Halves, unless one would be a lone token.
        (only,) = windows
        middle = len(only) // 2
        return [only[: max(middle, 2)]], [only[min(middle, len(only) - 2) :]]
    windows = windows[:: -(-sum(map(len, windows)) // MOST_TOKENS)]
    held_out = windows[1::HELD_OUT]
    del windows[1::HELD_OUT]
    return windows, held_out


def _windows(batches: Iterable[Any], vocabulary: int) -> Iterator[Tensor]:
    given = [batches] if isinstance(batches, Tensor | Mapping) else batches
    for batch in islice(given, MOST_READ):
        ids = batch.get("input_ids") if isinstance(batch, Mapping) else batch
        is_integer = isinstance(ids, Tensor) and ids.dtype in (torch.int32, torch.int64)
        if ids is None or not is_integer or not ids.ndim:
            raise ValueError(
                f"batches holds a {getattr(ids, 'dtype', type(ids).__name__)}. Give tensors of "
                "token ids, as from tokenizer(text, return_tensors='pt')."
            )
        if ((ids < 0) | (ids >= vocabulary)).any():
            raise ValueError(
                f"batches has ids outside 0 to {vocabulary - 1}. Use the model's tokenizer."
            )
        mask = batch.get("attention_mask", True) if isinstance(batch, Mapping) else True
        real = torch.as_tensor(mask, device=ids.device).bool().expand_as(ids)
        rows = torch.atleast_2d(ids).flatten(0, -2)
        for row, kept in zip(rows, real.reshape(rows.shape), strict=True):
            yield from (each.long() for each in row[kept].split(WINDOW) if len(each) > 1)

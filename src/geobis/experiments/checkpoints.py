"""What an unfinished run keeps on disk, so that an interruption costs it little."""

import os
import time
from collections.abc import Callable
from pathlib import Path
from typing import IO, Any

import torch

from geobis.experiments import replicas
from geobis.experiments.errors import InputError

VERSION = 1
# The least seconds between two saves. A shorter run saves nothing.
INTERVAL = 20.0


def write_whole(path: Path, write: Callable[[IO[bytes]], object]) -> None:
    """Write all of the file or none of it, whenever the process is stopped."""
    unfinished = path.with_suffix(f".{os.getpid()}.partial")
    with unfinished.open("wb") as file:
        write(file)
        file.flush()
        os.fsync(file.fileno())
    unfinished.replace(path)


def checkpoint_path(record: Path) -> Path:
    return record.with_suffix(".checkpoint")


class Checkpoint:
    """One run's file. Only rank 0 has it, and with no path nothing is kept."""

    def __init__(self, path: Path | None = None) -> None:
        self.path = path if replicas.rank() == 0 else None
        #: What the run saved before it was interrupted, or nothing.
        self.stored: dict[str, Any] = replicas.leader(self._read())
        self.saved_at = time.monotonic()

    def _read(self) -> dict[str, Any]:
        if not self.path or not self.path.exists():
            return {}
        try:
            stored = torch.load(self.path)
            if stored["version"] == VERSION:
                return stored
        except Exception:  # Unpickling can raise anything.
            pass
        raise InputError(
            f"{self.path} is not a checkpoint of version {VERSION}. Delete it, and its run will "
            "start from the beginning."
        )

    def save_if_due(self, contents: Callable[[], dict[str, Any]]) -> None:
        if self.path and time.monotonic() - self.saved_at >= INTERVAL:
            write_whole(
                self.path, lambda file: torch.save({"version": VERSION, **contents()}, file)
            )
            self.saved_at = time.monotonic()

"""Pools of processes that each keep to one core."""

import multiprocessing
import os
import signal
import threading
from collections.abc import Iterator
from concurrent.futures import Executor, ProcessPoolExecutor
from contextlib import contextmanager

import torch
from threadpoolctl import threadpool_limits


@contextmanager
def pool_of(workers: int) -> Iterator[Executor | None]:
    """None for a single worker, which is this process. An error or a Ctrl-C ends all at once."""
    if workers == 1:
        yield None
        return
    others = set(multiprocessing.active_children())
    # A forked child would inherit locks from PyTorch's threads.
    with ProcessPoolExecutor(workers, multiprocessing.get_context("spawn"), _start) as pool:
        try:
            yield pool
        except BaseException:
            for child in set(multiprocessing.active_children()) - others:
                child.terminate()
            raise


def _start() -> None:
    """Leave Ctrl-C to the parent, and end with it even if it is killed."""
    threadpool_limits(1)
    torch.set_num_threads(1)
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    threading.Thread(target=_end_with_parent, daemon=True).start()


def _end_with_parent() -> None:
    if parent := multiprocessing.parent_process():
        parent.join()
        os._exit(1)

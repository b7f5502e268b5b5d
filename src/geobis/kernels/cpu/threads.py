"""Running a serial kernel on `torch.get_num_threads()` threads.

After each of its operations PyTorch's OpenMP workers spin for milliseconds. Threads of our own
would share the cores with them, and two ran no faster than one. So the kernels borrow that team
where PyTorch's runtime has the standard entry point. Numba's own `parallel=True` is no choice: it
changes PyTorch's thread count and kills forked workers.
"""

import ctypes
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch

# Work, in matrix entries, that pays for waking one more thread.
GRAIN = 100_000

_BODY = ctypes.CFUNCTYPE(None, ctypes.c_void_p)
_run_on_team = getattr(ctypes.CDLL(torch._C.__file__), "GOMP_parallel", None)


def in_parallel(kernel: Callable[..., None], tasks: int, work: int, *arguments: Any) -> None:
    """Call `kernel(first, last, *arguments)` on ranges that cover `tasks` independent tasks."""
    threads = torch.get_num_threads()
    shares = min(threads, tasks, work // GRAIN)
    if shares <= 1:
        kernel(0, tasks, *arguments)
        return
    waiting = iter(range(shares))
    errors: list[BaseException] = []

    def body(_: object) -> None:
        try:
            for share in waiting:
                kernel(share * tasks // shares, (share + 1) * tasks // shares, *arguments)
        except BaseException as error:  # It cannot cross the C frames, so carry it round them.
            errors.append(error)

    if _run_on_team is not None:
        # Always the whole team: OpenMP ends and restarts threads when the size changes.
        _run_on_team(_BODY(body), None, threads, 0)
    else:
        with ThreadPoolExecutor(shares - 1) as pool:
            pool.map(body, range(shares - 1))
            body(None)
    if errors:
        raise errors[0]

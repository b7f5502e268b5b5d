"""Running a serial kernel on `torch.get_num_threads()` threads.

After each of its operations PyTorch's OpenMP workers spin for milliseconds. Threads of our own
would share the cores with them, and two ran no faster than one. So the kernels borrow that team
where PyTorch's runtime has the standard entry point. Numba's own `parallel=True` is no choice: it
changes PyTorch's thread count and kills forked workers.

The team is entered from compiled code. Through a Python callback the workers would queue for the
GIL, which takes longer than a pass over a large matrix, and a Ctrl-C could be lost in there.
"""

import ctypes
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from types import FunctionType
from typing import Any

import torch
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from geobis.kernels.cpu.simd import kernel

# Work, in matrix entries, that pays for waking one more thread.
GRAIN = 50_000

_symbol = getattr(ctypes.CDLL(torch._C.__file__), "GOMP_parallel", None)
_TEAM_ENTRY = _symbol and ctypes.cast(_symbol, ctypes.c_void_p).value
_BODY = ir.FunctionType(ir.VoidType(), [cgutils.voidptr_t])
_ENTRY = ir.FunctionType(
    ir.VoidType(), [_BODY.as_pointer(), cgutils.voidptr_t, *[cgutils.int32_t] * 2]
)


def _team_call(serial: Any) -> Any:
    """An intrinsic that has each thread of the team take shares of `serial`'s tasks."""

    @intrinsic
    def call(typing: Any, entry: Any, threads: Any, shares: Any, tasks: Any, arguments: Any) -> Any:
        inner = typing.resolve_function_type(
            types.Dispatcher(serial), (tasks, tasks, *arguments), {}
        )
        compiled = serial.overloads[inner.args]

        def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
            # What the threads share: the next share to take, whether one failed, and the operands.
            zero = values[2].type(0)
            packed = cgutils.make_anonymous_struct(builder, [zero, zero, *values[2:]])
            shared = cgutils.alloca_once_value(builder, packed)

            body = ir.Function(builder.module, _BODY, builder.module.get_unique_name("team"))
            body.linkage = "internal"
            worker = ir.IRBuilder(body.append_basic_block())
            own = worker.bitcast(body.args[0], shared.type)
            waiting, failed, *operands = (cgutils.gep_inbounds(worker, own, 0, i) for i in range(5))
            count, total, rest = map(worker.load, operands)
            worker.branch(loop := body.append_basic_block())
            worker.position_at_end(loop)
            share = worker.atomic_rmw("add", waiting, zero.type(1), "monotonic")
            with worker.if_then(worker.icmp_signed(">=", share, count)):
                worker.ret_void()
            ends = [worker.add(share, zero.type(end)) for end in (0, 1)]
            ends = [worker.sdiv(worker.mul(end, total), count) for end in ends]
            context.add_linking_libs([compiled.library])
            status, _ = context.call_internal_no_propagate(
                worker, compiled.fndesc, inner, [*ends, *cgutils.unpack_tuple(worker, rest)]
            )
            worker.atomic_rmw("or", failed, worker.zext(status.is_error, zero.type), "monotonic")
            worker.branch(loop)

            size = builder.trunc(values[1], cgutils.int32_t)
            data = builder.bitcast(shared, cgutils.voidptr_t)
            builder.call(
                builder.inttoptr(values[0], _ENTRY.as_pointer()), [body, data, size, size.type(0)]
            )
            return builder.load(cgutils.gep_inbounds(builder, shared, 0, 1))

        return types.intp(entry, threads, shares, tasks, arguments), emit

    return call


def _launch(entry: int, threads: int, shares: int, tasks: int, arguments: Any) -> int:
    return _call(entry, threads, shares, tasks, arguments)  # type: ignore[name-defined]  # noqa: F821


@cache
def _launcher(serial: Any) -> Any:
    # A copy of `_launch` with a global of its own. Numba could not cache a closure.
    launch = FunctionType(_launch.__code__, {"__name__": __name__, "_call": _team_call(serial)})
    launch.__qualname__ = f"launch_{serial.__name__}"
    return kernel(launch)


def in_parallel(serial: Callable[..., None], tasks: int, work: int, *arguments: Any) -> None:
    """Call `serial(first, last, *arguments)` on ranges that cover `tasks` independent tasks."""
    threads = torch.get_num_threads()
    shares = min(threads, tasks, work // GRAIN)
    if shares <= 1:
        serial(0, tasks, *arguments)
    elif not _TEAM_ENTRY:
        edges = [share * tasks // shares for share in range(shares + 1)]
        with ThreadPoolExecutor(shares) as pool:
            list(pool.map(lambda first, last: serial(first, last, *arguments), edges, edges[1:]))
    # Always the whole team: OpenMP ends and restarts threads when the size changes.
    elif _launcher(serial)(_TEAM_ENTRY, threads, shares, tasks, arguments):
        raise MemoryError("geobis could not allocate a kernel's scratch memory.")

"""Explicit SIMD for Numba: a vector type, and the few operations that the kernels need.

LLVM's auto-vectoriser will not hold a tile of accumulators in registers, which is where the speed
of a small matrix product comes from. A *vector* fills one register and a *strip* fills several;
LLVM splits either into what the processor has.
"""

import hashlib
import operator
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import numba
import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils, codegen, event
from numba.core.caching import FunctionCache
from numba.extending import intrinsic, models, overload, register_model

_FEATURES = numba.config.CPU_FEATURES
_WIDE = "+avx512f" in (codegen.get_host_cpu_features() if _FEATURES is None else _FEATURES)
VECTOR_BYTES, REGISTERS = (64, 32) if _WIDE else (32, 16)
# Four strips of accumulators and one of operands must fit in the register file.
STRIP_BYTES = 256 if _WIDE else 64

_SOURCES = b"".join(path.read_bytes() for path in sorted(Path(__file__).parent.glob("*.py")))
_DIGEST = hashlib.sha256(_SOURCES).hexdigest()[:8]
_OPTIONS: dict[str, Any] = {"nogil": True, "error_model": "numpy", "fastmath": {"contract"}}
_OPTIONS["no_cfunc_wrapper"] = True
# Seconds of compiling after which the user is told why the step is slow.
PATIENCE = 3.0
_INDEX = ir.IntType(32)


class _ForgivingCache(FunctionCache):
    """A full disk or a damaged file costs a compilation, and does not stop the step."""

    def load_overload(self, signature: Any, context: Any) -> Any:
        try:
            found = super().load_overload(signature, context)
            # Two processes that save at once may give two signatures one file.
            return found if found and found.signature.args == tuple(signature) else None
        except Exception:  # Unpickling can raise anything.
            with suppress(OSError):
                self.flush()
            return None

    def save_overload(self, signature: Any, compiled: Any) -> None:
        with suppress(Exception):
            super().save_overload(signature, compiled)


class _Notice(event.Listener):
    """Says once that kernels are being compiled, when that has taken a while."""

    depth, spent, since, said = 0, 0.0, 0.0, False

    def on_start(self, compilation: Any) -> None:
        self._count(compilation, 1)

    def on_end(self, compilation: Any) -> None:
        self._count(compilation, -1)

    def _count(self, compilation: Any, change: int) -> None:
        # A kernel's parts are compiled within it, so this is called every moment.
        if self.depth or compilation.data["dispatcher"].py_func.__module__.startswith("geobis."):
            self.spent += (time.monotonic() - self.since) * bool(self.depth)
            self.depth = self.depth + change
            self.since = time.monotonic()
            if self.spent > PATIENCE and not self.said:
                self.said = True
                print(
                    "geobis is compiling kernels for this processor, for up to half a minute. "
                    "Later runs reuse them.",
                    file=sys.stderr,
                )


NOTICE = _Notice()
event.register("numba:compile", NOTICE)


def kernel(function: Callable[..., Any]) -> Any:
    """Compile `function` on first use, without the GIL, cached on disk where that is possible."""
    # Numba's cache notices edits to the function's own file only, so name it after all of them.
    function.__qualname__ += f"_{_DIGEST}"
    compiled = numba.njit(**_OPTIONS)(function)
    with suppress(RuntimeError):  # A read-only install with a read-only home.
        compiled._cache = _ForgivingCache(function)
    return compiled


def part(function: Callable[..., Any]) -> Any:
    """A function that only kernels call. With no way in from Python, it compiles sooner."""
    return numba.njit(no_cpython_wrapper=True, **_OPTIONS)(function)


def inlined(function: Callable[..., Any]) -> Any:
    """A part of a kernel that is too short to be worth a call.

    It counts no references, for which threads would contend, so it must return no array.
    """
    return numba.njit(forceinline=True, no_cpython_wrapper=True, _nrt=False, **_OPTIONS)(function)


class Vector(types.Type):
    """`lanes` floats in registers."""

    def __init__(self, dtype: Any, size: int) -> None:
        self.dtype = dtype
        self.lanes = size * 8 // dtype.bitwidth
        super().__init__(f"Vector({dtype}, {self.lanes})")


@register_model(Vector)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, vector: Vector) -> None:
        element = manager.lookup(vector.dtype).get_value_type()
        super().__init__(manager, vector, ir.VectorType(element, vector.lanes))


def _suffix(vector: Vector) -> str:
    letter = "f" if isinstance(vector.dtype, types.Float) else "i"
    return f"v{vector.lanes}{letter}{vector.dtype.bitwidth}"


def _vectors(base: Any, size: int) -> tuple[Vector, Vector]:
    """A vector in registers, and in memory at `base`, where uint16 stands for bfloat16."""
    if base.dtype == types.uint16:
        return Vector(types.float32, size), Vector(types.uint16, size // 2)
    return Vector(base.dtype, size), Vector(base.dtype, size)


def _as_float(context: Any, builder: Any, vector: Vector, loaded: Any) -> Any:
    if loaded.type == (wanted := context.get_value_type(vector)):
        return loaded
    words = ir.VectorType(_INDEX, vector.lanes)
    return builder.bitcast(builder.shl(builder.zext(loaded, words), words(16)), wanted)


def _call(builder: Any, name: str, result: Any, arguments: list[Any], **flags: Any) -> Any:
    signature = ir.FunctionType(result, [argument.type for argument in arguments])
    function = cgutils.get_or_insert_function(builder.module, signature, name)
    return builder.call(function, arguments, **flags)


def _shuffle(builder: Any, left: Any, right: Any, lanes: list[int]) -> Any:
    mask = ir.Constant(ir.VectorType(_INDEX, len(lanes)), lanes)
    return builder.shuffle_vector(left, right, mask)


def _broadcast(builder: Any, value: Any, lanes: int) -> Any:
    empty = ir.Constant(ir.VectorType(value.type, lanes), ir.Undefined)
    return _shuffle(builder, builder.insert_element(empty, value, _INDEX(0)), empty, [0] * lanes)


def _locate(context: Any, builder: Any, vector: Vector, base: Any, index: Any) -> Any:
    target = context.get_value_type(vector).as_pointer()
    return builder.bitcast(builder.gep(base, [index]), target)


def _first_lanes(builder: Any, count: Any, lanes: int) -> Any:
    positions = ir.Constant(ir.VectorType(_INDEX, lanes), list(range(lanes)))
    limit = _broadcast(builder, builder.trunc(count, _INDEX), lanes)
    return builder.icmp_signed("<", positions, limit)


def _load_until(context: Any, builder: Any, vector: Vector, base: Any, index: Any, end: Any) -> Any:
    source = _locate(context, builder, vector, base, index)
    mask = _first_lanes(builder, builder.sub(end, index), vector.lanes)
    zero = context.get_value_type(vector)(None)
    name = f"llvm.masked.load.{_suffix(vector)}.p0"
    return _call(builder, name, zero.type, [source, _INDEX(2), mask, zero])


def _store_until(
    context: Any, builder: Any, vector: Vector, base: Any, index: Any, end: Any, value: Any
) -> None:
    target = _locate(context, builder, vector, base, index)
    remaining = builder.sub(end, index)
    whole = builder.icmp_signed(">=", remaining, remaining.type(vector.lanes))
    # Masked stores are slow on several processors, so keep them for the tail.
    with builder.if_else(whole, likely=True) as (plain, masked):
        with plain:
            builder.store(value, target, align=4)
        with masked:
            mask = _first_lanes(builder, remaining, vector.lanes)
            name = f"llvm.masked.store.{_suffix(vector)}.p0"
            _call(builder, name, ir.VoidType(), [value, target, _INDEX(4), mask])


@intrinsic
def pointer(_: Any, address: Any, like: Any) -> Any:
    """The integer `address` as a pointer to elements of the array `like`."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return builder.inttoptr(values[0], context.get_value_type(signature.return_type))

    return types.CPointer(like.dtype)(address, like), emit


@intrinsic
def start(_: Any, array: Any) -> Any:
    """A pointer to an array's first element. The caller keeps the array alive."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return context.make_array(array)(context, builder, values[0]).data

    return types.CPointer(array.dtype)(array), emit


@intrinsic
def advance(_: Any, base: Any, count: Any) -> Any:
    """The pointer `count` elements after `base`."""
    return base(base, types.intp), lambda _, builder, __, values: builder.gep(values[0], values[1:])


def _operations(size: int) -> tuple[Any, Any, Any, Any]:
    @intrinsic
    def lanes(_: Any, base: Any) -> Any:
        count = _vectors(base, size)[0].lanes
        return types.intp(base), lambda context, *_: context.get_constant(types.intp, count)

    @intrinsic
    def splat(_: Any, base: Any, value: Any) -> Any:
        vector, _ = _vectors(base, size)

        def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
            return _broadcast(builder, values[1], vector.lanes)

        return vector(base, vector.dtype), emit

    @intrinsic
    def load(_: Any, base: Any, index: Any) -> Any:
        vector, stored = _vectors(base, size)

        def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
            loaded = builder.load(_locate(context, builder, stored, *values), align=2)
            return _as_float(context, builder, vector, loaded)

        return vector(base, types.intp), emit

    @intrinsic
    def load_until(_: Any, base: Any, index: Any, end: Any) -> Any:
        vector, stored = _vectors(base, size)

        def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
            loaded = _load_until(context, builder, stored, *values)
            return _as_float(context, builder, vector, loaded)

        return vector(base, types.intp, types.intp), emit

    return lanes, splat, load, load_until


# `splat(base, value)` takes its element type from the pointer `base`. `load_until` reads zeros
# from `end` on, and touches no memory there.
lanes, splat, load, load_until = _operations(VECTOR_BYTES)
strip_lanes, splat_strip, load_strip, load_strip_until = _operations(STRIP_BYTES)


@intrinsic
def store(_: Any, base: Any, index: Any, vector: Any) -> Any:
    """Write a vector or strip at `base[index]`."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> None:
        builder.store(values[2], _locate(context, builder, vector, *values[:2]), align=4)

    return types.void(base, types.intp, vector), emit


@intrinsic
def store_until(_: Any, base: Any, index: Any, end: Any, vector: Any) -> Any:
    """Write those lanes that fall before `base[end]`."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> None:
        _store_until(context, builder, vector, *values)

    return types.void(base, types.intp, types.intp, vector), emit


@intrinsic
def load_wide(_: Any, base: Any, index: Any, end: Any) -> Any:
    """As `load_until`, into a vector of float64 whatever `base` holds."""
    wide = Vector(types.float64, VECTOR_BYTES)
    stored = Vector(base.dtype, wide.lanes * base.dtype.bitwidth // 8)

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        slot = cgutils.alloca_once(builder, context.get_value_type(stored))
        remaining = builder.sub(values[2], values[1])
        whole = builder.icmp_signed(">=", remaining, remaining.type(wide.lanes))
        with builder.if_else(whole, likely=True) as (plain, masked):
            with plain:
                source = _locate(context, builder, stored, *values[:2])
                builder.store(builder.load(source, align=4), slot)
            with masked:
                builder.store(_load_until(context, builder, stored, *values), slot)
        loaded = builder.load(slot)
        return loaded if stored == wide else builder.fpext(loaded, context.get_value_type(wide))

    return wide(base, types.intp, types.intp), emit


@intrinsic
def store_narrow(_: Any, base: Any, index: Any, end: Any, wide: Any) -> Any:
    """As `store_until`, rounding a vector of float64 to what `base` holds."""
    stored = Vector(base.dtype, wide.lanes * base.dtype.bitwidth // 8)

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> None:
        value = values[3]
        value = value if stored == wide else builder.fptrunc(value, context.get_value_type(stored))
        _store_until(context, builder, stored, values[0], values[1], values[2], value)

    return types.void(base, types.intp, types.intp, wide), emit


@intrinsic
def prefetch(_: Any, base: Any, index: Any) -> Any:
    """Start bringing `base[index]` into the second-level cache."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> None:
        address = builder.bitcast(builder.gep(values[0], values[1:]), cgutils.voidptr_t)
        hints = [_INDEX(0), _INDEX(2), _INDEX(1)]
        _call(builder, "llvm.prefetch.p0", ir.VoidType(), [address, *hints])

    return types.void(base, types.intp), emit


@part
def prefetch_strip(base: Any, index: int) -> None:
    """Prefetch the strip at `base[index]`."""
    for line in range(0, strip_lanes(base), lanes(base)):
        prefetch(base, index + line)


@part
def hypot(left: float, right: float) -> float:
    """Unlike the library's, this vectorises. In float64, float32 inputs cannot overflow it."""
    return np.sqrt(np.float64(left) * left + np.float64(right) * right)


@intrinsic
def total(_: Any, vector: Any) -> Any:
    """The sum of the lanes."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        zero = context.get_constant(vector.dtype, -0.0)
        name = f"llvm.vector.reduce.fadd.{_suffix(vector)}"
        return _call(builder, name, zero.type, [zero, values[0]], fastmath=("reassoc",))

    return vector.dtype(vector), emit


@intrinsic
def add_totals(_: Any, target: Any, first: Any, second: Any, third: Any, fourth: Any) -> Any:
    """Add the sums of four vectors' lanes to `target[:4]`, sharing the shuffles between them."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> None:
        def fold(left: Any, right: Any, lanes: list[int], distance: int) -> Any:
            others = [lane + distance for lane in lanes]
            return builder.fadd(*(_shuffle(builder, left, right, each) for each in (lanes, others)))

        count = first.lanes
        # Two folds leave each run of four lanes with one partial sum of each vector.
        neighbours = [lane // 2 * 2 + count * (lane % 2) for lane in range(count)]
        pairs = [fold(values[index], values[index + 1], neighbours, 1) for index in (1, 3)]
        runs = [lane // 4 * 4 + lane % 2 + count * (lane // 2 % 2) for lane in range(count)]
        sums = fold(pairs[0], pairs[1], runs, 2)
        while count > 4:
            count //= 2
            sums = fold(sums, sums, list(range(count)), count)
        place = builder.bitcast(values[0], sums.type.as_pointer())
        builder.store(builder.fadd(builder.load(place, align=4), sums), place, align=4)

    return types.void(target, first, second, third, fourth), emit


@intrinsic
def fused(_: Any, left: Any, right: Any, added: Any) -> Any:
    """left·right + added. Of two products, LLVM would not always fuse the same."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return _call(builder, f"llvm.fmuladd.{_suffix(left)}", values[0].type, list(values))

    return left(left, right, added), emit


@intrinsic
def flush(_: Any, vector: Any, threshold: Any) -> Any:
    """Zero the lanes whose magnitude is below `threshold`'s."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        size = _call(builder, f"llvm.fabs.{_suffix(vector)}", values[0].type, [values[0]])
        small = builder.fcmp_ordered("<", size, values[1])
        return builder.select(small, values[0].type(None), values[0])

    return vector(vector, threshold), emit


@intrinsic
def transpose_tile(_: Any, source: Any, source_stride: Any, target: Any, target_stride: Any) -> Any:
    """Copy a square tile, one vector wide, transposing it in registers."""
    vector = Vector(source.dtype, VECTOR_BYTES)
    count = vector.lanes
    half = vector.lanes // 2

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> None:
        def row(base: Any, stride: Any, index: int) -> Any:
            return _locate(context, builder, vector, base, builder.mul(stride, stride.type(index)))

        rows = [builder.load(row(values[0], values[1], index), align=4) for index in range(count)]
        # Interleaving the two halves log2(count) times is a transposition.
        low = [lane // 2 + count * (lane % 2) for lane in range(count)]
        for _ in range(count.bit_length() - 1):
            rows = [
                _shuffle(builder, rows[index], rows[index + half], [lane + shift for lane in low])
                for index in range(half)
                for shift in (0, half)
            ]
        for index, value in enumerate(rows):
            builder.store(value, row(values[2], values[3], index), align=4)

    return types.void(source, types.intp, target, types.intp), emit


def _define_arithmetic(instruction: str, *operations: Any) -> None:
    @intrinsic
    def apply(_: Any, left: Any, right: Any) -> Any:
        def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
            return getattr(builder, instruction)(*values, flags=("contract",))

        return left(left, right), emit

    def choose(left: Any, right: Any) -> Any:
        if isinstance(left, Vector) and left == right:
            return lambda left, right: apply(left, right)
        return None

    for operation in operations:
        overload(operation, strict=False)(choose)


_define_arithmetic("fadd", operator.add, operator.iadd)
_define_arithmetic("fsub", operator.sub, operator.isub)
_define_arithmetic("fmul", operator.mul)

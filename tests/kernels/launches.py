"""Watching what a step would ask of a GPU, without one."""

import sys
from contextlib import contextmanager
from types import SimpleNamespace
from unittest.mock import patch

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves

WAITING = {"item", "tolist", "cpu", "equal", "nonzero", "__bool__", "__float__", "__int__"}


class NoWaiting(TorchFunctionMode):
    """Fails on any call by the library that would make the host wait for a GPU."""

    def __torch_function__(self, function, types, args=(), kwargs=None):
        name = getattr(function, "__name__", "")
        waits = name in WAITING
        if name in ("__getitem__", "__setitem__"):
            parts = args[1] if isinstance(args[1], tuple) else args[1:2]
            waits = any(getattr(part, "dtype", None) == torch.bool for part in parts)
        caller = sys._getframe(1).f_globals["__name__"]
        assert not (waits and caller.startswith("geobis")), f"{caller} calls {name}"
        return function(*args, **kwargs or {})


class Graph(TorchDispatchMode):
    """Records launches and PyTorch operations. As in a CUDA graph, a replay runs no other Python,
    and finds every tensor at its old address."""

    def __init__(self):
        super().__init__()
        self.launches, self.operations, self._calls = [], [], []

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        assert function is not torch.ops.aten._local_scalar_dense.default, "the host waits"
        if not function.is_view and "empty" not in function.__name__:
            self.operations.append(function.__name__)
            self._calls.append((function, args, kwargs or {}, result))
        return result

    @contextmanager
    def recording(self):
        from triton.runtime.jit import KernelInterface

        bind = KernelInterface.__getitem__

        def recorded(kernel, grid):
            def launch(*arguments, **keywords):
                self.launches.append(kernel.__name__)
                self._calls.append((bind(kernel, grid), arguments, keywords, None))
                with _disable_current_modes():
                    bind(kernel, grid)(*arguments, **keywords)

            return launch

        with patch.object(KernelInterface, "__getitem__", recorded), self:
            yield

    @contextmanager
    def capturing(self):
        """A capture computes nothing, so whatever was written is put back."""
        with (
            patch.object(torch.cuda, "is_initialized", lambda: True),
            patch.object(torch.cuda, "is_current_stream_capturing", lambda: True),
            _Undoing(),
            self.recording(),
        ):
            yield

    @torch.no_grad()
    def replay(self):
        for function, arguments, keywords, held in self._calls:
            fresh = function(*arguments, **keywords)
            for target, source in zip(tree_leaves(held), tree_leaves(fresh), strict=True):
                if isinstance(target, torch.Tensor):
                    target.copy_(source)


class _Undoing(TorchFunctionMode):
    """Restores, as it ends, the memory of each tensor that it has seen."""

    def __init__(self):
        super().__init__()
        self._before = {}

    def __torch_function__(self, function, types, args=(), kwargs=None):
        for leaf in tree_leaves((args, kwargs)):
            if isinstance(leaf, torch.Tensor) and not leaf.is_meta:
                memory = leaf.untyped_storage()
                if memory._cdata not in self._before:
                    with _disable_current_modes():
                        self._before[memory._cdata] = memory, memory.clone()
        return function(*args, **kwargs or {})

    def __exit__(self, *details):
        super().__exit__(*details)
        for memory, before in self._before.values():
            memory.copy_(before)


@contextmanager
def compiling_for_sm90():
    """Each launch compiles its kernel for an H100, with its real arguments, and runs nothing."""
    from triton.backends.compiler import GPUTarget
    from triton.runtime import jit

    compiled = []

    def bind(kernel, grid):
        return lambda *arguments, **keywords: compiled.append(
            kernel.warmup(*arguments, grid=grid, **keywords)
        )

    active = SimpleNamespace(
        get_current_device=lambda: "sm90",
        get_current_stream=lambda _: 0,
        get_current_target=lambda: GPUTarget("cuda", 90, 32),
    )
    with (
        patch.object(jit, "driver", SimpleNamespace(active=active)),
        patch.object(jit.KernelInterface, "__getitem__", bind),
    ):
        yield compiled

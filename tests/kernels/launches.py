"""Watching what a step would ask of a GPU, without one."""

import sys
from contextlib import contextmanager
from functools import partial
from types import SimpleNamespace
from unittest.mock import patch

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves

from geobis import kernels
from geobis.kernels import reference
from geobis.kernels.fallback import WithFallback
from geobis.kernels.variants import VARIANTS

CPU = torch.device("cpu")
WAITING = {"item", "tolist", "cpu", "equal", "nonzero", "__bool__", "__float__", "__int__"}


def as_on_a_gpu(monkeypatch, backend=None):
    """CPU tensors of float32 or less take a GPU's path, by default on the twins."""
    backend, select = backend or WithFallback(CPU), kernels._select
    choose = lambda device, dtype: select(device, dtype) if dtype.itemsize > 4 else backend  # noqa: E731
    monkeypatch.setattr(kernels, "_select", choose)
    monkeypatch.setattr(kernels, "HOST_DEVICES", ("meta",))
    return backend


class NoWaiting(TorchFunctionMode):
    """Fails on any call by the library that would make the host wait for a GPU."""

    def __torch_function__(self, function, types, args=(), kwargs=None):
        name = getattr(function, "__name__", "")
        waits = name in WAITING
        if name in ("__getitem__", "__setitem__"):
            parts = args[1] if isinstance(args[1], tuple) else args[1:2]
            waits = any(getattr(part, "dtype", None) == torch.bool for part in parts)
        caller = sys._getframe(1).f_globals.get("__name__", "")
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
        if function.namespace == "aten" and not (function.is_view or "empty" in function.__name__):
            # That one is a view too, though PyTorch does not say so.
            self.operations += [function.__name__] * ("_unsafe_view" not in function.__name__)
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


def captured(stepper):
    """Its step as a graph, which on a GPU is a real one."""
    if stepper.param_groups[0]["params"][0].is_cuda:
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            stepper.step()
    else:
        with (graph := Graph()).capturing(), NoWaiting():
            stepper.step()
    return graph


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
def _launching_on(architecture, launch):
    """Triton takes this for its device, and each launch is a call of `launch` instead."""
    from triton.backends.compiler import GPUTarget
    from triton.runtime import jit

    amd = architecture.startswith("gfx")
    target = ("hip", architecture, 64) if amd else ("cuda", int(architecture[2:]), 32)
    active = SimpleNamespace(
        get_current_device=lambda: architecture,
        get_current_stream=lambda _: 0,
        get_current_target=lambda: GPUTarget(*target),
    )
    with (
        patch.object(jit, "driver", SimpleNamespace(active=active)),
        patch.object(jit.KernelInterface, "__getitem__", lambda *bound: partial(launch, *bound)),
    ):
        yield


@contextmanager
def compiling_for(architecture):
    """Each launch compiles its kernel, with its real arguments, and runs nothing."""
    compiled = []

    def launch(kernel, grid, *arguments, **keywords):
        compiled.append(kernel.warmup(*arguments, grid=grid, **keywords))

    with _launching_on(architecture, launch):
        yield compiled


class Dry:
    """The Triton backend, whose launches only note what Triton would compile for them.

    The twins then give the numbers.
    """

    ASYNCHRONOUS = True

    def __init__(self):
        #: Each kernel's name with Triton's own cache key, and each call's variant.
        self.launches, self.variants = [], set()

    def _launch(self, kernel, _, *arguments, **keywords):
        _, specialisation, options = kernel.device_caches["sm90"][-1](*arguments, **keywords)
        self.launches.append((kernel.__name__, str(specialisation), str(options)))

    def __getattr__(self, name):
        return partial(self._call, name) if name in VARIANTS else getattr(reference, name)

    def _call(self, name, *arguments, **keywords):
        from geobis.kernels import gpu

        self.variants.add((name, VARIANTS[name](*arguments, **keywords)))
        before = len(self.launches)
        with _launching_on("sm90", self._launch):
            result = getattr(gpu, name)(*arguments, **keywords)
        if len(self.launches) == before:
            return result
        with _disable_current_modes():
            return getattr(reference, name)(*arguments, **keywords)

"""A test of this installation on one device, whose report is fit for a bug report."""

import platform
import statistics
import warnings
from collections.abc import Callable, Iterator
from importlib import metadata
from typing import Any

import torch
from torch import Tensor

from geobis.constraints.functions import constraint_error, project_
from geobis.kernels import backend, reference, trials
from geobis.kernels.fallback import WithFallback
from geobis.kernels.precision import stepping
from geobis.kernels.variants import VARIANTS, Form
from geobis.optim.rules.adam import Adam
from geobis.optim.rules.sgd import SGD
from geobis.recipes.costs import seconds_of
from geobis.recipes.muon import Muon

PACKAGES = ("geobis", "torch", "triton", "numba")
# Beyond each kernel's usual variant: the other sizes of cell, a wide matrix, and signs.
_WIDE = Form(transposed=True)
MORE_VARIANTS = [
    ("turn_cells", (75, 64, False, _WIDE, _WIDE, _WIDE)),
    ("turn_cells", (80, 64, True)),
    ("sign_cells", (75, 64)),
]
RULES: dict[str, tuple[Callable[..., Any], dict[str, Any]]] = {
    "SGD": (SGD, {"lr": 0.01, "momentum": 0.9}),
    "Adam": (Adam, {"lr": 0.001}),
    "Muon": (Muon, {"lr": 0.02}),
    "Muon, fixed-norm": (Muon, {"lr": 0.02, "manifold": "fixed-norm"}),
}
# The last one measures Adam's noise. Its columns take two programs on a GPU.
STEPS = 16
SHAPE = 160, 528
# As a share of the distance moved. A whitener's product may be in bfloat16 on one side alone.
LARGEST_DIFFERENCE = 0.05
LARGEST_ERROR = 1e-4
TIMED_SHAPE = 768, 768
TIMED_WEIGHTS = 8
TIMED_STEPS = 10

#: A line of the report, and whether it tells of nothing wrong.
Line = tuple[str, bool]


def self_test(device: torch.device | str | None = None) -> bool:
    """Check the kernels and the optimizers on a device, time a step, and print a report.

    The first call compiles kernels. Later ones take some seconds. It draws none of your random
    numbers.

    Args:
        device: By default the current accelerator, or else the CPU.

    Returns:
        Whether all was well. Where only a kernel fails on a GPU, training is still correct: plain
        PyTorch takes that kernel's place.
    """
    like = _tensor_on(device)
    passed = True
    with warnings.catch_warnings(), torch.inference_mode(False), torch.device("cpu"):
        # The report says the same, and in full.
        warnings.filterwarnings("ignore", "geobis uses plain PyTorch")
        for check in (_versions, _kernels, _rules, _timing):
            for line, good in check(like):
                print(line if good else f"FAILED {line}", flush=True)
                passed &= good
    print("All passed." if passed else "Please report the lines above.")
    return passed


def _tensor_on(device: torch.device | str | None) -> Tensor:
    if device is None:
        device = torch.accelerator.current_accelerator(check_available=True) or "cpu"
    try:
        # The copy is for the meta device, which holds no numbers.
        (like := torch.ones(1, dtype=torch.float32, device=device)).cpu()
    except (AssertionError, ImportError, RuntimeError, TypeError) as error:
        raise ValueError(
            f"device={device!r} cannot be used here ({trials.described(error)}). "
            "Give 'cpu', or a device that this PyTorch can reach, such as 'cuda:0'."
        ) from error
    return like


def _versions(like: Tensor) -> Iterator[Line]:
    found = ((name, each) for name in PACKAGES for each in metadata.distributions(name=name))
    versions = ", ".join(dict.fromkeys(f"{name} {each.version}" for name, each in found))
    yield f"{versions}, Python {platform.python_version()}, {platform.platform()}", True
    about = f"{torch.backends.cpu.get_cpu_capability()}, {torch.get_num_threads()} threads"
    if like.is_cuda:
        card = torch.cuda.get_device_properties(like.device)
        runtime = f"ROCm {torch.version.hip}" if torch.version.hip else f"CUDA {torch.version.cuda}"
        about = f"{card.name}, capability {card.major}.{card.minor}, {runtime}"
    yield f"device: {like.device} ({about})", True


def _kernels(like: Tensor) -> Iterator[Line]:
    kernels: Any = backend(like)
    fast = kernels.fast if isinstance(kernels, WithFallback) else kernels
    if fast in (None, reference):
        yield f"kernels: none; plain PyTorch {getattr(kernels, 'reason', 'on this device')}", True
        return
    cases = [*((name, ()) for name in VARIANTS), *MORE_VARIANTS]
    with stepping():
        faults = {case: trials.fault(fast, *case, like.device) for case in cases}
    # Those that this process has met in training, too.
    faults |= getattr(kernels, "faults", {})
    yield f"kernels: {list(faults.values()).count(None)} of {len(faults)} equal their twins", True
    for name, fault in dict.fromkeys((name, fault) for (name, _), fault in faults.items() if fault):
        yield f"{name}: {fault}", False


def _weights(count: int, shape: tuple[int, int], like: Tensor, **options: Any) -> list[Tensor]:
    """On their manifold, with gradients, and the same on every device."""
    generator = torch.Generator().manual_seed(0)
    weights = []
    for _ in range(count):
        start, gradient = torch.randn(2, *shape, generator=generator, dtype=torch.float32)
        weights.append(project_(start.clone(), **options).to(like).requires_grad_())
        weights[-1].grad = (gradient / shape[1]).to(like)
    return weights


def _run(kind: Any, options: dict[str, Any], like: Tensor) -> tuple[Tensor, float]:
    """How two weights have moved, and how far they are off their manifold."""
    manifold = options.get("manifold", "orthogonal")
    weights = _weights(2, SHAPE, like, manifold=manifold)
    start = torch.stack(weights).detach()
    optimizer = kind(weights, **options)
    for _ in range(STEPS):
        optimizer.step()
    error = max(constraint_error(weight, manifold=manifold) for weight in weights)
    return (torch.stack(weights).detach() - start).cpu().double(), error


def _rules(like: Tensor) -> Iterator[Line]:
    for name, (kind, options) in RULES.items():
        try:
            moved, error = _run(kind, options, like)
            expected, _ = _run(kind, options, torch.ones(1, dtype=torch.float64))
        except Exception as failure:
            yield f"{name}: {trials.described(failure)}", False
            continue
        share = float((moved - expected).norm() / expected.norm())
        line = f"{name}: {share:.0e} from float64 on the CPU, constraint error {error:.0e}"
        yield line, share < LARGEST_DIFFERENCE and error < LARGEST_ERROR


def _seconds(optimizer: Any, like: Tensor) -> float:
    """The median of some rounds' mean steps, after one that compiles."""
    rounds = [
        seconds_of(lambda: [optimizer.step() for _ in range(TIMED_STEPS)], like.device)
        for _ in range(4)
    ]
    return statistics.median(rounds[1:]) / TIMED_STEPS


def _timing(like: Tensor) -> Iterator[Line]:
    try:
        weights = _weights(TIMED_WEIGHTS, TIMED_SHAPE, like)
        ours = _seconds(Adam(weights), like)
        theirs = _seconds(torch.optim.Adam(weights, fused=True), like)
    except Exception as failure:
        yield f"timing: {trials.described(failure)}", False
        return
    subject = f"{TIMED_WEIGHTS} weights of {TIMED_SHAPE[0]}x{TIMED_SHAPE[1]}"
    times = f"{1e3 * ours:.2f} ms, fused Adam's {1e3 * theirs:.2f} ms ({ours / theirs:.1f} times)"
    yield f"Adam's step on {subject}: {times}", True

"""Compares one variant of a fast kernel with its plain PyTorch *twin*, on a small input."""

import math
from typing import Any

import torch
from torch import Tensor

from geobis.kernels import reference
from geobis.kernels.matrices import Matrices
from geobis.kernels.operands import CellStep, Direction, Mix
from geobis.kernels.variants import Form, Variant

# The largest difference allowed, as a share of the largest entry. Ordinary rounding errors stay ten
# times below it, and TF32's errors do not.
TOLERANCE = 1e-4
# A sign magnifies the rounding of its small singular values.
SIGNS_TOLERANCE = 2e-3
COUNT = 2
ROWS = 37
KEY = 0x5DEECE66D1234567
PLAIN = Form()
HALF = Form(torch.bfloat16)
SINGLE = torch.float32
DOUBLE = torch.float64


class _Scratch:
    """Makes each kernel's arguments, the same each time. `made` lists what a kernel may write."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.tolerance = TOLERANCE
        self.made: list[Tensor] = []
        # The user's random numbers are left alone.
        self._generator = torch.Generator("cpu").manual_seed(0)

    def _uniform(self, *shape: int) -> Tensor:
        return torch.rand(shape, generator=self._generator, dtype=SINGLE, device="cpu")

    def _placed(self, values: Tensor, form: Form) -> Tensor:
        skipped = int(not form.aligned)
        memory = torch.empty(values.numel() + skipped, dtype=form.dtype, device=self.device)
        self.made.append(memory[skipped:].view(values.shape).copy_(values))
        return self.made[-1]

    def _numbers(self, dtype: torch.dtype | None, *shape: int) -> Any:
        return dtype and self._placed(self._uniform(*shape) + 0.5, Form(dtype))

    def _tensor(self, form: Form, *shape: int) -> Tensor:
        return self._placed((self._uniform(*shape) - 0.5) * math.sqrt(12 / shape[-1]), form)

    def _stack(self, form: Form | None, rows: int, width: int) -> Any:
        if form is None:
            return None
        stored = (width, rows) if form.transposed else (rows, width)
        parts = [self._tensor(form, *stored) for _ in range(COUNT)]
        return Matrices(parts, (COUNT, rows, width), form.transposed)

    def _order(self, rows: int) -> Tensor:
        return self._uniform(COUNT, rows).argsort().to(self.device)

    def _direction(
        self, gradient: Matrices, momentum: Matrices | None, *others: Matrices
    ) -> Direction:
        shares = self._numbers(SINGLE, COUNT) - 0.5
        mixes = Mix(0.25, 1.0, Mix(0.75, 0.5), shares), Mix(0.5, 0.25, Mix(1.0, 0.125), shares)
        carried = [each for each in (momentum, *others) if each]
        return Direction(gradient, momentum, *mixes, carried, shares[0] >= 0)

    def row_sizes(self, width: int = 63, form: Form = PLAIN) -> Variant:
        return (self._tensor(form, COUNT, 3, width),)

    def row_products(self, width: int = 2048, left: Form = PLAIN, right: Form = HALF) -> Variant:
        return self._stack(left, 3, width), self._stack(right, 3, width)

    def combine(
        self,
        width: int = 80,
        targets: Form = PLAIN,
        keep: torch.dtype = SINGLE,
        sources: Form | None = PLAIN,
        gain: torch.dtype | None = SINGLE,
    ) -> Variant:
        kept = self._stack(targets, ROWS, width), self._numbers(keep, COUNT, 1)
        return *kept, self._stack(sources, ROWS, width), self._numbers(gain, COUNT, ROWS)

    def adopt(self, width: int = 80, masters: Form = PLAIN, halves: Form = HALF) -> Variant:
        exact, rounded = self._stack(masters, 1, width), self._stack(halves, 1, width)
        rounded.parts[0].copy_(exact.parts[0])
        return exact, rounded

    def mix(
        self,
        width: int = 80,
        gradient: Form = HALF,
        momentum: Form | None = PLAIN,
        points: Form | None = PLAIN,
        along: torch.dtype | None = SINGLE,
    ) -> Variant:
        shape = (width, ROWS) if gradient.transposed else (ROWS, width)
        direction = self._direction(self._stack(gradient, *shape), self._stack(momentum, *shape))
        return direction, self._stack(points, *shape), self._numbers(along, COUNT, 1)

    def probe_generators(
        self, width: int = 80, points: Form = PLAIN, vectors: Form = HALF, is_shard: bool = False
    ) -> Variant:
        stacks = self._stack(points, ROWS, width), self._stack(vectors, ROWS, width)
        return *stacks, self._tensor(PLAIN, 4, ROWS), None, torch.neg if is_shard else None

    def turn_cells(
        self,
        width: int = 80,
        size: int = 32,
        signed: bool = False,
        points: Form = PLAIN,
        gradient: Form = HALF,
        momentum: Form | None = PLAIN,
        others: tuple[Form, ...] = (),
        scales: torch.dtype = SINGLE,
    ) -> Variant:
        rows = 2 * size - 3
        self.tolerance = SIGNS_TOLERANCE if signed else TOLERANCE
        first, *rest = (self._stack(f, rows, width) for f in (points, gradient, momentum, *others))
        drawn = self._numbers(scales, COUNT, rows), self._order(rows), 2, 1.5
        step_sizes = self._numbers(SINGLE, COUNT) * (0.1 if signed else 0.3)
        return (CellStep(first, self._direction(*rest), *drawn, step_sizes, "cayley", signed),)

    def sign_cells(self, width: int = 80, size: int = 32, form: Form = PLAIN) -> Variant:
        rows = 2 * size - 3
        self.tolerance = SIGNS_TOLERANCE
        return self._tensor(form, COUNT, rows, width), self._order(rows), 2

    def pair_scores(self, product: torch.dtype = SINGLE, *types: torch.dtype) -> Variant:
        return self._tensor(Form(product), COUNT, ROWS, ROWS), *self._rows(types or [SINGLE] * 2)

    def proxy_scores(self, *types: torch.dtype) -> Variant:
        return self._rows(types or [SINGLE] * 3)

    def _rows(self, types: Any) -> Variant:
        return tuple(self._numbers(dtype, COUNT, ROWS) for dtype in types)

    def _pairs(self) -> Tensor:
        """Pairs that share rows, chosen so that every backend rotates them in this order."""
        return torch.tensor([[0, 0, 1, 2, 5, 6], [1, 2, 3, 4, 7, 7]], device=self.device)

    def pair_products(self) -> Variant:
        return *(self._tensor(PLAIN, 1, 15, 75) for _ in range(2)), *self._pairs()

    def rotate_pairs(self) -> Variant:
        return self._tensor(PLAIN, 1, 15, 35), *self._pairs(), self._numbers(SINGLE, 6)

    def random_bits(self) -> Variant:
        return KEY, 300, self._numbers(SINGLE, 1)

    def random_orders(self) -> Variant:
        like = self._numbers(SINGLE, 1)
        return [KEY, 7], COUNT, 70, like, like.new_full((), 3.0)

    def water_level(self, scores: torch.dtype = SINGLE) -> Variant:
        return self._numbers(scores, COUNT, 300) ** 8, 40, 0.01

    def draw_independently(self, *types: torch.dtype) -> Variant:
        scores, level, floor = types or (SINGLE, DOUBLE, DOUBLE)
        limits = self._numbers(level, COUNT) * 3, self._numbers(floor, COUNT) / 5
        return self._numbers(scores, COUNT, 300), *limits, KEY


def _outcome(backend: Any, name: str, variant: Variant, scratch: _Scratch) -> list[Tensor]:
    result = getattr(backend, name)(*getattr(scratch, name)(*variant))
    if name == "adopt":
        # The protocol only defines whether any flag of a matrix is set.
        result = result.any(1)
    results = () if result is None else result if isinstance(result, tuple) else (result,)
    found = (each.read() if isinstance(each, Matrices) else each for each in results)
    return [each.cpu() for each in (*found, *scratch.made)]


def difference(backend: Any, name: str, variant: Variant, device: torch.device) -> float:
    """How far the kernel is from its twin, as a multiple of the tolerance. May raise anything."""
    ours = _outcome(backend, name, variant, scratch := _Scratch(device))
    worst = 0.0
    for one, twin in zip(ours, _outcome(reference, name, variant, _Scratch(device)), strict=True):
        if one.shape != twin.shape or not (twin.is_floating_point() or one.equal(twin)):
            return math.inf
        share = (one.double() - twin.double()).abs().max() / twin.double().abs().max()
        worst = max(worst, float(share.nan_to_num(math.inf)) / scratch.tolerance)
    return worst


def fault(backend: Any, name: str, variant: Variant, device: torch.device) -> str | None:
    """What is wrong with this variant of the kernel on this device, if anything."""
    try:
        found = difference(backend, name, variant, device)
    except torch.OutOfMemoryError:
        raise
    except Exception as error:
        return described(error)
    return None if found <= 1 else f"it differs from its twin by {found:.3g} times the tolerance"


def described(error: Exception) -> str:
    """The error, in one line. That is usually the last, where a compiler states the cause."""
    lines = str(error).strip().splitlines() or [""]
    return f"{type(error).__name__}: {lines[0 if 'CUDA' in lines[0] else -1].strip()[:200]}"

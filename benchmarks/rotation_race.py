"""Learning one rotation to a given rounding error, against the dense steps of two papers."""

import math
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import torch
from torch import Tensor, nn

import geobis
from benchmarks.page import figure, publish, table
from benchmarks.racing import RACE_SEEDS, Run, Side, race
from benchmarks.rotations import BITS, SMOLLM2, model_and_text
from geobis.recipes.rotating.objectives import ROWS, Directions, Draws
from geobis.recipes.rotating.rounding import Format

FORM, MOMENTUM, HELD_OUT = Format(BITS), 0.9, 1024


class CayleySGD(torch.optim.Optimizer):
    """As in "Efficient Riemannian Optimization on the Stiefel Manifold via the Cayley Transform".

    It has that paper's momentum and two iterations, and no product that a square matrix can spare.
    """

    def __init__(self, params: list[Tensor], lr: float) -> None:
        super().__init__(params, {"lr": lr})

    @torch.no_grad()
    def step(self) -> None:
        (group,) = self.param_groups
        (point,) = group["params"]
        momentum = MOMENTUM * self.state[point].get("momentum", 0) - point.grad
        generator = momentum @ point.T / 2
        generator = generator - generator.T
        self.state[point]["momentum"] = momentum = generator @ point
        moved = point + group["lr"] * momentum
        for _ in range(2):
            moved = torch.addmm(point, generator, point + moved, alpha=group["lr"] / 2)
        point.copy_(moved)


def _orthogonal_factor(matrix: Tensor) -> Tensor:
    orthogonal, triangle = torch.linalg.qr(matrix)
    return orthogonal * triangle.diagonal().sign()


#: Each side's optimizer, the rotation that its parameter stands for, and a guess at its rate.
SIDES: dict[str, tuple[Callable, Callable[[Tensor], Tensor], float]] = {
    "geobis.Muon": (partial(geobis.Muon, momentum=MOMENTUM), torch.Tensor.contiguous, 0.1),
    "geobis.Adam": (geobis.Adam, torch.Tensor.contiguous, 0.001),
    "Cayley SGD": (CayleySGD, torch.Tensor.contiguous, 0.125),
    "QR, with Adam": (partial(torch.optim.Adam, fused=True), _orthogonal_factor, 0.0005),
}


def _error(rows: Tensor) -> float:
    return (FORM.rounded(rows) - rows).square().mean().item()


def _run(rows: Tensor, share: float, name: str, lr: float, seed: int, most_steps: int) -> Run:
    """Until the held-out rounding error is this share of the Hadamard start's."""
    (build, rotation_of, _), test = SIDES[name], rows[:HELD_OUT]
    inputs = Directions(rows[HELD_OUT:], Draws(seed))
    parameter = nn.Parameter(geobis.hadamard(rows.shape[1], seed))
    optimizer, seconds, first = build([parameter], lr=lr), 0.0, _error(test @ parameter.detach())
    for step in range(most_steps + 1):
        begin = time.perf_counter()
        rotation = rotation_of(parameter)
        seconds += time.perf_counter() - begin
        # A matrix that has shrunk would round more finely.
        turned = nn.functional.rms_norm(test @ rotation.detach(), test.shape[1:])
        if not (left := _error(turned) / first) < 1.5:
            break
        if left <= share:
            return Run(step, seconds, geobis.constraint_error(rotation.detach()))
        begin = time.perf_counter()
        optimizer.zero_grad()
        (FORM.noise(inputs.draw(4 * ROWS) @ rotation).mean() / first).backward()
        optimizer.step()
        seconds += time.perf_counter() - begin
    return Run(math.inf, math.inf)


@torch.no_grad()
def real_rows(data_dir: Path | None) -> Tensor:
    """The stream before each of SmolLM2's blocks, for 4096 tokens."""
    model, calibration, _ = model_and_text(SMOLLM2, data_dir)
    windows = calibration[:: len(calibration) // 16][:16]
    states = torch.stack(model.model(windows, output_hidden_states=True).hidden_states[:-1], 2)
    # The rows that are held out come from windows of their own.
    test, rest = (part.flatten(0, 2) for part in (states[:4], states[4:]))
    return torch.cat([test[:: len(test) // HELD_OUT][:HELD_OUT], rest])


def synthetic_rows(width: int) -> Tensor:
    """Directions of falling strength, as in a real stream, and a few channels of outliers."""
    noise = partial(torch.randn, generator=torch.Generator().manual_seed(0))
    rows = noise(16384, width) / 4
    rows[:, ::256] *= 20
    return rows + noise(16384, 64) / torch.arange(1, 65) @ noise(64, width)


def main(data_dir: Path | None) -> None:
    lines = []
    for problem, make, share, most_steps, seeds in (
        ("SmolLM2, d = 576", partial(real_rows, data_dir), 0.65, 400, RACE_SEEDS),
        ("Synthetic, d = 4096", partial(synthetic_rows, 4096), 0.7, 40, RACE_SEEDS[:1]),
    ):
        rows = make()
        run = partial(_run, nn.functional.rms_norm(rows, rows.shape[1:]), share)
        sides = [Side(name, partial(run, name), side[2], 1) for name, side in SIDES.items()]
        # Kernels are compiled and loaded off the clock.
        for side in sides[:2]:
            side.run(side.guess, 0, 0)
        standings = race(f"A rotation, {problem}", sides, most_steps, seeds=seeds)
        for name, standing in standings.items():
            steps, middle = ", ".join(str(each.steps) for each in standing.runs), standing.middle
            ratio = figure(middle.seconds / standings["geobis.Muon"].middle.seconds) + "×"
            found = figure(middle.seconds), ratio, f"{middle.error:.0e}"
            lines.append([problem, name, standing.rate, steps, *found])
    header = ["Rows", "Side", "lr", "Steps, by seed", "Seconds", "Over Muon's", "Constraint error"]
    publish("rotation-race", table(header, lines))

"""Rerun benchmarks, and write their tables and plots into docs/performance.md."""

import argparse
from pathlib import Path

from benchmarks import (
    convergence,
    convolutions,
    defaults,
    designs,
    drift,
    finetune,
    finetune_steps,
    manifolds,
    mnist,
    models,
    solvers,
    steps,
    transformer,
)

BENCHMARKS = {
    "mnist": mnist.main,
    "mnist-seeds": mnist.on_more_seeds,
    "steps": steps.main,
    "models": models.main,
    "defaults": defaults.main,
    "convergence": convergence.main,
    "solvers": solvers.main,
    "manifold-steps": manifolds.step_times,
    "manifold-drift": manifolds.drift,
    "drift": drift.main,
    "correction": drift.correction_cost,
    "variance": designs.variance,
    "scaling": designs.scaling,
    "convolution-steps": convolutions.step_times,
    "muon-steps": transformer.step_times,
    "certified": convolutions.certified,
    "transformer": transformer.main,
    "large-transformer": transformer.large,
    "widths": transformer.widths,
    "finetune": finetune.main,
    "finetune-steps": finetune_steps.main,
    "gpu": steps.on_gpu,
}

parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
parser.add_argument(
    "names", nargs="*", help=f"of {', '.join(BENCHMARKS)}; by default those up to muon-steps"
)
parser.add_argument("--data-dir", type=Path, help="a folder with the data sets")
arguments = parser.parse_args()
if unknown := set(arguments.names) - set(BENCHMARKS):
    parser.error(f"unknown benchmarks {sorted(unknown)}; choose from {list(BENCHMARKS)}")
for name in arguments.names or list(BENCHMARKS)[:-7]:
    BENCHMARKS[name](arguments.data_dir)

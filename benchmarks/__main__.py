"""Rerun benchmarks, and write their tables and plots into the manual."""

import argparse
from functools import partial
from pathlib import Path

from benchmarks import (
    convergence,
    convolutions,
    covariances,
    defaults,
    designs,
    drift,
    finetune,
    finetune_steps,
    manifolds,
    mnist,
    models,
    records,
    recurrence,
    rotation_race,
    rotations,
    scores,
    solvers,
    steps,
    wordnet,
)
from benchmarks.muon import race, sharded
from benchmarks.muon import steps as muon_steps
from benchmarks.suite import race as suite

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
    "recurrence": recurrence.main,
    "muon-steps": muon_steps.main,
    "sharded": sharded.main,
}
# These need a data set, a model or a GPU.
BY_NAME = {
    "certified": convolutions.certified,
    "muon-race": race.main,
    "suite": suite.main,
    "finetune": finetune.main,
    "finetune-rates": finetune.rates,
    "finetune-steps": finetune_steps.main,
    "records": records.main,
    "scores": scores.main,
    "wordnet": wordnet.main,
    "covariances": covariances.main,
    "rotated-smollm2": partial(rotations.main, "rotated-smollm2", rotations.SMOLLM2),
    "rotated-pythia": partial(rotations.main, "rotated-pythia", rotations.PYTHIA),
    "rotation-race": rotation_race.main,
    "gpu": steps.on_gpu,
}

parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
parser.add_argument(
    "names", nargs="*", help=f"by default {', '.join(BENCHMARKS)}; also {', '.join(BY_NAME)}"
)
parser.add_argument("--data-dir", type=Path, help="a folder with the data sets")
arguments = parser.parse_args()
known = BENCHMARKS | BY_NAME
if unknown := set(arguments.names) - set(known):
    parser.error(f"unknown benchmarks {sorted(unknown)}; choose from {list(known)}")
for name in arguments.names or BENCHMARKS:
    known[name](arguments.data_dir)

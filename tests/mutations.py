"""Break one formula at a time in a copy of the source, and check that the tests notice.

Run it by `make mutations`.
"""

import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).parents[1]
FORMULAS, NORMALS = "tests/optim/rules/test_formulas.py", "tests/manifolds/test_normal_parts.py"
CPU, GPU = "tests/kernels/test_cpu.py", "tests/kernels/test_gpu.py"
MUON, SCALES = "tests/optim/rules/test_muon.py", "tests/optim/sampled/test_scales.py"
LENDING, CACHE = "tests/kernels/test_lending.py", "tests/optim/test_cache.py"
FIXED_NORM, RESTING = "tests/optim/tiled/test_fixed_norm.py", "tests/optim/rules/test_resting.py"
RECURRENCE = "tests/nn/test_recurrence.py"
# A file, what it says, a slightly wrong version, and the tests that must fail.
MUTATIONS = [
    (
        "optim/rules/adam.py",
        "(1 - self.second_decay) ** 0.5",
        "(1.00001 - self.second_decay) ** 0.5",
        FORMULAS,
    ),
    ("kernels/cpu/recurrence.py", "-passed if state < 0 else passed", "passed", RECURRENCE),
    ("optim/rules/adam.py", "PACE_FACTOR = 0.4", "PACE_FACTOR = 0.41", FORMULAS),
    ("optim/rules/adam.py", "NOISELESS_FALL = 10.0", "NOISELESS_FALL = 10.1", FORMULAS),
    ("optim/rules/sgd.py", "Mix(self.decay**2,", "Mix(self.decay,", FORMULAS),
    ("optim/rules/adam.py", "GAIN_SHARE = 0.25", "GAIN_SHARE = 0.251", SCALES),
    ("kernels/signs.py", "factor @ gram @ factor", "factor @ gram @ factor * 1.001", MUON),
    ("kernels/cpu/signs.py", "bound**-0.5", "1.001 * bound**-0.5", FORMULAS),
    ("kernels/gpu/squares.py", "identity / tl.sqrt(", "1.001 * identity / tl.sqrt(", GPU),
    ("updates/whitening.py", "CORRECTION = 0.4", "CORRECTION = 0.401", FIXED_NORM),
    ("updates/muon.py", "direction.masked_fill_(idle, 0)", "pass", FIXED_NORM),
    ("updates/muon.py", "LEAD = 2.0", "LEAD = 2.001", FIXED_NORM),
    ("manifolds/base.py", "> rounding**2 * whole_squares", "> 0 * whole_squares", RESTING),
    ("optim/sampled/bucket.py", "carried.append(self.gradient)", "pass", NORMALS),
    ("manifolds/orthogonal.py", ", out=vectors)", ")", NORMALS),
    ("blocks/givens.py", "0 if direction.signed else 2", "0 if direction.signed else 1", SCALES),
    ("optim/fingerprint.py", ", tensor.data_ptr()", "", CACHE),
    ("optim/fingerprint.py", "tensor.shape, tensor.stride(), ", "tensor.shape, ", CACHE),
    ("blocks/givens.py", "(self.points, *self.direction.carried)", "(self.points,)", NORMALS),
    ("kernels/reference.py", "(step.points, *step.direction.carried)", "(step.points,)", FORMULAS),
    ("kernels/reference.py", "- point @ sums[:, 1]", "- 0.999 * point @ sums[:, 1]", FORMULAS),
    ("kernels/cpu/cells.py", "range(2, len(addresses))", "range(2, 3)", FORMULAS),
    ("kernels/cpu/cayley.py", "hypot(own, scales[j])", "hypot(own, 1.001 * scales[j])", FORMULAS),
    ("kernels/cpu/mixing.py", "weights[3])", "1.001 * weights[3])", FORMULAS),
    ("kernels/cpu/probes.py", "lower_squares / probe", "1.001 * lower_squares / probe", FORMULAS),
    ("kernels/cpu/givens.py", "hypot(own_norm, norms[j])", "hypot(own_norm, own_norm)", CPU),
    ("kernels/cpu/tables.py", "1 + half * grown", "1 + 1.001 * half * grown", CPU),
    ("kernels/cpu/bands.py", "range(1, spans)", "range(2, spans)", CPU),
    ("kernels/cpu/probes.py", "probes, -1.0, dots)", "probes, -1.001, dots)", CPU),
    ("kernels/lending.py", "others * rows * rows /", "others * rows * (rows - 1) /", LENDING),
    ("kernels/gpu/probes.py", "squares / number", "1.001 * squares / number", GPU),
    (
        "kernels/gpu/cells.py",
        "*(direction.carried if direction else ())",
        "*filter(None, [direction and direction.momentum])",
        GPU,
    ),
    ("kernels/gpu/squares.py", "+ squares[None, :]", "+ 1.001 * squares[None, :]", GPU),
    ("kernels/gpu/cells.py", "own(mixed[3], matrix)", "1.001 * own(mixed[3], matrix)", GPU),
    ("kernels/gpu/givens.py", "(own + other) / divisors", "(own + own) / divisors", GPU),
]


def is_caught(file, right, wrong, tests):
    with tempfile.TemporaryDirectory() as folder:
        path = shutil.copytree(ROOT / "src" / "geobis", Path(folder, "geobis")) / file
        path.write_text(path.read_text("utf-8").replace(right, wrong), "utf-8")
        environment = {**os.environ, "PYTHONPATH": folder, "TRITON_INTERPRET": "1"}
        command = [sys.executable, "-m", "pytest", "--exitfirst", tests]
        result = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)
    # A wrong value must be the cause, and not a mutant that cannot run.
    return result.returncode == 1 and "AssertionError" in result.stdout


if __name__ == "__main__":
    survivors = 0
    for mutation in MUTATIONS:
        survivors += not (caught := is_caught(*mutation))
        print("caught  " if caught else "SURVIVED", *mutation[:2], flush=True)
    sys.exit(survivors)

"""A robot's poses from noisy relative ones, by LBFGS with a sparse preconditioner.

The cost is that of "SE-Sync": Σ κ‖Rⱼ − RᵢR̃‖² + τ‖tⱼ − tᵢ − Rᵢt̃‖². Give it a 3-D file in g2o's
format, or nothing for a made-up walk.
"""

import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from scipy import sparse
from scipy.sparse.linalg import splu
from scipy.spatial.transform import Rotation

import geobis


class Graph(NamedTuple):
    """For each edge: its two poses, what was measured, and the weights τ and κ."""

    ends: np.ndarray
    shifts: np.ndarray
    turns: np.ndarray
    weights: np.ndarray


def read_graph(path: Path) -> Graph:
    lines = map(str.split, path.read_text("utf-8-sig").splitlines())
    edges = np.array([line[1:] for line in lines if line[:1] == ["EDGE_SE3:QUAT"]], float)
    if edges.shape[1:] != (30,):
        raise SystemExit(f"{path} has no EDGE_SE3:QUAT lines of 30 numbers.")
    information = np.zeros((len(edges), 6, 6))
    information[:, *np.triu_indices(6)] = edges[:, 9:]
    information += np.triu(information, 1).mT
    spreads = [np.linalg.inv(information[:, k : k + 3, k : k + 3]).trace(0, 1, 2) for k in (0, 3)]
    ends = np.unique(edges[:, :2], return_inverse=True)[1].reshape(-1, 2)
    turns = Rotation.from_quat(edges[:, 5:9]).as_matrix()
    return Graph(ends, edges[:, 2:5], turns, np.array([3, 1.5]) / np.transpose(spreads))


def random_walk(count: int) -> Graph:
    noise = np.random.default_rng(0).normal
    poses, places = Rotation.random(count, 0), noise(size=(count, 3)).cumsum(0)
    ends = np.array([(i, i + gap) for gap in (1, 10) for i in range(count - gap)])
    back, errors = poses[ends[:, 0]].inv(), noise(0, 0.05, (2, len(ends), 3))
    turns = back * poses[ends[:, 1]] * Rotation.from_rotvec(errors[0])
    shifts = back.apply(places[ends[:, 1]] - places[ends[:, 0]]) + errors[1]
    return Graph(ends, shifts, turns.as_matrix(), np.ones((len(ends), 2)))


def quadratic_form(graph: Graph) -> sparse.csc_array:
    """M, for the cost tr(XᵀMX). Each pose gives X four rows: tᵀ, and then Rᵀ."""
    steps = np.zeros((len(graph.ends), 4, 4))
    steps[:, 0, 0], steps[:, 0, 1:], steps[:, 1:, 1:] = 1, graph.shifts, graph.turns.mT
    roots, count = np.sqrt(graph.weights[:, [0, 1, 1, 1], None]), len(steps)
    blocks = np.stack([-roots * steps, roots * np.eye(4)], 1).reshape(-1, 4, 4)
    residuals = sparse.bsr_array((blocks, graph.ends.flatten(), 2 * np.arange(count + 1))).tocsc()
    residuals.eliminate_zeros()
    return (residuals.T @ residuals).tocsc()


def factorised(matrix: Any) -> Callable[[np.ndarray], np.ndarray]:
    options = {"diag_pivot_thresh": 0, "options": {"SymmetricMode": True}}
    return splu(sparse.csc_array(matrix), "MMD_AT_PLUS_A", **options).solve


def chordal_start(graph: Graph, form: sparse.csc_array) -> torch.Tensor:
    """The rotations by least squares with no constraint, projected; then the best places."""
    poses, turning = np.zeros((form.shape[0], 3)), np.arange(form.shape[0]) % 4 > 0
    poses[1:4] = np.eye(3)

    def fit(form: sparse.csc_array, free: np.ndarray) -> None:
        free[:4] = False
        poses[free] -= factorised(form[free][:, free])((form @ poses)[free])

    fit(quadratic_form(graph._replace(weights=graph.weights * [0, 1])), turning.copy())
    start = torch.from_numpy(poses).view(-1, 4, 3)
    geobis.project_(start[:, 1:], "rotation", (-1, 3, 3))
    fit(form, ~turning)
    return start


def gauss_newton(form: sparse.csc_array, start: torch.Tensor) -> Callable[..., list[torch.Tensor]]:
    """The inverse of M on the start's tangents: three shifts and three turns for each pose."""
    basis, axes = np.zeros((len(start), 4, 3, 6)), np.cross(np.eye(3)[:, None], np.eye(3))
    basis[:, 0, :, :3] = np.eye(3)
    basis[:, 1:, :, 3:] = np.einsum("kab,nbc->nack", axes, start[:, 1:].numpy())
    order = np.arange(len(start) + 1)
    tangents = sparse.bsr_array((basis.reshape(-1, 12, 6), order[:-1], order)).tocsr()
    hessian = tangents.T @ sparse.kron(form, sparse.eye_array(3)) @ tangents
    # Moving all the poses together costs nothing, so the matrix is singular without this.
    inverse = factorised(hessian + 1e-10 * sparse.diags_array(hessian.diagonal()))

    def preconditioner(parts: list[torch.Tensor]) -> list[torch.Tensor]:
        found = tangents @ inverse(tangents.T @ torch.cat(parts, 1).flatten().numpy())
        return list(torch.from_numpy(found).view(-1, 4, 3).split([1, 3], 1))

    return preconditioner


def solve(graph: Graph, preconditioned: bool = True) -> dict[str, float]:
    form = quadratic_form(graph)
    start = chordal_start(graph, form)
    places, turns = (torch.nn.Parameter(part.contiguous()) for part in start.split([1, 3], 1))
    optimizer = geobis.LBFGS(
        [
            {"params": [places], "manifold": "euclidean"},
            {"params": [turns], "manifold": "rotation", "shape": (-1, 3, 3)},
        ],
        tolerance_change=1e-8,
        preconditioner=gauss_newton(form, start) if preconditioned else None,
    )

    def closure() -> torch.Tensor:
        poses = torch.cat([places, turns], 1)
        slopes = torch.from_numpy(2 * form @ poses.detach().view(-1, 3).numpy()).view_as(poses)
        poses.backward(slopes)
        return (slopes * poses.detach()).sum() / 2

    before = float(optimizer.step(closure))
    return {
        "start": before,
        "end": optimizer.result.loss,
        "evaluations": optimizer.result.evaluations,
    }


def main(path: Path | None = None) -> dict[str, float]:
    return solve(random_walk(500) if path is None else read_graph(path))


if __name__ == "__main__":
    print(main(*map(Path, sys.argv[1:2])))

"""Freeing weights of the rounding errors that their steps add up."""

from collections.abc import Sequence

import torch
from torch import Tensor

from geobis.geometry.base import Geometry
from geobis.kernels.matrices import Matrices
from geobis.kernels.operands import gated


def correct_members(
    geometry: Geometry, points: Matrices, due: Sequence[bool], healthy: Tensor | None
) -> None:
    """Correct the matrices of those members of a lot that are `due`."""
    if not any(due):
        return
    points = points if all(due) else points.of_members(due)
    if points.radii is not None:
        points.scale(1 / points.radii, healthy)
    points.correct(geometry.correct, healthy)
    if points.radii is not None:
        points.scale(points.radii, healthy)


def correct_in_turn(
    geometry: Geometry, points: Matrices, step: Tensor, interval: int, healthy: Tensor | None
) -> None:
    """A CUDA graph cannot branch. So each replay corrects a few columns, and `interval` all."""
    width, stack = -(-points.columns // interval), points.read()
    columns = (step.long() * width + torch.arange(width, device=stack.device)) % points.columns
    excess = geometry.drift_of(stack, columns, points.radii)
    stack.index_add_(2, columns, gated(healthy, excess, 0.0), alpha=-1)
    points.write(stack)

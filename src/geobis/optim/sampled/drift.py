"""Freeing weights of the rounding errors that their steps add up."""

import math

import torch
from torch import Tensor

from geobis.kernels.operands import gated
from geobis.optim.sampled.bucket import Bucket


def correct_drift(bucket: Bucket) -> None:
    """Correct those of the bucket's points for which that is due."""
    interval = bucket.plan.correction_interval
    if not interval:
        return
    if isinstance(bucket.step, Tensor):
        _correct_some_columns(bucket, interval)
        return
    due = [count % interval == 0 for count in bucket.counts]
    if not any(due):
        return
    points = bucket.points if all(due) else bucket.points.of_weights(due)
    healthy = bucket.inputs.healthy
    if points.radii is not None:
        points.scale(1 / points.radii, healthy)
    points.correct(bucket.manifold.correct, healthy)
    if points.radii is not None:
        points.scale(points.radii, healthy)


def _correct_some_columns(bucket: Bucket, interval: int) -> None:
    """A CUDA graph cannot branch. So each replay corrects a few columns, and an interval all."""
    points = bucket.points
    stack = points.read()
    width = math.ceil(points.columns / interval)
    offsets = torch.arange(width, device=stack.device)
    columns = (bucket.step.long() * width + offsets) % points.columns
    excess = bucket.manifold.drift_of(stack, columns, points.radii)
    stack.index_add_(2, columns, gated(bucket.inputs.healthy, excess, 0.0), alpha=-1)
    points.write(stack)

"""All the parameters as one point of a product manifold, whose tangents are flat real vectors."""

from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any, NamedTuple

import torch
from torch import Tensor

from geobis.geometry.base import Frame, Geometry
from geobis.geometry.layout import Layout
from geobis.kernels.matrices import Matrices
from geobis.optim.binding.options import constraint_of

# In rounding units. A float32 result that was cast to float64 is further off its manifold.
FAR_OFF = 1e4
#: For each piece: its coordinates, and then its gain's if it has one.
Parts = list[list[Tensor]]


class _Free(Frame):
    def __init__(self, point: Tensor) -> None:
        self.point = point

    def coordinates(self, gradient: Tensor) -> Tensor:
        # A closure may reuse its gradient's memory.
        return gradient.clone()

    def descend(self, tangent: Tensor, step_sizes: float | Tensor) -> Tensor:
        return self.point - step_sizes * tangent


class Piece(NamedTuple):
    """Some matrices of a parameter, as `radii` times the point of a frame."""

    parameter: Tensor
    layout: Layout
    #: None for a free parameter.
    geometry: Geometry | None
    frame: Frame
    radii: Tensor | float = 1.0
    gain: bool = False

    def coordinates(self) -> list[Tensor]:
        """Of the parameter's gradient: along the manifold, and along the gain if there is one."""
        gradient, point = self.parameter.grad, self.frame.point
        slope = (
            torch.zeros_like(point) if gradient is None else self.layout.read(gradient.to_dense())
        )
        if not self.gain:
            return [self.frame.coordinates(slope.to(point.dtype))]
        # By the point and the radius's logarithm, in which a shrinking weight stays smooth.
        slope, axes = slope * self.radii, 2 if self.geometry and self.geometry.rowwise else (1, 2)
        along = (slope * point.conj()).real.sum(axes, keepdim=True)
        return [self.frame.coordinates(slope), along / self._norms()]

    def _norms(self) -> Tensor:
        assert self.geometry is not None
        points = Matrices.of(self.frame.point)
        norms = self.geometry.products(points, points).sqrt_()[..., None]
        return norms.masked_fill_(norms == 0, 1).to(self.frame.point.dtype.to_real())

    def descended(self, parts: list[Tensor], step_size: float) -> "Piece":
        """The piece along −step_size times the tangent with these coordinates."""
        radii = self.radii
        point = self.frame.descend(parts[0], step_size if self.gain else step_size / radii)
        if self.gain:
            radii = radii * (-step_size * parts[1] / self._norms()).exp()
        frame = self.geometry.frame(point.contiguous()) if self.geometry else _Free(point)
        return self._replace(frame=frame, radii=radii)


def pieces_of(parameter: Tensor, group: Mapping[str, Any]) -> list[Piece]:
    """The parameter in memory of its own, once it is on its manifold to its own precision."""
    if group["manifold"] == "euclidean":
        flat = Layout(1, 1, parameter.numel())
        return [Piece(parameter, flat, None, _Free(flat.read(parameter).clone()))]
    geometry, layouts, radius = constraint = constraint_of(parameter, group)
    # A start that is well off its manifold could have a lower loss than any point on it.
    if constraint.violation(parameter) > FAR_OFF * torch.finfo(parameter.dtype).eps:
        constraint.project_(parameter, padded=True)
    pieces = []
    for layout in layouts:
        weights = layout.read(parameter)
        radii = radius or geometry.radii(Matrices.of(weights))[..., None]
        frame = geometry.frame(weights / radii)
        pieces.append(Piece(parameter, layout, geometry, frame, radii, bool(group.get("gain"))))
    return pieces


class Position:
    """A point, and the gradient there, which must be the parameters' present one."""

    def __init__(self, pieces: Sequence[Piece], loss: float) -> None:
        self.pieces, self.loss = pieces, loss
        self._parts = [piece.coordinates() for piece in pieces]
        self.gradient = _flat(self._parts)

    @cached_property
    def peak(self) -> float:
        """The gradient's largest coordinate."""
        return float(self.gradient.abs().max())

    def tangent(self, vector: Tensor) -> tuple[Tensor, Parts]:
        """The part of a vector from other points that is tangent here: flat, and by pieces."""
        sizes = [_real(part).numel() for parts in self._parts for part in parts]
        runs, tangent = iter(vector.split_with_sizes(sizes)), []
        for piece, likes in zip(self.pieces, self._parts, strict=True):
            own, *gain = (_shaped(next(runs), like) for like in likes)
            tangent.append([piece.frame.tangent(own), *gain])
        return _flat(tangent), tangent

    def descended(self, tangent: Parts, step_size: float) -> list[Piece]:
        """The point along −step_size·tangent."""
        split = zip(self.pieces, tangent, strict=True)
        return [piece.descended(parts, step_size) for piece, parts in split]


def write(pieces: Sequence[Piece]) -> None:
    """Give the parameters these values."""
    for piece in pieces:
        piece.layout.write(piece.parameter, piece.frame.point * piece.radii)
    torch.autograd.graph.increment_version([piece.parameter for piece in pieces])


def _real(tensor: Tensor) -> Tensor:
    return torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor


def _flat(pieces: Parts) -> Tensor:
    first, *others = (_real(part).flatten() for parts in pieces for part in parts)
    return torch.cat([first, *(run.to(first.device) for run in others)]) if others else first


def _shaped(run: Tensor, like: Tensor) -> Tensor:
    run = run.to(like.device, like.dtype.to_real())
    return (torch.complex(run[::2], run[1::2]) if like.is_complex() else run).view_as(like)

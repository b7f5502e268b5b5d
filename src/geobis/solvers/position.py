"""All the parameters as one point of a product manifold, whose tangents are flat real vectors."""

from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from typing import Any, NamedTuple

import torch
from torch import Tensor

from geobis.geometry.base import Frame, Geometry
from geobis.geometry.layout import Layout
from geobis.kernels.matrices import Matrices, is_plain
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
        return (tangent * -step_sizes).add_(self.point)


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
        if gradient is None:
            slope = torch.zeros_like(point)
        elif is_plain(gradient, point.dtype) and not (self.layout.transposed or self.layout.part):
            slope = gradient.view_as(point)
        else:
            slope = self.layout.read(gradient.to_dense()).to(point.dtype)
        if not self.gain:
            return [self.frame.coordinates(slope)]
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
        return Piece(self.parameter, self.layout, self.geometry, frame, radii, self.gain)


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


class Chart:
    """Between the pieces' coordinates and one flat real vector."""

    def __init__(self, pieces: Sequence[Piece]) -> None:
        parts = [piece.coordinates() for piece in pieces]
        self._forms = [[(each.shape, each.dtype, each.device) for each in own] for own in parts]
        self._sizes = [_real(each).numel() for own in parts for each in own]
        #: One real tensor needs no more than a view.
        self._whole = len(self._sizes) == 1 and not parts[0][0].is_complex()

    def flat(self, pieces: Parts) -> Tensor:
        if self._whole:
            return pieces[0][0].flatten()
        first, *others = (_real(part).flatten() for parts in pieces for part in parts)
        return torch.cat([first, *(run.to(first.device) for run in others)])

    def parts(self, vector: Tensor) -> Parts:
        if self._whole:
            return [[vector.view(self._forms[0][0][0])]]
        runs = iter(vector.split_with_sizes(self._sizes))
        return [[_shaped(next(runs), *form) for form in own] for own in self._forms]


class Position:
    """A point, and the gradient there, which must be the parameters' present one."""

    def __init__(self, pieces: Sequence[Piece], chart: Chart, loss: float) -> None:
        self.pieces, self.chart, self.loss = pieces, chart, loss
        self.gradient = chart.flat([piece.coordinates() for piece in pieces])

    @cached_property
    def peak(self) -> float:
        """The gradient's largest coordinate."""
        least, most = self.gradient.aminmax()
        return max(-float(least), float(most))

    def tangent(self, vector: Tensor) -> Tensor:
        """The part of a vector from other points that is tangent here."""
        split = zip(self.pieces, self.chart.parts(vector), strict=True)
        return self.chart.flat([[piece.frame.tangent(own), *gain] for piece, (own, *gain) in split])

    def descended(self, tangent: Tensor, step_size: float) -> list[Piece]:
        """The point along −step_size·tangent."""
        split = zip(self.pieces, self.chart.parts(tangent), strict=True)
        return [piece.descended(parts, step_size) for piece, parts in split]

    def preconditioned(self, function: Callable[[list[Tensor]], Any], vector: Tensor) -> Tensor:
        """A user's map of tensors like the parameters, between two projections."""
        given = {piece.parameter: torch.empty_like(piece.parameter) for piece in self.pieces}
        for piece, (own,) in zip(self.pieces, self.chart.parts(self.tangent(vector)), strict=True):
            piece.layout.write(given[piece.parameter], own)
        found = function(list(given.values()))
        found = [found] if isinstance(found, Tensor) else list(found or ())
        shapes = [tuple(each.shape) for each in given]
        if [tuple(each.shape) if isinstance(each, Tensor) else None for each in found] != shapes:
            raise ValueError(f"preconditioner must return a list of tensors of shapes {shapes}.")
        results = {key: each.to(key) for key, each in zip(given, found, strict=True)}
        flat = self.chart.flat(
            [[each.layout.read(results[each.parameter])] for each in self.pieces]
        )
        if not float((flat := self.tangent(flat)).dot(vector)) > 0 and self.tangent(vector).any():
            raise ValueError(
                "preconditioner is not positive definite, or gave a NaN. It must approximate the "
                "inverse of the Hessian, and not its negative."
            )
        return flat


def write(pieces: Sequence[Piece]) -> None:
    """Give the parameters these values."""
    for parameter, layout, _, frame, radii, _ in pieces:
        point = frame.point if isinstance(radii, float) and radii == 1 else frame.point * radii
        if layout.transposed or layout.part:
            layout.write(parameter, point)
            torch.autograd.graph.increment_version(parameter)
        else:
            parameter.copy_(point.view_as(parameter))


def _real(tensor: Tensor) -> Tensor:
    return torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor


def _shaped(run: Tensor, shape: torch.Size, dtype: torch.dtype, device: torch.device) -> Tensor:
    run = run.to(device, dtype.to_real())
    return (torch.complex(run[::2], run[1::2]) if dtype.is_complex else run).view(shape)

"""All the parameters as one point of a product manifold, whose tangents are flat real vectors."""

from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from typing import Any, NamedTuple

import torch
from torch import Tensor

from geobis.kernels.matrices import Matrices, is_plain
from geobis.layout import Layout
from geobis.manifolds.base import Frame, Manifold
from geobis.optim.options import constraint_of

# In rounding units. A float32 result that was cast to float64 is further off its manifold.
FAR_OFF = 1e4
#: For each piece: its coordinates, and then its gain's if it has one.
Parts = list[list[Tensor]]


class Piece(NamedTuple):
    """Some matrices of a parameter, as `radii` times `point`."""

    parameter: Tensor
    layout: Layout
    point: Tensor
    #: These two are None for a free parameter.
    manifold: Manifold | None = None
    frame: Frame = None
    radii: Tensor | float = 1.0
    gain: bool = False

    def coordinates(self) -> list[Tensor]:
        """Of the parameter's gradient: along the manifold, and along the gain if there is one."""
        slope = self.gradient()
        if self.manifold is None:
            # A closure may reuse its gradient's memory.
            return [slope.clone()]
        if not self.gain:
            return [self.manifold.coordinates(self.frame, slope)]
        # The variables are the point and the log-radius, in which a shrinking weight stays smooth.
        slope = slope * self.radii
        axes = 2 if self.manifold.rowwise else (1, 2)
        along = (slope * self.point.conj()).real.sum(axes, keepdim=True)
        return [self.manifold.coordinates(self.frame, slope), along / self._norms()]

    def gradient(self) -> Tensor:
        """Its part of the parameter's present gradient, which may be a view."""
        gradient = self.parameter.grad
        if gradient is None:
            return torch.zeros_like(self.point)
        is_stored_alike = not (self.layout.transposed or self.layout.part)
        if is_stored_alike and is_plain(gradient, self.point.dtype):
            return gradient.view_as(self.point)
        return self.layout.read(gradient.to_dense()).to(self.point.dtype)

    def _norms(self) -> Tensor:
        assert self.manifold is not None
        points = Matrices.of(self.point)
        norms = self.manifold.products(points, points).sqrt_()[..., None]
        return norms.masked_fill_(norms == 0, 1).to(self.point.dtype.to_real())

    def tangent(self, parts: list[Tensor]) -> list[Tensor]:
        """The part that is tangent here, of coordinates from other points."""
        if self.manifold is None:
            return parts
        return [self.manifold.tangent(self.frame, parts[0]), *parts[1:]]

    def towards(self, target: Tensor, share: float) -> "Piece":
        """The piece at this share of the straight line to other points of a convex manifold."""
        assert self.manifold is not None
        point = self.point.lerp(target, share)
        return self._replace(point=point, frame=self.manifold.frame(point))

    def descended(self, parts: list[Tensor], step_size: float) -> "Piece":
        """The piece along −step_size times the tangent with these coordinates."""
        if self.manifold is None:
            return self._replace(point=(parts[0] * -step_size).add_(self.point))
        radii = self.radii
        step_sizes = step_size if self.gain else step_size / radii
        point = self.manifold.descend(self.frame, parts[0], step_sizes).contiguous()
        if self.gain:
            radii = radii * (-step_size * parts[1] / self._norms()).exp()
        return self._replace(point=point, frame=self.manifold.frame(point), radii=radii)


def pieces_of(parameter: Tensor, group: Mapping[str, Any]) -> list[Piece]:
    """The parameter in memory of its own, once it is on its manifold to its own precision."""
    if group["manifold"] == "euclidean":
        flat = Layout(1, 1, parameter.numel())
        return [Piece(parameter, flat, flat.read(parameter).clone())]
    constraint = constraint_of(parameter, group)
    manifold = constraint.manifold
    # A start that is well off its manifold could have a lower loss than any point on it.
    if constraint.violation(parameter) > FAR_OFF * torch.finfo(parameter.dtype).eps:
        constraint.project_(parameter, padded=True)
    pieces = []
    for layout in constraint.layouts:
        weights = layout.read(parameter)
        radii = constraint.radius or manifold.radii(Matrices.of(weights))[..., None]
        point = weights / radii
        frame = manifold.frame(point)
        gain = bool(group.get("gain"))
        pieces.append(Piece(parameter, layout, point, manifold, frame, radii, gain))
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
        self.pieces = pieces
        self.chart = chart
        self.loss = loss
        self.gradient = chart.flat([piece.coordinates() for piece in pieces])
        #: By position, the Euclidean gradient at each point of a manifold that has a boundary.
        self.bounded = {
            position: piece.gradient() * piece.radii
            for position, piece in enumerate(pieces)
            if piece.manifold and piece.manifold.has_boundary
        }

    @cached_property
    def peak(self) -> float:
        """The gradient's largest coordinate."""
        least, most = self.gradient.aminmax()
        return max(-float(least), float(most))

    def tangent(self, vector: Tensor) -> Tensor:
        """The part of a vector from other points that is tangent here."""
        split = zip(self.pieces, self.chart.parts(vector), strict=True)
        return self.chart.flat([piece.tangent(parts) for piece, parts in split])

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
    for piece in pieces:
        parameter = piece.parameter
        layout = piece.layout
        point = piece.point
        if isinstance(piece.radii, Tensor) or piece.radii != 1:
            point = point * piece.radii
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

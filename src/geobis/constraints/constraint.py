"""A constraint: the manifold, the matrices and the radius that some options give to one tensor."""

import math
from collections.abc import Mapping
from numbers import Real
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.parameter import is_lazy

from geobis.constraints.views import views_of
from geobis.kernels.matrices import Matrices, is_wrapper
from geobis.kernels.precision import full_precision
from geobis.kernels.reference import CHUNK
from geobis.layout import FLATTENED, Layout, is_flattened
from geobis.manifolds import MANIFOLD_NAMES, build_manifold, manifolds_that_take
from geobis.manifolds.base import Manifold, tolerance_of

# Steps leave a weight far nearer to its manifold than this.
LARGEST_DRIFT = 1e-2
# A quick look at a table takes about this many entries, but sees every row within this many turns.
FEW_ENTRIES = 2**16
LONGEST_ROUND = 64


class Constraint(NamedTuple):
    """Each matrix of each layout is a radius times a point of the manifold."""

    manifold: Manifold
    #: One, unless an uneven `split` cuts the tensor into parts.
    layouts: list[Layout]
    #: None if each point keeps, or learns, a radius of its own.
    radius: float | None

    def _radii(self, matrices: Tensor) -> Tensor | float:
        if self.radius is not None:
            return self.radius
        return self.manifold.radii(Matrices.of(matrices))[..., None]

    @torch.no_grad()
    def project_(self, tensor: Tensor, padded: bool = False) -> None:
        """Move the tensor to the nearest point. If it may be `padded`, a padding row stays zero."""
        with full_precision():
            for layout in self.layouts:
                layout.write(tensor, self._projected(layout.read(tensor), padded))
            torch.autograd.graph.increment_version(tensor)

    def _projected(self, matrices: Tensor, padded: bool) -> Tensor:
        manifold = self.manifold
        # Hyperbolic space alone has a projection that depends on the scale.
        is_curved = "curvature" in manifold.options
        points = manifold.project(matrices / self._radii(matrices) if is_curved else matrices)
        if self.radius != 1:
            points = points * self._radii(matrices)
        if padded and manifold.takes_zero_row:
            points = points.masked_fill(_padding(matrices), 0)
        return points

    @torch.no_grad()
    def violation(self, tensor: Tensor, padded: bool = True) -> float:
        """As `constraint_error`. If the tensor may be `padded`, a padding row does not count."""
        with full_precision():
            errors = [self._error(layout.read(tensor), padded) for layout in self.layouts]
            return float(torch.stack(errors).max())

    def _error(self, matrices: Tensor, padded: bool) -> Tensor:
        manifold = self.manifold
        if self.radius != 1:
            matrices = matrices / self._radii(matrices)
        if not manifold.rowwise:
            return manifold.error(matrices)
        rows = matrices.flatten(0, 1)
        if padded and manifold.takes_zero_row:
            padding = _padding(matrices).flatten()
            rows = rows[~padding] if padding.any() else rows
        chunks = rows.split(max(CHUNK // rows.shape[1], 1))
        return torch.stack([manifold.error(chunk) for chunk in chunks]).max()

    @torch.no_grad()
    def seems_to_hold(self, tensor: Tensor, turn: int) -> bool:
        """A quick look for errors far beyond drift. Of a large table, each turn takes some rows."""
        if self.radius is None and self.manifold.rowwise:
            # Every row is some multiple of a point.
            return True
        errors = []
        for layout in self.layouts:
            if self.manifold.rowwise:
                errors.append(self._error(_some_rows(layout, tensor, turn), padded=True))
                continue
            matrices = layout.read(tensor)
            points = matrices if self.radius == 1 else matrices / self._radii(matrices)
            errors.append(self.manifold.quick_error(points, turn))
        return all(error <= max(LARGEST_DRIFT, tolerance_of(tensor.dtype)) for error in errors)

    def holds(self, tensor: Tensor, padded: bool = True) -> bool:
        """Whether the tensor is as near as a careful construction in its type leaves it."""
        return self.violation(tensor, padded) <= tolerance_of(tensor.dtype)


def _some_rows(layout: Layout, table: Tensor, turn: int) -> Tensor:
    """Evenly spaced rows. The following turns take the others."""
    if table.shape != (layout.rows, layout.columns) or layout.transposed or is_wrapper(table):
        return layout.read(table)
    spacing = min(math.ceil(table.numel() / FEW_ENTRIES), LONGEST_ROUND, math.ceil(len(table) / 2))
    rows = table[turn % spacing :: spacing]
    return layout._replace(rows=len(rows)).read(rows)


def _padding(matrices: Tensor) -> Tensor:
    """Marks a table's row of zeros, if it has only one, as an embedding's padding row is."""
    empty = ~matrices.any(2, keepdim=True)
    return empty & (empty.sum() == 1) & (empty.numel() > 1)


def locate(tensor: Tensor, options: Mapping[str, Any]) -> Constraint:
    """The constraint that these options put on a tensor, or a `ValueError` that says why not."""
    name = options["manifold"]
    if name not in MANIFOLD_NAMES:
        raise ValueError(f"manifold={name!r} is unknown. Use one of {list(MANIFOLD_NAMES)}.")
    _check_storage(tensor)
    manifold = build_manifold(options)
    if tensor.dtype not in manifold.dtypes:
        raise ValueError(
            f"manifold={name!r} does not take {tensor.dtype}. "
            f"Convert the tensor to one of {list(manifold.dtypes)}."
        )
    radius = radius_of(manifold, options)
    layouts = views_of(tensor.shape, options, manifold)
    for layout in layouts:
        if manifold.square and layout.rows != layout.columns:
            raise ValueError(
                f"manifold={name!r} takes square matrices, not {layout.rows}×{layout.columns}. "
                "Give a shape that ends in two equal sizes, or use another manifold."
            )
    return Constraint(manifold, [manifold.sides(layout)[0] for layout in layouts], radius)


def _check_storage(tensor: Tensor) -> None:
    if is_flattened(tensor):
        raise ValueError(FLATTENED)
    if is_lazy(tensor):
        raise ValueError("it is lazy, and has no shape yet. Run one forward pass first.")
    if tensor.layout is not torch.strided:
        raise ValueError(
            f"a tensor of layout {tensor.layout} cannot be constrained. Make it dense."
        )


def _is_positive(value: Any) -> bool:
    return isinstance(value, Real) and not isinstance(value, bool) and 0 < float(value) < math.inf


def radius_of(manifold: Manifold, options: Mapping[str, Any]) -> float | None:
    """The weight's scale against a point's, or None if each point has its own."""
    _check_scales(manifold, options)
    if curvature := options.get("curvature"):
        return float(curvature) ** -0.5
    radius = options.get("radius")
    if options.get("gain") or radius == "start" or (manifold.flattens and radius is None):
        return None
    return float(radius or 1)


def _check_scales(manifold: Manifold, options: Mapping[str, Any]) -> None:
    curvature = options.get("curvature")
    if curvature is not None and not _is_positive(curvature):
        raise ValueError(
            f"curvature={curvature!r} is not valid. Give a positive number c, for curvature −c."
        )
    gain = options.get("gain")
    if gain not in (None, False, True):
        raise ValueError(f"gain={gain!r} is not valid. Give True or False; a number is a radius.")
    radius = options.get("radius")
    is_own = radius in (None, "start")
    if not (is_own or _is_positive(radius)):
        raise ValueError(f"radius={radius!r} is not valid. Give a positive number, or 'start'.")
    size = options.get("grow_to")
    if size is not None and not (_is_positive(size) and is_own):
        raise ValueError(f"grow_to={size!r} is not valid. Give a positive number, and no radius.")
    for option in ("radius", "gain", "curvature", "rank"):
        is_given = options.get(option) is not None and options[option] is not False
        if is_given and option not in manifold.options:
            raise ValueError(
                f"{option} does not fit manifold={options['manifold']!r}. Leave it out, or use one "
                f"of {manifolds_that_take(option)}."
            )

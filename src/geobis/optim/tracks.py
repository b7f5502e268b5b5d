"""A constrained parameter as the step sees it: its plan, its state, and its matrices."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from geobis.designs.stream import Stream
from geobis.geometry.base import Geometry
from geobis.geometry.layout import HALF_TYPES, Layout, local_part
from geobis.kernels import backend
from geobis.kernels.operands import gated
from geobis.optim.planning import Plan


@dataclass(frozen=True)
class Track:
    """One side of one constrained parameter. Only `side="both"` gives a parameter two."""

    parameter: Tensor
    name: str
    #: The parameter's position in the optimizer, and this side's among its sides.
    index: int
    side: int
    geometry: Geometry
    layout: Layout
    plan: Plan

    def key(self, name: str) -> str:
        """The state's key for something that each side keeps for itself."""
        return f"{name}_{self.side}" if self.side else name


def refresh_master(track: Track, state: dict[str, Any]) -> None:
    """Keep a float32 copy of a half-precision weight, rebuilt if it no longer rounds to it."""
    parameter, layout = track.parameter, track.layout
    if parameter.dtype not in HALF_TYPES:
        state.pop("master", None)
        return
    if "master" in state:
        # A sharded weight is compared whole, so that every process decides alike.
        if torch.equal(state["master"].to(parameter.dtype), parameter):
            return
    else:
        state["master"] = layout.zeros_like(parameter)
    layout.write(state["master"], track.geometry.project(layout.read(parameter)))


class Work:
    """A track's matrices for one step. They are views where possible; `store` writes back copies.

    A table with a sparse gradient is cut down to the rows that the gradient touches. If the flag
    `healthy` is given, the gradient may be bad, and each write must be gated by it.
    """

    def __init__(
        self,
        track: Track,
        state: dict[str, Any],
        averaging: bool,
        sizes: Tensor | None,
        healthy: Tensor | None,
    ) -> None:
        self.track, self.state, self.healthy = track, state, healthy
        parameter, layout, gradient = track.parameter, track.layout, track.parameter.grad
        assert gradient is not None
        self._weight = state.get("master", parameter)
        self._whole = self.point = layout.read(self._weight)
        self._touched: Tensor | None = None
        if gradient.is_sparse:
            gradient, sizes = gradient.coalesce(), None
            if (
                track.geometry.rowwise
                and gradient.sparse_dim() == 1
                and gradient.shape == layout[1:3]
            ):
                self._touched = gradient.indices()[0]
                self.point = self._whole[:, self._touched]
        if self._touched is None:
            gradient = layout.read(gradient.to_dense() if gradient.is_sparse else gradient)
        else:
            gradient = gradient.values()[None]
        gradient = gradient.to(self.point.dtype)
        self.gradient = track.geometry.coordinates(self.point, gradient)

        # The search for bad gradients has already measured the rows as they are stored.
        reusable = self.gradient is gradient and not layout.transposed and sizes is not None
        if sizes is not None and reusable and sizes.numel() == layout.count * layout.rows:
            self._sizes: Tensor | None = sizes.view(layout.count, layout.rows)
        else:
            self._sizes = None

        self.momentum = self.gradient
        self._averages: Tensor | None = None
        if averaging:
            if "momentum" not in state:
                state["momentum"] = layout.zeros_like(parameter)
            self._averages = layout.read(state["momentum"])
            self.momentum = self.rows_of(self._averages)

    @property
    def sizes(self) -> Tensor:
        """The root mean square of each row of the gradient."""
        if self._sizes is None:
            self._sizes = backend(self.gradient).row_sizes(self.gradient)
        return self._sizes

    @property
    def in_place(self) -> bool:
        """Whether the point is the weight itself, so that holding this costs no memory."""
        return self.point.data_ptr() == local_part(self._weight).data_ptr()

    def stream(self, seed: int) -> Stream:
        """This step's random numbers."""
        return Stream(seed, self.track.index, self.track.side, self.state["step"])

    def rows_of(self, table: Tensor) -> Tensor:
        """The rows of `table` that take part in this step."""
        return table if self._touched is None else table[:, self._touched]

    def put_rows(self, table: Tensor, rows: Tensor) -> None:
        """Write back what `rows_of` gave."""
        if self._touched is not None:
            table[:, self._touched] = rows

    def store(self, moved: bool) -> None:
        """Write back the momentum and, if it moved, the point, now and then freed of drift."""
        track, layout = self.track, self.track.layout
        if self._averages is not None:
            self.put_rows(self._averages, self.momentum)
            layout.write(self.state["momentum"], self._averages)
        if not moved:
            return
        interval = track.plan.correction_interval
        if interval and self.state["step"] % interval == 0:
            corrected = self.point if self.healthy is None else self.point.clone()
            track.geometry.correct(corrected)
            self.point.copy_(gated(self.healthy, corrected, self.point))
        self.put_rows(self._whole, self.point)
        layout.write(self._weight, self._whole)
        if self._weight is not track.parameter:
            track.parameter.copy_(self._weight)
        # Autograd does not see what the kernels write.
        torch.autograd.graph.increment_version(track.parameter)

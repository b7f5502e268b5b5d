"""A constrained parameter as the step sees it: its plan, its state, and its matrices."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from geobis.designs.stream import Stream
from geobis.geometry.base import Geometry
from geobis.geometry.layout import HALF_TYPES, Layout
from geobis.kernels import backend
from geobis.kernels.operands import MomentumUpdate, gated
from geobis.optim.planning import Plan
from geobis.optim.screening import Screening

State = dict[str, Any]


@dataclass(frozen=True)
class Track:
    """One side of one constrained parameter. Only `side="both"` gives a parameter two."""

    parameter: Tensor
    name: str
    #: The parameter's position in the optimizer, this side's among its sides, and if it ends them.
    index: int
    side: int
    last: bool
    geometry: Geometry
    layout: Layout
    plan: Plan

    @property
    def block_count(self) -> int:
        """The number of blocks in each of its matrices."""
        return self.plan.split.count_blocks(*self.layout.oriented[1:])

    def key(self, name: str) -> str:
        """The state's key for something that each side keeps for itself."""
        return f"{name}_{self.side}" if self.side else name

    def stream(self, seed: int, step: int) -> Stream:
        """The random numbers of one step."""
        return Stream(seed, self.index, self.side, step)

    def corrects_at(self, step: int) -> bool:
        """Whether this step also removes the drift."""
        return self.plan.correction_interval > 0 and step % self.plan.correction_interval == 0


def refresh_master(track: Track, state: State) -> None:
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

    def __init__(self, track: Track, state: State, averaging: bool, screening: Screening) -> None:
        self.track, self.state, self.healthy = track, state, screening.healthy
        parameter, layout, gradient = track.parameter, track.layout, track.parameter.grad
        assert gradient is not None
        self._weight = state.get("master", parameter)
        self._whole = layout.read(self._weight)
        self._touched: Tensor | None = None
        # The search for bad gradients has already measured the rows, as they are stored.
        self._sizes = (
            None if layout.transposed or gradient.is_sparse else screening.sizes[parameter]
        )
        table = track.geometry.rowwise and gradient.shape == (layout.rows, layout.columns)
        if table and gradient.is_sparse and gradient.sparse_dim() == 1:
            gradient = gradient.coalesce()
            self._touched, gradient = gradient.indices()[0], gradient.values()[None]
        else:
            gradient = layout.read(gradient.to_dense())
        self.point = self.rows_of(self._whole)
        self.momentum = self.gradient = track.geometry.coordinates(
            self.point, gradient.to(self.point.dtype)
        )
        if self.gradient is not gradient:
            self._sizes = None
        self._averages: Tensor | None = None
        if averaging:
            if "momentum" not in state:
                state["momentum"] = layout.zeros_like(parameter)
            self._averages = layout.read(state["momentum"])
            self.momentum = self.rows_of(self._averages)
        #: What the step follows, once `take_in` has mixed the momentum and the gradient.
        self.followed = self.momentum

    def take_in(self, update: MomentumUpdate | None) -> None:
        """Update the momentum, if there is one."""
        if update is not None:
            self.followed = backend(self.point).update_momentum(self.momentum, update, self.healthy)

    @property
    def sizes(self) -> Tensor:
        """The root mean square of each row of the gradient."""
        if self._sizes is None:
            self._sizes = backend(self.gradient).row_sizes(self.gradient)
        return self._sizes.view(self.gradient.shape[:2])

    def roots(self) -> Tensor:
        """Adam's running root mean squares of the gradient, for the whole matrix or table."""
        key = self.track.key("gradient_rms")
        if key not in self.state:
            zeros = self.sizes.new_zeros(self._whole.shape[:2])
            self.state[key] = self.track.geometry.pool(zeros, self._whole.shape[2])
        return self.state[key]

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
        if track.corrects_at(self.state["step"]):
            corrected = self.point if self.healthy is None else self.point.clone()
            track.geometry.correct(corrected)
            self.point.copy_(gated(self.healthy, corrected, self.point))
        self.put_rows(self._whole, self.point)
        layout.write(self._weight, self._whole)
        if self._weight is not track.parameter:
            track.parameter.copy_(self._weight)
        # Autograd does not see what the kernels write.
        torch.autograd.graph.increment_version(track.parameter)

"""Like parameters as the step sees them: stacks of matrices, however each weight is stored.

The stacks are the weights' own memory, until some code needs them as copies, which `store`
writes back. A table with a sparse gradient is cut down to the rows that it touches.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from geobis.designs.stream import Stream
from geobis.geometry.base import Blocks, Direction
from geobis.geometry.layout import Layout, local_part
from geobis.kernels import backend
from geobis.kernels.matrices import Matrices
from geobis.kernels.operands import JUST_MOMENTUM, Blend, Mix, gated, widen
from geobis.kernels.shards import Shards
from geobis.optim.guard import LARGEST_GRADIENT, Clearance
from geobis.optim.masters import round_masters
from geobis.optim.plan.passes import Ready, State

# The weight of the past in the proxy scores.
PROXY_SMOOTHING = 0.9
# A norm that is further than this from the radius that it started with was set by the user.
RADIUS_TOLERANCE = 1e-4
# A gain's logarithm moves at most this far in a step, and its radius stays clear of underflow.
LONGEST_GAIN_STEP = 0.5
RADIUS_BOUNDS = 1e-15, 1e15


class Batch:
    """One pass over parameters that agree in shape, type, device, plan and step count.

    If the clearance has a flag, the gradients may be bad, and each write is gated by it. With a
    process `group`, the stacks are shards.
    """

    def __init__(
        self,
        members: Sequence[Ready],
        index: int,
        states: Sequence[State],
        gradients: Sequence[Tensor],
        options: Mapping[str, Any],
        clearance: Clearance,
        group: Any = None,
    ) -> None:
        self.members, self.states, self.options = members, states, options
        self.healthy, self._group = clearance.healthy, group
        self.this_pass = this_pass = members[0].passes[index]
        self.geometry, self.plan = this_pass.geometry, this_pass.plan
        #: An int, or inside a CUDA graph a tensor.
        self.step: Any = states[0]["step"]
        if clearance.elapsed is not None:
            self.step = clearance.elapsed + self.step
        #: For each stack that is written back: its tensors, all their rows, and those in the step.
        self._opened: dict[str, tuple[Sequence[Tensor], Matrices, Matrices]] = {}
        self._touched: Tensor | None = None

        layout, first = this_pass.layout, gradients[0]
        table = self.geometry.rowwise and first.shape == (layout.rows, layout.columns)
        if table and first.is_sparse and first.sparse_dim() == 1 and not layout.transposed:
            self._touched, values = first.indices()[0], first.values()
            self.gradient = layout._replace(rows=len(values)).gather([values])
        elif this_pass.last:
            self.gradient = self._gather([first.to_dense()] if first.is_sparse else gradients)
        else:
            self.gradient = self._open("gradient", gradients)
        weights = [s.get("master", m.parameter) for m, s in zip(members, states, strict=True)]
        self.points = self._open("weight", weights)
        #: The weights are these multiples of the points. None for 1.
        self.radii: Tensor | None = None
        self.has_gain = bool(options.get("gain")) and this_pass.last
        if this_pass.constraint.radius != 1:
            self._take_out_radii(this_pass.constraint.radius)

    def _take_out_radii(self, radius: float | None) -> None:
        weights, like = self.points, self.points.like
        if radius is not None:
            radii = like.new_full((weights.count, 1), radius, dtype=like.dtype.to_real())
        else:
            radii = self.geometry.radii(weights)
            if not self.options.get("gain"):
                # Measured anew at each step, a radius would drift with the rounding.
                first = self.read(key := self.this_pass.part_key("radius"), 0.0)
                radii = torch.where((radii - first).abs() < RADIUS_TOLERANCE * first, first, radii)
                self.write(key, radii)
        # A rounded reciprocal would shrink or grow the weight a little at every step.
        self.radii, self.points = radii, weights.over(radii)

    def _local(self, tensors: Sequence[Tensor]) -> tuple[Layout, Sequence[Tensor]]:
        """The layout and the tensors that this process steps."""
        layout = self.this_pass.layout
        if self._group is None:
            return layout, tensors
        rows = layout.rows // self._group.size()
        return layout._replace(rows=rows), [local_part(tensor) for tensor in tensors]

    def _gather(self, tensors: Sequence[Tensor]) -> Matrices:
        layout, tensors = self._local(tensors)
        stack = layout.gather(tensors)
        return stack if self._group is None else Shards(stack, self._group, not layout.transposed)

    def _open(self, name: str, tensors: Sequence[Tensor]) -> Matrices:
        whole = self._gather(tensors)
        part = whole if self._touched is None else Matrices.of(self._rows_of(whole.joined()))
        self._opened[name] = tensors, whole, part
        return part

    def _rows_of(self, table: Tensor) -> Tensor:
        """The touched rows. Only along the first axis does PyTorch copy whole rows at once."""
        assert self._touched is not None
        return table[0].index_select(0, self._touched)[None]

    def _put_rows(self, table: Tensor, rows: Tensor) -> None:
        assert self._touched is not None
        table[0].index_copy_(0, self._touched, rows[0])

    @property
    def momentum(self) -> Matrices:
        """The stored momentum, which starts at zero."""
        if "momentum" not in self._opened:
            for member, state in zip(self.members, self.states, strict=True):
                if "momentum" not in state:
                    state["momentum"] = self.this_pass.for_state(member.parameter)
                elif self.this_pass.turns_small_cells:
                    # A loaded one may be stored transposed.
                    state["momentum"] = state["momentum"].contiguous()
            self._open("momentum", [state["momentum"] for state in self.states])
        return self._opened["momentum"][2]

    def gradient_sizes(self) -> Tensor:
        """The size of a gradient's entry, by its tangent part: for each row, or for each matrix."""
        return self.geometry.gradient_sizes(self.points, self.gradient, self.step)

    def tangent_sizes(self, vectors: Matrices) -> Tensor:
        """The same for the momentum, or for a mix that holds it."""
        return self.geometry.tangent_sizes(self.points, vectors, self.step)

    def gain_slopes(self) -> Tensor:
        """The loss's derivative by the logarithm of each point's radius."""
        assert self.radii is not None
        slopes = self.geometry.products(self.gradient, self.points) * self.radii
        return slopes.clamp_(-LARGEST_GRADIENT, LARGEST_GRADIENT).to(self.radii.dtype)

    def grow(self, logarithms: Tensor) -> None:
        """Add these to the logarithms of the radii."""
        assert self.radii is not None
        factors = logarithms.clamp(-LONGEST_GAIN_STEP, LONGEST_GAIN_STEP).exp_()
        self.radii = (self.radii * factors).clamp_(*RADIUS_BOUNDS)

    def ages(self) -> int | Tensor:
        """The steps that the moments have seen. After a reset of some rows, a number for each."""
        key = self.this_pass.part_key("reset_step")
        if not any(key in state for state in self.states):
            return self.step
        return self.step - widen(self.read(key, 0.0))

    def read(self, key: str, start: float) -> Tensor:
        """A copy of a state with a number for each matrix or row, which begins at `start`."""
        for state in self.states:
            if key not in state:
                like, shape = self.points.like, self.members[0].state_shapes[key]
                state[key] = like.new_full(shape, start, dtype=like.dtype.to_real())
        held = [state[key] for state in self.states]
        return torch.cat(held) if self._touched is None else self._rows_of(held[0])

    def write(self, key: str, values: Tensor) -> None:
        """Replace what `read` gave."""
        held = [state[key] for state in self.states]
        if self._touched is not None:
            self._put_rows(held[0], values)
            return
        if self.healthy is not None:
            values = gated(self.healthy, values, torch.cat(held))
        torch.split_with_sizes_copy(values, [held[0].shape[0]] * len(held), out=held)

    def blend(self, followed: Mix, stored: Mix | None) -> Blend:
        """These mixes of momentum and gradient. With none to store, there is no momentum."""
        momentum = None if stored is None else self.momentum
        carried = [] if momentum is None else [momentum]
        if not self.this_pass.last:
            # The last pass updates the momentum. It needs the gradient at the point it starts from.
            stored, carried = None, [*carried, self.gradient]
        mixes = followed, stored or JUST_MOMENTUM
        return Blend(self.gradient, momentum, *mixes, carried, self.healthy)

    def blocks(self, direction: Direction) -> Blocks:
        """The direction's tangent blocks."""
        if self.plan.proxy:
            key, followed = self.this_pass.key("proxy_sizes"), direction.blend.settle()
            # Only the ratios of scores matter, so the average needs no correction for its start.
            fresh = backend(followed).row_sizes(followed)
            self.write(key, self.read(key, 0.0).lerp(fresh, 1 - PROXY_SMOOTHING))
            direction = direction._replace(proxy_sizes=self.read(key, 0.0))
        split = self.plan.split._replace(folded=self.this_pass.layout.folded)
        return self.geometry.blocks(self.points, direction._replace(radii=self.radii), split)

    def stream(self) -> Stream:
        """The random numbers of this pass."""
        seed, index = self.options["seed"], 2 * self.this_pass.part + self.this_pass.side
        step, turn = (0, self.step) if isinstance(self.step, Tensor) else (self.step, None)
        return Stream(*((seed, each.position, index, step) for each in self.members), turn=turn)

    def store(self, moved: bool) -> None:
        """Write back the state and, if they moved, the points, now and then freed of drift."""
        # A CUDA graph cannot branch, and so never corrects.
        interval = 0 if isinstance(self.step, Tensor) else self.plan.correction_interval
        if not moved:
            del self._opened["weight"]
        elif interval and self.step % interval == 0:
            self.points.correct(self.geometry.correct, self.healthy)
        if moved and self.radii is not None:
            self._opened["weight"][2].assign_scaled(self.points, self.radii, self.healthy)
        for tensors, whole, part in self._opened.values():
            if part is not whole:
                self._put_rows(whole.joined(), part.joined())
            layout, tensors = self._local(tensors)
            layout.scatter(tensors, whole.local if isinstance(whole, Shards) else whole)
        if moved:
            parameters = [member.parameter for member in self.members]
            if "master" in self.states[0]:
                round_masters(parameters, self.states)
            # Autograd does not see what the kernels write.
            torch.autograd.graph.increment_version(parameters)
        # The copies go now, before the next batch makes its own.
        self._opened.clear()
        del self.points, self.gradient

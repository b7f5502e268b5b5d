"""A bucket: like weights, seen as one stack of matrices, however each of them is stored."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from geobis.blocks.plan import Plan
from geobis.designs.catalogue import DESIGNS
from geobis.designs.stream import Stream
from geobis.kernels.matrices import Matrices, is_plain
from geobis.kernels.operands import JUST_MOMENTUM, Direction, Mix
from geobis.kernels.transfers import upload
from geobis.kernels.widths import precise, widen
from geobis.optim.guard import LARGEST_GRADIENT
from geobis.optim.inputs import StepInputs
from geobis.optim.weights import Weight
from geobis.updates.scales import gain_factors, kept_radii


class Bucket:
    """What a rule and a manifold get to see of some weights that have the same plan.

    A step calls `gather`, changes the stacks in place, and calls `scatter`. The stacks are copies
    in the working type, unless a fused kernel can take the tensors as they are. In between it has:

    Attributes:
        points, gradient: Stacks of shape (count, rows, columns), as the manifold takes them.
        lr: The learning rate. `moves` says whether it is above zero.
        step: The number of this step, from 1. `steps` is the same, except on a GPU, where weights
            that have missed steps share a bucket: there it may have a number for each matrix.
        ages: How many steps the moments have seen, for a correction of their bias. It broadcasts
            against `gradient_sizes`. It knows of a reset of some rows if the rule is `normalised`
            and declares `"reset_step": Slot(each_point)`. Otherwise it is `steps`.

    Inside a CUDA graph, all these numbers are tensors on the device.
    """

    def __init__(self, weights: Sequence[Weight], plan: Plan) -> None:
        first = weights[0]
        self.weights = weights
        self.plan = plan
        self.options = first.options
        self.manifold = first.constraint.manifold
        self.has_gain = bool(self.options.get("gain")) and plan.is_last_side
        #: Whether one kernel updates the momentum and moves the points, with no look in between.
        self.fused = (
            DESIGNS[plan.design].batched
            and self.manifold.fuses(plan)
            and not self.options["statistics"]
        )
        # The fused kernels for tables take only real rows that are stored as rows.
        is_table = self.manifold.rowwise and not plan.layout.transposed
        is_real_table = is_table and not first.parameter.is_complex()
        self._in_place = self.fused and (plan.turns_small_cells or is_real_table)
        self._layout = plan.layout
        self._parameters = [weight.parameter for weight in weights]
        turn = 2 * plan.part + plan.side
        self._seeds = [(self.options["seed"], weight.position, turn) for weight in weights]
        #: For each slot of a few numbers, all the weights' in one tensor. Their states hold views.
        self._joined: dict[str, Tensor] = {}
        #: For each operand, whether the tensors' memory is simply the matrices' entries.
        self._is_plain: dict[str, bool] = {}
        self._was_reset: bool | None = None

    # What a rule may ask for

    def gradient_sizes(self) -> Tensor:
        """The size of a typical entry of the gradient's tangent part: for each row, or matrix."""
        return self.manifold.gradient_sizes(self.points, self.gradient, self.step)

    def tangent_sizes(self, vectors: Matrices) -> Tensor:
        """The same for the momentum, or for a mix that holds it."""
        return self.manifold.tangent_sizes(self.points, vectors, self.step)

    def numbers(self, name: str, changes: bool = True) -> Tensor:
        """The state of a slot that has a `shape`, for all the matrices. Change it in place."""
        if name in self._opened_numbers:
            return self._opened_numbers[name]
        if name not in self._joined:
            self._joined[name] = self._join(name)
        numbers = self._gather_numbers(self._joined[name], changes)
        if changes:
            self._opened_numbers[name] = numbers
        return numbers

    def matrices(self, name: str) -> Matrices:
        """The state of a slot of the weight's own shape, such as `"momentum"`."""
        if name not in self._opened_matrices:
            if name not in self._is_plain:
                self._make_state(name)
            tensors = [state[name] for state in self.states]
            self._opened_matrices[name] = self.manifold.viewed(
                self._gather(name, tensors, changes=True)
            )
        return self._opened_matrices[name]

    def direction(self, followed: Mix, stored: Mix | None, **fields: Any) -> Direction:
        """Follow one mix of momentum and gradient, and keep the other as the new momentum.

        With no mix to store, there is no momentum. `fields` are those of `Direction`: `scales`,
        say.
        """
        momentum = None if stored is None else self.matrices("momentum")
        carried = [] if momentum is None else [momentum]
        if not self.plan.is_last_side:
            # The last side updates the momentum. It needs the gradient at the point it starts from.
            stored = None
            carried.append(self.gradient)
        stored = stored or JUST_MOMENTUM
        healthy = self.inputs.healthy
        return Direction(self.gradient, momentum, followed, stored, carried, healthy, **fields)

    @property
    def radii(self) -> Tensor:
        """Under a gain: the radius of each point."""
        assert self.points.radii is not None
        return self.points.radii

    def gain_slopes(self) -> Tensor:
        """Under a gain: the loss's derivative by the logarithm of each radius."""
        slopes = self.manifold.products(self.gradient, self.points)
        return slopes.clamp_(-LARGEST_GRADIENT, LARGEST_GRADIENT).to(self.radii.dtype)

    # What the step asks for

    def gather(self, inputs: StepInputs) -> None:
        """Read the weights, their gradients and their step counts."""
        self.inputs = inputs
        self.states = [inputs.states[parameter] for parameter in self._parameters]
        self.lr = inputs.rate_of(self.weights[0])
        self.moves = isinstance(self.lr, Tensor) or self.lr > 0
        self._opened_numbers: dict[str, Tensor] = {}
        self._opened_matrices: dict[str, Matrices] = {}
        self._write_backs: list[Callable[[], object]] = []

        gradient = self._gather_gradient([inputs.gradients[each] for each in self._parameters])
        tensors = self._parameters
        if "master" in self.states[0]:
            tensors = [state["master"] for state in self.states]
        weights = self._gather("weight", tensors, changes=self.moves)
        points = self._with_radii(self.manifold.viewed(weights))
        self.points, self.gradient = self.manifold.operands(points, self.manifold.viewed(gradient))
        self._read_counts()

    def stream(self) -> Stream:
        """This step's random numbers. A weight's depend on no other weight in the bucket."""
        if self.inputs.elapsed is not None or self.steps is self.step:
            return Stream(*self._seeds, step=self.step)
        pairs = zip(self._seeds, self.counts, strict=True)
        return Stream(*((*seed, count) for seed, count in pairs))

    def grow(self, logarithms: Tensor) -> None:
        """Add these to the logarithms of the radii."""
        # No entry exceeds the radius, or on an orbit the weight's norm.
        sizes = self.radii
        if "radius" not in self.manifold.options:
            sizes = self.points.squares.sqrt().to(sizes.dtype)
        factors = gain_factors(logarithms, sizes, self._parameters[0].dtype)
        self.points.scale(factors, self.inputs.healthy)

    def scatter(self) -> None:
        """Write back whatever was copied, and let go of the tensors, which the user may free."""
        # A copy may have been made of a copy, so the latest goes first.
        for write_back in reversed(self._write_backs):
            write_back()
        del self.inputs, self.states, self.points, self.gradient
        del self._opened_numbers, self._opened_matrices, self._write_backs

    # How it gathers

    def _gather_gradient(self, gradients: Sequence[Tensor]) -> Matrices:
        dense = [each.to_dense() if each.is_sparse else each for each in gradients]
        return self._gather("gradient", dense, changes=not self.plan.is_last_side)

    def _gather(self, name: str, tensors: Sequence[Tensor], changes: bool) -> Matrices:
        """The stack of some tensors of the weights' shape. If it `changes`, it is written back."""
        layout = self._layout
        count, rows, columns = layout.oriented
        shape = len(tensors) * count, rows, columns
        if name not in self._is_plain:
            are_plain = all(is_plain(tensor, tensors[0].dtype) for tensor in tensors)
            self._is_plain[name] = are_plain and layout.part is None
        if self._is_plain[name]:
            stack = Matrices(tensors, shape, layout.transposed)
        else:
            stack = self._copy_each(tensors, shape, changes)
        if self._in_place or stack.is_tensor:
            return stack
        copy = stack.read()
        if changes:
            self._write_backs.append(partial(stack.write, copy))
        return Matrices.of(copy)

    def _copy_each(
        self, tensors: Sequence[Tensor], shape: Sequence[int], changes: bool
    ) -> Matrices:
        """For tensors whose memory is not simply the matrices' entries."""
        # A kernel that works in place needs all its operands stored as the weights are.
        transposed = self._in_place and self._layout.transposed
        layout = self._layout._replace(transposed=False) if transposed else self._layout
        copies = [layout.read(tensor) for tensor in tensors]
        if changes:
            for tensor, copy in zip(tensors, copies, strict=True):
                self._write_backs.append(partial(layout.write, tensor, copy))
        return Matrices(copies, shape, transposed)

    def _gather_numbers(self, joined: Tensor, changes: bool) -> Tensor:
        healthy = self.inputs.healthy
        if healthy is None or not changes:
            return joined
        # The rule changes a copy, which is kept only if the device finds the gradients good.
        copy = joined.clone()
        self._write_backs.append(partial(torch.where, healthy, copy, joined, out=joined))
        return copy

    def _selected(self, tensor: Tensor, axis: int, indices: Tensor, changes: bool) -> Tensor:
        """For a bucket that steps only some rows or matrices."""
        copy = tensor.index_select(axis, indices)
        if changes:
            self._write_backs.append(partial(tensor.index_copy_, axis, indices, copy))
        return copy

    def _make_state(self, name: str) -> None:
        for weight, state in zip(self.weights, self.states, strict=True):
            tensor = weight.state_tensor(state, self.plan, name)
            if self._in_place:
                # A loaded one may be stored transposed, and would be copied at every step.
                state[name] = tensor.contiguous()

    def _join(self, name: str) -> Tensor:
        pairs = zip(self.weights, self.states, strict=True)
        tensors = [weight.state_tensor(state, self.plan, name) for weight, state in pairs]
        if len(tensors) == 1:
            return tensors[0]
        # They stay where they are if they can, since a CUDA graph may hold their addresses.
        base = tensors[0]._base
        if base is not None and len(base) == len(tensors) * len(tensors[0]):
            pairs_of_views = zip(tensors, base.chunk(len(tensors)), strict=True)
            if all(tensor.is_set_to(view) for tensor, view in pairs_of_views):
                return base
        joined = torch.cat(tensors)
        key = self.weights[0].key(self.plan, name)
        for state, view in zip(self.states, joined.chunk(len(tensors)), strict=True):
            state[key] = view
        return joined

    def _with_radii(self, weights: Matrices) -> Matrices:
        radius = self.weights[0].constraint.radius
        if radius == 1:
            return weights
        if radius is not None:
            real = weights.like.dtype.to_real()
            return weights.at(weights.like.new_full((weights.count, 1), radius, dtype=real))
        measured = self.manifold.radii(weights)
        if self.options.get("gain"):
            return weights.at(measured)
        stored = self.numbers("radius")
        return weights.at(stored.copy_(kept_radii(stored, measured)))

    def _read_counts(self) -> None:
        #: Each weight's step count on the host.
        self.counts = [state["step"] for state in self.states]
        self.step: Any = min(self.counts)
        self.steps: Any = self.step
        is_uneven = max(self.counts) > self.step
        if is_uneven:
            counts = [count for count in self.counts for _ in range(self._layout.count)]
            self.steps = upload(counts, self.points.like.device).to(precise(self.points.like))
        if self.inputs.elapsed is not None:
            self.step = self.inputs.elapsed + self.step
            self.steps = self.inputs.elapsed + self.steps
        self.ages = self.steps[:, None] if is_uneven else self.steps
        if self._has_reset_rows():
            self.ages = self.ages - widen(self.numbers("reset_step", changes=False))

    def _has_reset_rows(self) -> bool:
        if self._was_reset is None:
            self._was_reset = False
            corrects_bias = self.plan.normalised or self.options.get("gain")
            if self.manifold.rowwise and corrects_bias and "reset_step" in self.weights[0].slots:
                key = self.plan.key("reset_step")
                self._was_reset = any(state[key].any() for state in self.states if key in state)
                # The record is made at once: a distributed checkpoint loads only keys that it
                # finds.
                self.numbers("reset_step", changes=False)
        return self._was_reset

"""Like parameters as a rule sees them: stacks of matrices, however each weight is stored.

The default steps take the weights' own memory. For the others each stack is one tensor, which may
be a copy that `store` writes back. A table with a sparse gradient is cut down to the rows that it
touches.
"""

from collections.abc import Mapping, Sequence
from functools import partial
from operator import itemgetter
from typing import Any

import torch
from torch import Tensor

from geobis.designs.base import Allowance
from geobis.designs.catalogue import DESIGNS
from geobis.designs.stream import Stream
from geobis.geometry.base import Blocks, Direction
from geobis.geometry.layout import local_part
from geobis.kernels import HALF_TYPES, is_accelerated, working_type
from geobis.kernels.matrices import Matrices, is_plain
from geobis.kernels.operands import JUST_MOMENTUM, Blend, Mix, precise, widen
from geobis.kernels.shards import Shards
from geobis.kernels.transfers import upload
from geobis.optim.binding.checks import Checked
from geobis.optim.binding.members import SLOTS, State
from geobis.optim.binding.passes import Pass
from geobis.optim.drift import correct_in_turn, correct_members
from geobis.optim.guard import LARGEST_GRADIENT, Clearance
from geobis.optim.masters import round_masters
from geobis.updates.scales import gain_factors, kept_radii

# The weight of the past in the proxy scores.
PROXY_SMOOTHING = 0.9
# A smaller share of a gradient is not told from the rounding of the sums that project it.
ROUNDING = {torch.float32: 2e-6, torch.float64: 1e-7}
_STEP = itemgetter("step")


def rounding_of(dtype: torch.dtype) -> float:
    """The share of a gradient of this type below which its tangent part is only rounding."""
    return max(torch.finfo(dtype).eps, ROUNDING[working_type(dtype).to_real()])


class Stage:
    """One pass over a lot, as far as it is the same at every step."""

    def __init__(
        self,
        each: Pass,
        members: Sequence[Checked],
        options: Mapping[str, Any],
        rule: Any,
        group: Any,
        stacks: dict[str, Tensor],
    ) -> None:
        self.this_pass, self.members, self.options, self.group = each, members, options, group
        self.parameters, first = [member.parameter for member in members], members[0].parameter
        self.slots, self.stacks = members[0].member.slots, stacks
        self.was_reset, self.corrects_bias = False, rule.normalised or bool(options.get("gain"))
        self.keys = {name: each.key(name, s.per_side) for name, s in (SLOTS | rule.slots).items()}
        #: Of the random draws.
        self.names = [(options["seed"], m.position, 2 * each.part + each.side) for m in members]
        self.has_gain = bool(options.get("gain")) and each.last
        #: Of what this process steps.
        rows = each.layout.rows // (1 if group is None else group.size())
        self.layout = layout = each.layout._replace(rows=rows)
        self.share = partial(Shards, group=group, cuts_rows=not layout.transposed)
        self.shape = len(members) * layout.count, *layout.oriented[1:]
        self.form = self.shape, layout.transposed
        unread = DESIGNS[each.plan.design].batched and not options["statistics"]
        self.split = each.plan.split._replace(unread=unread, rounding=rounding_of(first.dtype))
        #: The design and what it may spend, unless that depends on the blocks.
        design, fixed = each.plan.design, Allowance(0, cell_size=each.plan.cell_size)
        self.allowance = (
            (design, fixed) if design == "dense" or DESIGNS[design].partitions else None
        )
        table = each.geometry.rowwise and not layout.transposed
        #: Its kernels take several tensors at once, and transposed ones as they are.
        self.as_stored = unread and (each.takes_shards(rule) or (table and not first.is_complex()))
        self.takes_halves = not each.geometry.rowwise or (rule.signed and is_accelerated(first))
        #: A sparse gradient's rows are the table's.
        self.by_rows = table and first.shape == (layout.rows, layout.columns)
        #: For each operand, whether the tensors' memory is just their entries.
        self.plain: dict[str, bool] = {}
        #: The operands that are taken as they are, with nothing to do before or after.
        self.direct: set[str] = set()
        self.regular = all(member.regular for member in members)
        self.real: dict[str, Any] = {
            "dtype": working_type(first.dtype).to_real(),
            "device": first.device,
        }
        radius = each.constraint.radius
        self.radii = (
            None if radius in (None, 1) else torch.full((self.shape[0], 1), radius, **self.real)
        )

    def note_resets(self, states: Sequence[State]) -> None:
        """Give a table its record of reset rows at once: a checkpoint loads only keys it finds."""
        ages = self.keys.get("reset_step") if self.this_pass.geometry.rowwise else None
        if ages and self.corrects_bias:
            kept = [state[ages] for state in states if ages in state]
            self.was_reset = any(map(Tensor.any, kept))
            self.stack(ages, states)

    def stack(self, key: str, states: Sequence[State]) -> Tensor:
        """All the members' numbers in one tensor, of which their states then hold views."""
        (slot, shape), count = self.slots[key], len(states)
        held = [s[key] if key in s else torch.full(shape, slot.start, **self.real) for s in states]
        # They stay where they are if they can, since a CUDA graph may hold their addresses.
        stack = held[0] if count == 1 else held[0]._base
        views = [] if stack is None or len(stack) != count * shape[0] else stack.chunk(count)
        if stack is None or not views or not all(map(Tensor.is_set_to, held, views)):
            views = (stack := torch.cat(held)).chunk(count)
        for state, view in zip(states, views if count > 1 else [stack], strict=True):
            state[key] = view
        self.stacks[key] = stack
        return stack


class Batch:
    """A stage at one step. If the clearance has a flag, each write is gated by it."""

    def __init__(
        self,
        stage: Stage,
        states: Sequence[State],
        gradients: Sequence[Tensor],
        lr: Any,
        clearance: Clearance,
    ) -> None:
        self.stage, self.states, self.options = stage, states, stage.options
        self.this_pass = each = stage.this_pass
        self.geometry, self.plan, self.healthy = each.geometry, each.plan, clearance.healthy
        self.rehearses, self.counts = clearance.rehearses, list(map(_STEP, states))
        #: A float and the least of the members' counts, or inside a CUDA graph tensors.
        self.lr, self.step = lr, min(self.counts)
        #: The same, or where members have missed steps a count for each matrix.
        self.steps: Any = self.step
        if uneven := max(self.counts) > self.step:
            counts = [count for count in self.counts for _ in range(stage.layout.count)]
            self.steps = upload(counts, stage.real["device"]).to(precise(stage.parameters[0]))
        if clearance.elapsed is not None:
            self.step, self.steps = clearance.elapsed + self.step, clearance.elapsed + self.steps
        if uneven and clearance.elapsed is None:
            self.stream = Stream(*map(tuple.__add__, stage.names, zip(self.counts, strict=True)))
        else:
            self.stream = Stream(*stage.names, step=self.step)
        self.moves = isinstance(lr, Tensor) or lr > 0
        #: The stacks and the numbers that were asked for, and how to store those that are copies.
        self._opened: dict[str, Any] = {}
        self._copies: dict[str, tuple[Any, ...]] = {}
        self._touched: Tensor | None = None
        self._growth: Tensor | None = None

        if not stage.regular:
            stage.plain.pop("gradient", None)
        if "gradient" in stage.direct:
            gradient = Matrices(gradients, *stage.form)
        elif (first := gradients[0]).is_sparse and stage.by_rows and first.sparse_dim() == 1:
            self._touched, values = first.indices()[0], first.values()
            gradient = Matrices.of(stage.layout._replace(rows=len(values)).read(values))
        else:
            gradient = self._open("gradient", [first.to_dense()] if first.is_sparse else gradients)
            if each.last:
                self._copies.clear()
        masters = [state["master"] for state in states] if "master" in states[0] else None
        weights, direct = masters or stage.parameters, "weight" in stage.direct
        points = Matrices(weights, *stage.form) if direct else self._open("weight", weights)
        if each.constraint.radius != 1:
            points = points.at(self._measured_radii(points) if stage.radii is None else stage.radii)
        self.points, self.gradient = self.geometry.operands(points, gradient)
        #: The steps that the moments have seen: one number, or for each matrix or row.
        self.ages = self.steps[:, None] if uneven else self.steps
        if stage.was_reset:
            self.ages = self.ages - widen(self.numbers("reset_step", changes=False))

    def _measured_radii(self, weights: Matrices) -> Tensor:
        radii = self.geometry.radii(weights)
        if self.options.get("gain"):
            return radii
        stored = self.numbers("radius")
        return stored.copy_(kept_radii(stored, radii))

    def _open(self, name: str, tensors: Sequence[Tensor]) -> Matrices:
        stage, layout = self.stage, self.stage.layout
        if stage.group is not None:
            tensors = list(map(local_part, tensors))
        if (plain := stage.plain.get(name)) is None:
            dtype = tensors[0].dtype
            fits = not layout.part and (stage.takes_halves or dtype not in HALF_TYPES)
            plain = stage.plain[name] = fits and all(is_plain(each, dtype) for each in tensors)
        if plain:
            stored = used = Matrices(tensors, stage.shape, layout.transposed)
        else:
            turned = stage.as_stored and layout.transposed
            layout = layout._replace(transposed=False) if turned else layout
            stored = used = Matrices([layout.read(each) for each in tensors], stage.shape, turned)
        whole = None
        if self._touched is not None:
            # Only along the first axis does PyTorch copy whole rows at once.
            used = Matrices.of((whole := stored.read())[0].index_select(0, self._touched)[None])
        elif not stage.as_stored and not stored.is_tensor:
            used = Matrices.of(whole := stored.read())
        if used is not stored or not plain:
            self._copies[name] = None if plain else (layout, tensors), stored, whole, used
        elif stage.regular and stage.group is None:
            stage.direct.add(name)
        return used if stage.group is None else stage.share(used)

    def matrices(self, name: str) -> Matrices:
        """A state of the weight's shape, to be changed in place."""
        if name not in self._opened:
            tensors = []
            for parameter, state in zip(self.stage.parameters, self.states, strict=True):
                if name not in state:
                    start = self.stage.slots[name][0].start
                    state[name] = self.this_pass.for_state(parameter).fill_(start)
                tensors.append(state[name])
            direct = name in self.stage.direct
            self._opened[name] = (
                Matrices(tensors, *self.stage.form) if direct else self._open(name, tensors)
            )
        return self._opened[name]

    def numbers(self, name: str, changes: bool = True) -> Tensor:
        """Any other state, for all the matrices, to be changed in place or else only read."""
        if name not in self._opened:
            stage, key = self.stage, self.stage.keys[name]
            held = stage.stacks[key] if key in stage.stacks else stage.stack(key, self.states)
            if self._touched is not None:
                held = held.index_select(1, self._touched)
            if not changes:
                return held
            self._opened[name] = held if self.healthy is None else held.clone()
        return self._opened[name]

    def gradient_sizes(self) -> Tensor:
        """The size of a gradient's entry, by its tangent part: for each row, or for each matrix."""
        return self.geometry.gradient_sizes(self.points, self.gradient, self.step)

    def tangent_sizes(self, vectors: Matrices) -> Tensor:
        """The same for the momentum, or for a mix that holds it."""
        return self.geometry.tangent_sizes(self.points, vectors, self.step)

    @property
    def radii(self) -> Tensor:
        """Those of weights that have a gain."""
        assert self.points.radii is not None
        return self.points.radii

    def gain_slopes(self) -> Tensor:
        """The loss's derivative by the logarithm of each point's radius."""
        slopes = self.geometry.products(self.gradient, self.points)
        return slopes.clamp_(-LARGEST_GRADIENT, LARGEST_GRADIENT).to(self.radii.dtype)

    def grow(self, logarithms: Tensor) -> None:
        """Add these to the logarithms of the radii, once the points have moved."""
        # No entry exceeds the radius, or on an orbit the weight's norm.
        sizes = self.radii
        if "radius" not in self.geometry.scale_options:
            sizes = self.points.squares.sqrt().to(sizes.dtype)
        self._growth = gain_factors(logarithms, sizes, self.stage.parameters[0].dtype)

    def blend(self, followed: Mix, stored: Mix | None) -> Blend:
        """These mixes of momentum and gradient. With none to store, there is no momentum."""
        momentum = None if stored is None else self.matrices("momentum")
        carried = [] if momentum is None else [momentum]
        if not self.this_pass.last:
            # The last pass updates the momentum. It needs the gradient at the point it starts from.
            stored, carried = None, [*carried, self.gradient]
        mixes = followed, stored or JUST_MOMENTUM
        return Blend(self.gradient, momentum, *mixes, carried, self.healthy)

    def blocks(self, direction: Direction) -> Blocks:
        """The direction's tangent blocks."""
        if self.plan.proxy:
            followed = self.points.kernels.mix(direction.blend)
            # Only the ratios of scores matter, so the average needs no correction for its start.
            fresh = followed.kernels.row_sizes(followed.tensor)
            sizes = self.numbers("proxy_sizes").lerp_(fresh, 1 - PROXY_SMOOTHING)
            direction = direction._replace(
                blend=direction.blend.settled(followed), proxy_sizes=sizes
            )
        split = self.stage.split if self.moves else self.stage.split._replace(unread=False)
        return self.geometry.blocks(self.points, direction, split)

    def store(self) -> None:
        """Write back the state and, if they moved, the points, now and then freed of drift."""
        points, interval, touched = self.points, self.plan.correction_interval, self._touched
        if not self.moves:
            self._copies.pop("weight", None)
        elif interval and isinstance(self.step, Tensor):
            correct_in_turn(self.geometry, points, self.step, interval, self.healthy)
        elif interval and (self.steps is not self.step or self.step % interval == 0):
            due = [count % interval == 0 for count in self.counts]
            correct_members(self.geometry, points, due, self.healthy)
        if self.moves and self._growth is not None:
            points.scale(self._growth, self.healthy)
        for source, stored, whole, used in self._copies.values():
            if touched is not None:
                whole[0].index_copy_(0, touched, used.parts[0][0])
            if whole is not None:
                stored.write(whole)
            for tensor, part in zip(source[1], stored.parts, strict=True) if source else ():
                source[0].write(tensor, part)
        for name, values in (
            self._opened.items() if touched is not None or self.healthy is not None else ()
        ):
            if isinstance(values, Tensor):
                held = self.stage.stacks[self.stage.keys[name]]
                if touched is not None:
                    held.index_copy_(1, touched, values)
                elif self.healthy is not None:
                    torch.where(self.healthy, values, held, out=held)
        if self.moves:
            if "master" in self.states[0]:
                round_masters(self.stage.parameters, self.states)
            # Autograd does not see what the kernels write.
            torch.autograd.graph.increment_version(self.stage.parameters)

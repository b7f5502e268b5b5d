"""The step of all of an optimizer's matrices of fixed norm under Muon: bucket, formula, store."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from geobis.designs.stream import Stream
from geobis.geometry.layout import is_sharded
from geobis.kernels import backend, is_accelerated
from geobis.kernels.matrices import is_wrapper
from geobis.kernels.rotations import ANGLES
from geobis.optim.binding.checks import Checked
from geobis.optim.binding.members import State
from geobis.optim.guard import LARGEST_GRADIENT, Clearance
from geobis.optim.masters import Masters
from geobis.optim.tiled.bucket import Bucket, Part
from geobis.optim.tiled.shards import share_of
from geobis.optim.tiled.tiles import packed, unpacked
from geobis.optim.tiled.whiteners import are_new, whiteners_of
from geobis.updates import muon
from geobis.updates.scales import gain_factors
from geobis.updates.whitening import whiten

# The most entries in a bucket of several parts. On a CPU it then stays in cache. Where launches or
# collectives count for more, the larger limit bounds the memory of a step's temporaries.
ENTRIES, LARGE_ENTRIES = 2**20, 2**27
MOST_TILES = 4096
# New whiteners are corrected this often on their first tile, so that no step is an unwhitened one.
FIRST_ROUNDS = 16

States = Mapping[Tensor, State]


class TiledProgram:
    """Matrices of different groups share a bucket for as long as their settings are equal."""

    def __init__(self, members: Sequence[tuple[Checked, Any]], states: States) -> None:
        """Each member comes with its `BoundGroup`."""
        alike: dict[object, list[Checked]] = defaultdict(list)
        #: Each part, its group, and what it must share with the others of a bucket at every step.
        self._parts: list[tuple[Part, Any, object]] = []
        addresses = Counter[int]()
        for member, group in members:
            parameter = member.parameter
            alike[member.passes, parameter.dtype, parameter.device].append(member)
            # Weights that share memory must take turns.
            address = id(parameter) if is_wrapper(parameter) else parameter.data_ptr()
            addresses[address] += 1
            for part in _parts_of(member, states.get(parameter, {})):
                kind = _kind(part, group.group), addresses[address]
                self._parts.append((part, group, kind))
        self._parts.sort(key=lambda each: each[0].layout[:3])
        self._masters = list(map(Masters, alike.values()))
        self._buckets: dict[tuple[int, ...], list[Bucket]] = {}

    def run(self, states: States, gradients: Sequence[Tensor], clearance: Clearance) -> None:
        """Take the step."""
        for masters in self._masters:
            masters.begin(states, clearance)
        together: dict[object, list[int]] = defaultdict(list)
        for place, (part, group, kind) in enumerate(self._parts):
            new = are_new(part, states[part.member.parameter])
            together[kind, _settings(group), new].append(place)
        for places in map(tuple, together.values()):
            if places not in self._buckets:
                parts = [self._parts[place][0] for place in places]
                self._buckets[places] = list(map(Bucket, _bounded(parts)))
            for bucket in self._buckets[places]:
                _step(bucket, self._parts[places[0]][1], states, gradients, clearance)
        for masters in self._masters:
            masters.end(states)


def _parts_of(member: Checked, state: State) -> Iterator[Part]:
    parameter: Any = member.parameter
    # A loaded state may be whole.
    held = [state[key] for key in ("momentum", "master") if key in state]
    alike = is_sharded(parameter) and all(
        getattr(each, "placements", None) == parameter.placements for each in held
    )
    for each in member.passes:
        assert each.matrices is not None
        share = share_of(parameter, each.matrices, each.plan.tile_size) if alike else None
        yield Part(member, each, share)


def _kind(part: Part, options: Mapping[str, Any]) -> object:
    parameter, each, share = part.member.parameter, part.this_pass, part.share
    tensors = parameter.dtype, parameter.device, share and (share.group, share.piece)
    plan = each.plan.tile_size, each.plan.cell_size, each.plan.retraction
    return tensors, plan, each.constraint.radius, options.get("half_state"), options["seed"]


def _settings(group: Any) -> object:
    """What groups must agree in. A rate that is a tensor may change unseen in a CUDA graph."""
    if isinstance(lr := group.group["lr"], Tensor):
        return id(group)
    rule, adam = group.rule, group.rule.adam
    gain = group.group.get("gain") and (adam.decay, adam.second_decay, adam.eps)
    return lr * group.share, rule.decay, rule.nesterov, rule.maximize, gain


def _bounded(parts: Sequence[Part]) -> Iterator[Sequence[Part]]:
    """Runs of parts that are no larger than a bucket may be, or else single parts."""
    (member, first, share), begin, total = parts[0], 0, 0
    entries = LARGE_ENTRIES if share or is_accelerated(member.parameter) else ENTRIES
    most = min(entries // first.plan.tile_size**2, MOST_TILES)
    most *= share.group.size() if share else 1
    for place, part in enumerate(parts):
        total += part.this_pass.tile_count
        if total > most and place > begin:
            yield parts[begin:place]
            begin, total = place, part.this_pass.tile_count
    yield parts[begin:]


def _step(
    bucket: Bucket, group: Any, states: States, gradients: Sequence[Tensor], clearance: Clearance
) -> None:
    parts, first, rule = bucket.parts, bucket.parts[0].this_pass, group.rule
    own = [states[part.member.parameter] for part in parts]
    rounds = FIRST_ROUNDS if are_new(parts[0], own[0]) else 1
    owners = [None] * len(parts) if bucket.route is None else bucket.route.owners
    whiteners = list(map(whiteners_of, parts, own, owners))
    weights = [state.get("master", p.member.parameter) for p, state in zip(parts, own, strict=True)]
    momenta = _held(bucket, own, "momentum")
    taken = [gradients[part.member.place] for part in parts]
    operands = weights, momenta, [each.to_dense() if each.is_sparse else each for each in taken]
    # A GPU copies a list in one launch only if its tensors have one type.
    if len({each[0].dtype for each in operands}) == 1:
        stacks = list(bucket.read(*operands))
    else:
        stacks = [bucket.read(each)[0] for each in operands]
    old_weights, old_momentum, gradient = stacks
    gradient = -gradient if rule.maximize else gradient

    radius, has_gain = first.constraint.radius, group.group.get("gain")
    radii = [] if radius or has_gain else [each.view(-1) for each in _held(bucket, own, "radius")]
    old_radii = torch.cat(radii) if radii else torch.full_like(bucket.tiling.goals, radius or 0)
    old_whiteners = torch.cat(whiteners).to(bucket.dtype)

    state = muon.State(old_momentum, unpacked(old_whiteners), old_radii)
    lr = _straight(group.lr, first.plan.retraction)
    settings = muon.Settings(lr, rule.decay, rule.nesterov, bool(radius))
    draws = _draws(bucket, own, group.group["seed"], rounds, clearance)
    routed = whiten if bucket.route is None else partial(bucket.route.whiten, whiten)
    new_weights, state = muon.whitened_step(
        old_weights, gradient, state, bucket.tiling, draws, settings, routed
    )
    if has_gain:
        new_weights *= _gains(bucket, own, group, old_weights, stacks[2], clearance)

    bucket.write(weights, _if_healthy(clearance, new_weights, old_weights))
    bucket.write(momenta, _if_healthy(clearance, state.momentum, old_momentum))
    _store(whiteners, _if_healthy(clearance, packed(state.whiteners), old_whiteners))
    if radii:
        _store(radii, _if_healthy(clearance, state.radii, old_radii))


def _held(bucket: Bucket, states: Sequence[State], name: str) -> list[Tensor]:
    """Each part's state of this name, which starts as zeros in memory of its own."""
    tensors = []
    for (checked, each, _), state in zip(bucket.parts, states, strict=True):
        member = checked.member
        if name in member.slots and member.slots[name][0].shape is None:
            if name not in state:
                state[name] = each.for_state(member.parameter).to(member.type_of(name))
            tensors.append(state[name])
        else:
            if (key := each.key(name)) not in state:
                state[key] = torch.zeros(
                    member.slots[key][1], dtype=bucket.dtype, device=bucket.device
                )
            tensors.append(state[key])
    return tensors


def _if_healthy(clearance: Clearance, new: Tensor, old: Tensor) -> Tensor:
    return new if clearance.healthy is None else torch.where(clearance.healthy, new, old)


def _store(tensors: list[Tensor], joined: Tensor) -> None:
    torch._foreach_copy_(tensors, joined.split(list(map(len, tensors))))


def _straight(lr: Any, retraction: str) -> Any:
    """The length of the straight step that turns a weight as far as this retraction does."""
    if ANGLES[retraction] is torch.atan:
        return lr
    rate = lr if isinstance(lr, Tensor) else torch.tensor(lr, dtype=torch.float64, device="cpu")
    return ANGLES[retraction](rate).clamp(max=0.499 * math.pi).tan()


def _draws(
    bucket: Bucket, states: Sequence[State], seed: int, rounds: int, clearance: Clearance
) -> Tensor:
    """Cells that depend on the seed and the weight's step alone, and so on no bucket or shard."""
    stream = Stream(*((seed, state["step"]) for state in states), step=clearance.elapsed)
    like = torch.empty(0, dtype=bucket.dtype, device=bucket.device)
    side, size = bucket.side, bucket.parts[0].this_pass.plan.cell_size
    orders = backend(like).random_orders(stream.keys(), rounds, side, like, stream.turn)
    # Rows that fill no cell wait for another draw.
    cells = orders.view(-1, rounds, side)[..., : side - side % size].unflatten(2, (-1, size))
    return cells[bucket.part_of_tile].transpose(0, 1)


def _gains(
    bucket: Bucket,
    states: Sequence[State],
    group: Any,
    weights: Tensor,
    gradients: Tensor,
    clearance: Clearance,
) -> Tensor:
    """Step each matrix's gain, and give the factor of each tile."""
    squares, slopes = bucket.tiling.measure(weights, gradients)
    names = "gain_momentum", "gain_rms", "reset_step"
    means, sizes, resets = ([each.view(-1) for each in _held(bucket, states, n)] for n in names)
    ages = bucket.by_matrix([state["step"] for state in states]) - torch.cat(resets)
    ages = ages if clearance.elapsed is None else ages + clearance.elapsed
    mean, size = torch.cat(means), torch.cat(sizes)
    slopes = slopes.clamp(-LARGEST_GRADIENT, LARGEST_GRADIENT).to(mean.dtype)
    logarithms = group.lr * group.rule.adam.relative_gain_step(slopes, mean, size, ages)
    for held, new in ((means, mean), (sizes, size)):
        _store(held, _if_healthy(clearance, new, torch.cat(held)))
    dtype = bucket.parts[0].member.parameter.dtype
    return bucket.tiling.spread(
        gain_factors(logarithms, squares.sqrt().to(mean.dtype), dtype), weights
    )

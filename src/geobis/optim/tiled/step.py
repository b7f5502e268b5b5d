"""Muon's step on all matrices of fixed norm: gather tiles, apply the formula, and write back."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from geobis.designs.stream import Stream
from geobis.kernels import is_accelerated
from geobis.kernels.matrices import is_wrapper
from geobis.kernels.operands import gated
from geobis.kernels.rotations import ANGLES
from geobis.layout import is_sharded
from geobis.optim.guard import LARGEST_GRADIENT
from geobis.optim.inputs import StepInputs
from geobis.optim.masters import Masters
from geobis.optim.tiled.bucket import Part, TileBucket
from geobis.optim.tiled.shards import share_of
from geobis.optim.tiled.tiles import drawn_cells, packed, unpacked
from geobis.optim.tiled.whiteners import are_new, whiteners_of
from geobis.optim.weights import State, States, Weight
from geobis.optim.writes import Change
from geobis.updates import muon
from geobis.updates.scales import gain_factors
from geobis.updates.whitening import whiten

# The most entries in a bucket of several parts. A bucket of this size stays in a processor's cache.
ENTRIES = 2**20
# On a GPU, or on shards, having few buckets matters more than the cache. These limits only bound a
# step's memory.
LARGE_ENTRIES = 2**27
MOST_TILES = 4096
# New whiteners are corrected this often in their first step, so that this step is whitened too.
FIRST_ROUNDS = 16


class TiledWeights:
    """Matrices of different groups share a bucket for as long as their settings are equal."""

    def __init__(
        self, weights: Sequence[Weight], states: States, changes: Mapping[Tensor, Change]
    ) -> None:
        alike: dict[object, list[Weight]] = defaultdict(list)
        #: Each part, with a key that never changes. Only parts with equal keys may share a bucket.
        self._parts: list[tuple[Part, object]] = []
        turns = Counter[int]()
        for weight in weights:
            parameter = weight.parameter
            alike[weight.plans, parameter.dtype, parameter.device].append(weight)
            # Weights that share memory must take turns.
            address = id(parameter) if is_wrapper(parameter) else parameter.data_ptr()
            turns[address] += 1
            for part in _parts_of(weight, states.get(parameter, {})):
                self._parts.append((part, (_kind(part), turns[address])))
        self._parts.sort(key=lambda each: each[0].layout[:3])
        self._masters = [Masters(like, changes) for like in alike.values()]
        self._buckets: dict[tuple[int, ...], list[TileBucket]] = {}

    def step(self, inputs: StepInputs) -> dict[str, float]:
        """Sort the parts by their present settings, and step each bucket."""
        for masters in self._masters:
            masters.begin(inputs)
        together: dict[object, list[int]] = defaultdict(list)
        for place, (part, kind) in enumerate(self._parts):
            is_new = are_new(part, inputs.states[part.weight.parameter])
            together[kind, _settings(part.weight, inputs), is_new].append(place)
        for places in map(tuple, together.values()):
            if places not in self._buckets:
                parts = [self._parts[place][0] for place in places]
                self._buckets[places] = [TileBucket(some) for some in _bounded(parts)]
            for bucket in self._buckets[places]:
                _step(bucket, inputs)
        for masters in self._masters:
            masters.end(inputs)
        return {}


def _parts_of(weight: Weight, state: State) -> Iterator[Part]:
    parameter: Any = weight.parameter
    # A loaded state may be whole, and then the weight is gathered too.
    held = [state[key] for key in ("momentum", "master") if key in state]
    stays_sharded = is_sharded(parameter) and all(
        getattr(tensor, "placements", None) == parameter.placements for tensor in held
    )
    for plan in weight.plans:
        assert plan.tiled is not None
        share = share_of(parameter, plan.tiled, plan.tile_size) if stays_sharded else None
        yield Part(weight, plan, share)


def _kind(part: Part) -> object:
    weight, plan, share = part
    storage = weight.parameter.dtype, weight.parameter.device, share and (share.group, share.piece)
    sizes = plan.tile_size, plan.cell_size, plan.retraction, weight.constraint.radius
    return storage, sizes, weight.options.get("half_state"), weight.options["seed"]


def _settings(weight: Weight, inputs: StepInputs) -> object:
    """The hyperparameters in which the weights of a bucket must agree."""
    # A rate that is a tensor may change unseen in a CUDA graph.
    if isinstance(weight.options["lr"], Tensor):
        return weight.group, weight.rate_share
    rule: Any = inputs.rules[weight.group]
    gain = weight.options.get("gain") and (rule.adam.decay, rule.adam.second_decay, rule.adam.eps)
    rate = weight.options["lr"] * weight.rate_share
    return rate, rule.decay, rule.nesterov, rule.maximize, gain


def _bounded(parts: Sequence[Part]) -> Iterator[Sequence[Part]]:
    """Cut the parts into runs that each fit a bucket. A part that is too large stands alone."""
    weight, plan, share = parts[0]
    entries = LARGE_ENTRIES if share or is_accelerated(weight.parameter) else ENTRIES
    most = min(entries // plan.tile_size**2, MOST_TILES)
    if share:
        most *= share.group.size()
    begin = total = 0
    for place, part in enumerate(parts):
        total += part.plan.tile_count
        if total > most and place > begin:
            yield parts[begin:place]
            begin = place
            total = part.plan.tile_count
    yield parts[begin:]


def _step(bucket: TileBucket, inputs: StepInputs) -> None:
    parts = bucket.parts
    first, plan, _ = parts[0]
    rule: Any = inputs.rules[first.group]
    lr = inputs.rate_of(first)
    radius = first.constraint.radius
    has_gain = first.options.get("gain")
    states = [inputs.states[part.weight.parameter] for part in parts]
    rounds = FIRST_ROUNDS if are_new(parts[0], states[0]) else 1

    # Gather.
    pairs = zip(parts, states, strict=True)
    weights = [state.get("master", part.weight.parameter) for part, state in pairs]
    momenta = bucket.state(states, "momentum")
    gradients = [inputs.gradients[part.weight.parameter] for part in parts]
    old_weights, old_momentum, gradient = bucket.read(weights, momenta, gradients)
    whiteners = list(map(whiteners_of, parts, states, bucket.owners))
    old_whiteners = torch.cat(whiteners).to(bucket.dtype)
    radii = [] if radius or has_gain else bucket.numbers(states, "radius")
    old_radii = torch.cat(radii) if radii else torch.full_like(bucket.tiling.goals, radius or 0)

    new_weights, state = muon.whitened_step(
        old_weights,
        -gradient if rule.maximize else gradient,
        muon.State(old_momentum, old_whiteners, old_radii),
        bucket.tiling,
        _draws(bucket, states, rounds, inputs.elapsed),
        muon.Settings(_straight(lr, plan.retraction), rule.decay, rule.nesterov, bool(radius)),
        _whiten if bucket.route is None else partial(bucket.route.whiten, _whiten),
    )
    if has_gain:
        new_weights *= _gains(bucket, states, old_weights, gradient, inputs)

    # Scatter.
    bucket.write(weights, gated(inputs.healthy, new_weights, old_weights))
    bucket.write(momenta, gated(inputs.healthy, state.momentum, old_momentum))
    _store(whiteners, gated(inputs.healthy, state.whiteners, old_whiteners))
    if radii:
        _store(radii, gated(inputs.healthy, state.radii, old_radii))


def _whiten(tiles: Tensor, whiteners: Tensor, draws: Tensor) -> tuple[Tensor, Tensor]:
    """`whiten`, for packed whiteners. A CPU takes only a few tiles at a time.

    Whitening makes many temporaries of its tiles' size. The allocator reuses small ones, but gets
    each large one as new pages from the system, which takes about as long as the products.
    """
    count = max(ENTRIES // tiles.shape[-1] ** 2, 1)
    if is_accelerated(tiles) or len(tiles) <= count:
        direction, corrected = whiten(tiles, unpacked(whiteners), draws)
        return direction, packed(corrected)
    direction, corrected = torch.empty_like(tiles), torch.empty_like(whiteners)
    for begin in range(0, len(tiles), count):
        some = slice(begin, begin + count)
        direction[some], corrected[some] = _whiten(tiles[some], whiteners[some], draws[:, some])
    return direction, corrected


def _store(tensors: list[Tensor], joined: Tensor) -> None:
    torch._foreach_copy_(tensors, joined.split([len(tensor) for tensor in tensors]))


def _straight(lr: Any, retraction: str) -> Any:
    """The length of the straight step that turns a weight as far as this retraction does."""
    if ANGLES[retraction] is torch.atan:
        return lr
    rate = lr if isinstance(lr, Tensor) else torch.tensor(lr, dtype=torch.float64, device="cpu")
    return ANGLES[retraction](rate).clamp(max=0.499 * math.pi).tan()


def _draws(
    bucket: TileBucket, states: Sequence[State], rounds: int, elapsed: Tensor | None
) -> Tensor:
    """Each tile's cells. They depend only on the seed and on the weight's step count."""
    weight, plan, _ = bucket.parts[0]
    stream = Stream(*((weight.options["seed"], state["step"]) for state in states), step=elapsed)
    like = torch.empty(0, dtype=bucket.dtype, device=bucket.device)
    cells = drawn_cells(stream, rounds, plan.tile_size, plan.cell_size, like)
    return cells[bucket.part_of_tile].transpose(0, 1)


def _gains(
    bucket: TileBucket,
    states: Sequence[State],
    weights: Tensor,
    gradients: Tensor,
    inputs: StepInputs,
) -> Tensor:
    """Step each matrix's gain, and give the factor of each tile."""
    first = bucket.parts[0].weight
    rule: Any = inputs.rules[first.group]
    resets = torch.cat(bucket.numbers(states, "reset_step"))
    ages = bucket.by_matrix([state["step"] for state in states]) - resets
    if inputs.elapsed is not None:
        ages = ages + inputs.elapsed
    held_means = bucket.numbers(states, "gain_momentum")
    held_sizes = bucket.numbers(states, "gain_rms")
    means, sizes = torch.cat(held_means), torch.cat(held_sizes)

    squares, slopes = bucket.tiling.measure(weights, gradients)
    slopes = slopes.clamp(-LARGEST_GRADIENT, LARGEST_GRADIENT).to(means.dtype)
    logarithms = inputs.rate_of(first) * rule.adam.scalar_step(slopes, means, sizes, ages)
    for held, new in ((held_means, means), (held_sizes, sizes)):
        _store(held, gated(inputs.healthy, new, torch.cat(held)))
    factors = gain_factors(logarithms, squares.sqrt().to(means.dtype), first.parameter.dtype)
    return bucket.tiling.spread(factors, weights)

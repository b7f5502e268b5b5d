"""Muon's step on matrices of a fixed Frobenius norm, which are given as one stack of tiles."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from geobis.kernels.operands import AllReduce
from geobis.updates.scales import kept_radii
from geobis.updates.whitening import alone, whiten

# Nesterov's look-ahead adds the newest gradient to the momentum once. Ours adds it this many times.
# The step then answers quickly, and the momentum can afford a longer memory.
LEAD = 2.0
# A matrix has finished growing once its norm is this share of its goal. Drift and rounding never
# take a grown matrix back below that.
ARRIVED = 0.9995


class Tiling(NamedTuple):
    """Which tiles make up each matrix.

    The floating-point fields, and the sums that the methods return, have the device's widest type,
    so that the squared norm of any weight fits.
    """

    #: The matrix of each tile.
    matrix: Tensor
    #: Each row of `tiles` lists one matrix's tiles, padded to a common length. `real` has a 1 for
    #: each true tile, and a 0 for the padding.
    tiles: Tensor
    real: Tensor
    #: The norm into which each matrix grows, or 0.
    goals: Tensor
    #: A gradient's tangent part is only rounding if its 1-norm is below this times the norm of
    #: the normal part.
    rounding: Tensor
    all_reduce: AllReduce = alone

    def sums(self, *numbers: Tensor) -> Tensor:
        """Sum each argument, which has a number for each tile, over the tiles of each matrix."""
        return self.all_reduce((torch.stack(numbers)[:, self.tiles] * self.real).sum(2))

    def measure(self, weights: Tensor, gradients: Tensor) -> Tensor:
        """Each weight's squared norm, and its inner product with its gradient."""
        norms = torch.linalg.vector_norm(weights, dim=(1, 2), dtype=self.real.dtype)
        return self.sums(norms.square(), dot(gradients, weights))

    def spread(self, numbers: Tensor, stack: Tensor) -> Tensor:
        """Repeat each matrix's number for each of its tiles, shaped to multiply `stack`."""
        return numbers.to(stack.dtype)[..., self.matrix, None, None]


class State(NamedTuple):
    momentum: Tensor
    whiteners: Tensor
    radii: Tensor


class Settings(NamedTuple):
    lr: float | Tensor
    momentum: float
    nesterov: bool = True
    #: Whether the user set the radii. If not, a weight that other code rescales keeps its new norm.
    radii_are_given: bool = False


def whitened_step(
    weights: Tensor,
    gradients: Tensor,
    state: State,
    tiling: Tiling,
    draws: Tensor,
    settings: Settings,
    whiten: Callable[[Tensor, Tensor, Tensor], tuple[Tensor, Tensor]] = whiten,
) -> tuple[Tensor, State]:
    """The weights and the state after one step."""
    squares, slopes = tiling.measure(weights, gradients)
    norms = squares.sqrt()
    radii = state.radii if settings.radii_are_given else kept_radii(state.radii, norms)
    # A matrix is unconstrained while it grows, so its gradient then has no normal part.
    growing = norms <= ARRIVED * tiling.goals
    normal = (slopes / squares).masked_fill(growing, 0)

    # An entry with no gradient, such as one of a dead row, is never turned.
    idle = gradients == 0
    tangent = gradients.addcmul(weights, tiling.spread(normal, weights), value=-1)
    tangent.masked_fill_(idle, 0)
    momentum = tangent.add(state.momentum, alpha=settings.momentum)
    followed = momentum
    if settings.nesterov:
        followed = tangent.add(momentum, alpha=settings.momentum / LEAD)

    direction, whiteners = whiten(followed, state.whiteners, draws)
    direction.masked_fill_(idle, 0)

    # Whitening makes a full step out of anything, so a matrix with no tangent gradient is left
    # where it is.
    tangent_sizes = torch.linalg.vector_norm(tangent, 1, (1, 2))
    tile_products = dot(direction, direction), dot(direction, weights)
    sizes, *products = tiling.sums(tangent_sizes, *tile_products)
    moves = sizes > normal.abs() * norms * tiling.rounding
    targets = tiling.goals.where(growing, radii)
    factors = retraction(squares, products, targets, growing, moves, settings.lr)
    keep, push = tiling.spread(factors, weights)
    return (weights * keep).addcmul_(direction, push), State(momentum, whiteners, radii)


def retraction(
    squares: Tensor,
    products: list[Tensor],
    targets: Tensor,
    growing: Tensor,
    moves: Tensor,
    lr: float | Tensor,
) -> Tensor:
    """The factors `keep` and `push` in the new weight keep·W + push·D, for a direction D.

    W goes straight along −D's tangent part, by `lr` times its target norm, and is scaled back to
    that norm. A weight that is growing follows all of −D, and is scaled only if it passes its
    target. `squares` is ⟨W, W⟩, and `products` has ⟨D, D⟩ and ⟨D, W⟩.
    """
    direction_squares, overlaps = products
    normal = (overlaps / squares).masked_fill(growing, 0)
    tangent_squares = direction_squares.addcmul(normal, overlaps, value=-1)
    lengths = targets * -lr
    push = lengths * tangent_squares.rsqrt()
    reached = squares.addcmul(lengths, lengths).addcmul(push, overlaps * growing, value=2)
    scales = targets * reached.rsqrt()
    scales = scales.masked_fill(growing & (scales > 1), 1)
    push = push * scales
    # This test also fails for a rate of zero, and for a direction of zeros, whose push is NaN.
    moves = moves & (push < 0)
    keep = scales.addcmul(push, normal, value=-1)
    return torch.stack([keep.where(moves, 1), push.where(moves, 0)])


def dot(left: Tensor, right: Tensor) -> Tensor:
    """The inner product of each pair of tiles."""
    return (left * right).sum((1, 2))

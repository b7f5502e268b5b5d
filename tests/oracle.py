"""The whole step as the manual writes it: dense, in float64, and one matrix at a time.

It shares no formula with the library. It takes only the draws, the probes and the quintics from
there, as data, and those have tests of their own.
"""

from itertools import product

import numpy
import torch

from geobis.blocks.probes import probes
from geobis.designs.stream import Stream
from geobis.kernels.reference import random_orders
from geobis.kernels.signs import QUINTICS


def generator(vectors, point):
    product = vectors @ point.mH
    return product - product.mH


def tangent_squares(vectors, point, step, pooled):
    """v for each row, from the generator's rows."""
    rows = len(point)
    squares = (generator(vectors, point) @ probes(rows, step, point).T).square().mean(1)
    squares = squares / (2 * (rows - 1) * point.square().sum(1).mean())
    return squares.mean().expand(rows) if pooled else squares


def sign(matrix):
    """By the singular values, where the library takes products."""
    left, values, right = torch.linalg.svd(matrix, full_matrices=False)
    values = values / values.norm(4).clamp(min=1e-300)
    for a, b, c in QUINTICS:
        values = a * values + b * values**3 + c * values**5
    return left * values @ right


def cells_of(rows, cell_size, name):
    if not cell_size:
        return [torch.arange(rows)]
    cells = -(-rows // cell_size)
    order = random_orders(Stream(name).keys(), 1, rows, torch.zeros(1))[0]
    return [order[cell * rows // cells : (cell + 1) * rows // cells] for cell in range(cells)]


def pair_weights(rows, cell_size, name):
    """For each pair, 1 / its probability if it shares a cell, and otherwise 0."""
    home = torch.empty(rows)
    for number, cell in enumerate(cells_of(rows, cell_size, name)):
        home[cell] = number
    together = (home[:, None] == home).fill_diagonal_(False).double()
    return together * rows * (rows - 1) / together.sum()


def rotation(skew, retraction):
    identity = torch.eye(len(skew), dtype=skew.dtype)
    if retraction == "exp":
        return skew.matrix_exp()
    return torch.linalg.solve(identity - skew / 2, identity + skew / 2)


class SGD:
    def __init__(self, momentum=0.0, nesterov=False):
        self.decay, self.nesterov, self.mean = momentum, nesterov, 0

    def generator(self, point, mean, gradient, step, side, tall):
        """Ω, and what the momentum would become."""
        followed = stored = self.decay * mean + gradient
        if self.nesterov:
            followed = gradient + self.decay * stored
        if tall:
            followed = 2 * followed - point @ point.T @ followed
        return generator(followed, point) / 2, stored


class Muon(SGD):
    def __init__(self, momentum=0.95, nesterov=True):
        super().__init__(momentum, nesterov)

    def generator(self, point, mean, gradient, step, side, tall):
        return super().generator(point, mean, gradient, step, side, False)


class Adam:
    """Its mean is kept corrected for bias."""

    def __init__(self, betas=(0.9, 0.999), memory=0.0):
        self.betas, self.memory, self.squares, self.pace = betas, memory, [0, 0], 1.0

    def generator(self, point, mean, gradient, step, side, tall):
        (first, second), (rows, columns) = self.betas, point.shape
        newest = tangent_squares(gradient, point, step, tall)
        self.squares[side] = second * self.squares[side] + (1 - second) * newest
        squares = self.squares[side] / (1 - second**step)
        if step % 16 == 0 and side == 0:
            signal = float(tangent_squares(mean, point, step, tall).sum() / newest.sum())
            fall = float(squares.sum() / newest.sum())
            self.pace = max(0.4 * signal / (1 - first), (fall / 10) ** 2)
        least = max(1 - min(self.memory, second), 2 / step) / (1 - first)
        pace = min(max(self.pace, least), 1)
        usual = mean.lerp(gradient, (1 - first) / (1 - first**step))
        followed = usual.lerp(gradient, (1 - pace) * (1 - first))
        factor = (1 + columns / rows) / 2 if tall else point.square().sum(1).mean()
        scales = (squares.sqrt() + 1e-8) * factor**0.5
        return generator(followed, point) / scales.hypot(scales[:, None]), mean.lerp(usual, pace)


def run(start, gradients, rule, lr, side=None, cell_size=None, retraction="cayley"):
    """The weight after a step on each gradient: orthogonal, or isospectral if a side is given."""
    turns = {"input": [True], "output": [False], "both": [True, False]}.get(side)
    turns = turns or [start.shape[0] < start.shape[1]]
    tall = side is None and start.shape[0] != start.shape[1]
    point, mean = start.double(), torch.zeros_like(start).double()
    for step, gradient in enumerate(gradients.double(), 1):
        for index, turn in enumerate(turns):
            point, mean, gradient = (part.T if turn else part for part in (point, mean, gradient))
            skew, stored = rule.generator(point, mean, gradient, step, index, tall)
            if index == len(turns) - 1:
                mean = stored
            if isinstance(rule, Muon):
                whole, skew = skew, torch.zeros_like(skew)
                for cell in cells_of(len(point), cell_size, (0, 0, index, step)):
                    skew[cell[:, None], cell] = sign(whole[cell[:, None], cell])
            elif cell_size:
                skew = skew * pair_weights(len(point), cell_size, (0, 0, index, step))
            turned = (rotation(-lr * skew, retraction) @ part for part in (point, mean, gradient))
            point, mean, gradient = (part.T if turn else part for part in turned)
    return point


def run_muon_on_spheres(start, gradients, lr, cell_size=None):
    """The same under Muon, for a table whose rows keep their norms."""
    radii = start.double().norm(dim=1, keepdim=True)
    point, mean = start / radii, 0

    def tangent(vectors):
        return vectors - point * (point * vectors).sum(1, keepdim=True)

    for step, gradient in enumerate(gradients.double(), 1):
        mean = 0.95 * mean + tangent(gradient)
        followed, signs = tangent(gradient) + 0.95 * mean, torch.zeros_like(point)
        for cell in cells_of(len(point), cell_size, (0, 0, 0, step)):
            signs[cell] = sign(followed[cell])
        move = tangent(signs) * (-lr * point.norm() / tangent(signs).norm())
        quarter = move.square().sum(1, keepdim=True) / 4
        point = ((1 - quarter) * point + move) / (1 + quarter)
    return point * radii


def corrected_whitener(whitener, whitened, cells):
    """Also the number of rows that are not zero, and the whitened matrix with its cells damped."""
    side, lengths = len(whitener), whitened[cells.flatten()].square().sum(1)
    # The decomposition below leaves some rounding in the rows of zeros.
    lines = int((lengths > 1e-20 * lengths.max()).sum())
    mean = float(lengths.sum()) / max(lines, 1) or 1.0
    corrected, damped = whitener.clone(), whitened.clone()
    for cell in cells:
        gram = whitened[cell] @ whitened[cell].T / mean
        target = ((gram.diag() > 1e-20) & (whitener.diag()[cell] < 2.5)).double().diag()
        values, vectors = torch.linalg.eigh(gram + torch.eye(len(cell)))
        # The inverse, but for Chebyshev's residual of degree 8 on [1/32, 1].
        chebyshev = numpy.polynomial.Chebyshev.basis(8, domain=[1 / 32, 1])
        residual = torch.tensor(chebyshev((values / values.norm()).numpy()) / chebyshev(0))
        inverse = vectors * (1 - residual) / values @ vectors.T
        corrected[cell] += 0.4 * inverse @ (target - gram) @ whitener[cell]
        damped[cell] = 2 * inverse @ whitened[cell]
    corrected = corrected + corrected.T
    settled = (corrected * side**0.5 / corrected.norm()).lerp(torch.eye(side).double(), 0.008)
    return settled, lines, damped


def drawn_cells(stream, rounds, side, size):
    orders = random_orders(stream.keys(), rounds, side, torch.ones(1), stream.turn)
    return orders[:, : side // size * size].view(rounds, -1, size)


def run_muon_on_a_fixed_norm(start, gradients, lr, side, cell_size=None, grow_to=0.0, decay=0.95):
    """The whitened step, for one matrix, tile by tile."""
    weight, mean, goal = start.double(), 0, grow_to * start.numel() ** 0.5
    corners = list(product(*(range(0, length, side) for length in start.shape)))
    whiteners = {corner: [torch.eye(side).double()] * 2 for corner in corners}
    for step, gradient in enumerate(gradients.double(), 1):
        growing, unit = weight.norm() <= 0.9995 * goal, weight / weight.norm()
        gradient = gradient if growing else gradient - unit * (unit * gradient).sum()
        mean = decay * mean + gradient
        followed = torch.nn.functional.pad(2 * gradient + decay * mean, (0, side, 0, side))
        stream, size = Stream((0, step)), cell_size or max(side // 4, 2)
        draws = drawn_cells(stream, 16 if step == 1 else 1, side, size)
        for top, left in corners:
            tile = followed[top : top + side, left : left + side]
            for cells in draws:
                one, other = whiteners[top, left]
                whitened = one @ tile @ other
                one, rows, damped = corrected_whitener(one, whitened, cells)
                other, columns, _ = corrected_whitener(other, whitened.T, cells)
                whiteners[top, left] = one, other
            tile.copy_(damped * (rows * columns) ** 0.5 / damped.norm())
        direction = followed[: start.shape[0], : start.shape[1]]
        if growing:
            weight = weight - lr * goal * direction / direction.norm()
            weight = weight * min(1, goal / weight.norm())
        else:
            direction = direction - unit * (unit * direction).sum()
            moved = unit - lr * direction / direction.norm()
            weight = moved / moved.norm() * weight.norm()
    return weight


def run_whitened_head(start, gradients, lr, betas, weight_decay=0.0):
    weight, mean, squares, width = start.double(), 0, 0, start.shape[1]
    whitener, (first, second) = torch.eye(width).double(), betas
    for step, gradient in enumerate(gradients.double(), 1):
        mean = first * mean + (1 - first) * gradient
        squares = second * squares + (1 - second) * gradient.square().mean(1, keepdim=True)
        divisors = (squares / (1 - second**step)).sqrt() + 1e-8
        followed = (first * mean + (1 - first) * gradient) / divisors
        whitened = followed @ whitener
        (cells,) = drawn_cells(Stream((0,), step=torch.tensor(step)), 1, width, width // 4)
        whitener, *_ = corrected_whitener(whitener, whitened.T, cells)
        direction = whitened * followed.norm() / whitened.norm()
        weight = weight - lr * (direction + weight_decay * weight)
    return weight

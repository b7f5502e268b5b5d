"""The whole step as the manual writes it: dense, in float64, and one matrix at a time.

It shares no formula with the library. It takes only the draws, the probes and the quintics from
there, as data, and those have tests of their own.
"""

import torch

from geobis.designs.stream import Stream
from geobis.geometry.probes import probes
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


def run_muon_on_spheres(start, gradients, lr, axes=(0, 1), cell_size=None):
    """The same under Muon, for a weight whose norms over these axes are fixed."""
    radii = start.double().norm(dim=axes, keepdim=True)
    point, mean = start / radii, 0

    def tangent(vectors):
        return vectors - point * (point * vectors).sum(axes, keepdim=True)

    for step, gradient in enumerate(gradients.double(), 1):
        mean = 0.95 * mean + tangent(gradient)
        followed, signs = tangent(gradient) + 0.95 * mean, torch.zeros_like(point)
        for cell in cells_of(len(point), cell_size, (0, 0, 0, step)):
            signs[cell] = sign(followed[cell])
        move = tangent(signs) * (-lr * point.norm() / tangent(signs).norm())
        quarter = move.square().sum(axes, keepdim=True) / 4
        point = ((1 - quarter) * point + move) / (1 + quarter)
    return point * radii


def run_muon_on_a_fixed_norm(start, gradients, lr, cell_size=None, grow_to=0.0, decay=0.95):
    """The whitened step, for one matrix."""
    tall = start.shape[0] > start.shape[1]
    weight, gradients = (part.double().mT if tall else part.double() for part in (start, gradients))
    side, mean, goal = len(weight), 0, grow_to * start.numel() ** 0.5
    whitener = identity = torch.eye(side).double()
    for step, gradient in enumerate(gradients, 1):
        growing, unit = weight.norm() ** 2 < 0.999 * goal**2, weight / weight.norm()
        gradient = gradient if growing else gradient - unit * (unit * gradient).sum()
        mean = decay * mean + gradient
        whitened, corrected = whitener @ (gradient + decay * mean), whitener.clone()
        signs = torch.zeros_like(weight)
        for cell in cells_of(side, cell_size, (0, 0, 0, step)):
            signs[cell], own = sign(whitened[cell]), identity[: len(cell), : len(cell)]
            gram = whitened[cell] @ whitened[cell].T * side / whitened.square().sum()
            factor = torch.linalg.solve(own + gram, own + gram + 0.4 * (own - gram))
            corrected[cell] = factor @ whitener[cell]
        if cell_size:
            corrected = corrected + corrected.T
            whitener = (corrected * side**0.5 / corrected.norm()).lerp(identity, 0.008)
        squares = signs.square().sum(0)
        signs /= (squares + squares.mean() / 100).sqrt()
        if growing:
            weight = weight - lr * goal * signs / signs.norm()
            weight = weight * min(1, goal / weight.norm())
        else:
            signs -= unit * (unit * signs).sum()
            move, quarter = -lr * signs / signs.norm(), lr**2 / 4
            weight = ((1 - quarter) * unit + move) / (1 + quarter) * weight.norm()
    return weight.T if tall else weight

"""Choosing the bases that lower the cost of rounding."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from geobis.recipes.muon import Muon
from geobis.recipes.rotating.bases import (
    balancing_matrices,
    balancing_scales,
    dual,
    keeping_the_mean,
    mapped,
)
from geobis.recipes.rotating.decoders import Decoder, Matrix
from geobis.recipes.rotating.folding import Bases
from geobis.recipes.rotating.hadamard import hadamard, sylvester
from geobis.recipes.rotating.objectives import (
    ROWS,
    Directions,
    Draws,
    Formats,
    Product,
    WeightRows,
    Writer,
    rounding_cost,
)
from geobis.recipes.rotating.samples import Samples

RATE = 0.05
MOMENTUM = 0.9
SCALES_RATE = 0.05
# A head's rotation and a layer's scales are small, and get this share of the steps.
SMALL_SHARE = 0.01


def random_bases(decoder: Decoder, seed: int) -> Bases:
    """Hadamard matrices, for the stream and for each head."""
    passages = {}
    for number, branch in enumerate(decoder.branches):
        if (passage := branch.passage) and (size := passage.head_size):
            heads = len(passage.rows) // size
            seeds = range(seed + number * heads, seed + (number + 1) * heads)
            matrices = [hadamard(size, each, dtype=torch.float64) for each in seeds]
            passages[number] = torch.stack(matrices)
    if not decoder.stream_turns:
        return Bases(None, {}, passages)
    stream = hadamard(decoder.table.weight.shape[1], seed, dtype=torch.float64)
    return Bases(_allowed(decoder, stream), {}, passages)


def _allowed(decoder: Decoder, rotation: Tensor) -> Tensor:
    return keeping_the_mean(rotation) if decoder.family.centres else rotation


class Learner:
    """It holds a decoder's samples, and learns each kind of basis from them."""

    def __init__(self, decoder: Decoder, samples: Samples, steps: int, seed: int, bar: Any) -> None:
        self._decoder = decoder
        self._steps = steps
        self._few_steps = math.ceil(SMALL_SHARE * steps)
        self._seed = seed
        self._bar = bar
        self._draws = Draws(seed)
        self._readers: dict[int, Product] = {}
        self._passages: dict[int, Product] = {}
        self._writers: list[Writer] = []
        for number, branch in enumerate(decoder.branches):
            if branch.norm:
                self._readers[number] = self._product(
                    branch.readers, branch.norm.scales, samples.rows["stream", number], samples
                )
            if branch.passage:
                self._passages[number] = self._product(
                    branch.writers, None, samples.rows["passage", number], samples
                )
            slopes = Directions(samples.rows["output", number], self._draws)
            self._writers.append(Writer([each.weight for each in branch.writers], slopes))

    def _product(
        self, layers: list[Matrix], scales: Tensor | None, inputs: Tensor, samples: Samples
    ) -> Product:
        # The experts' outputs cannot be watched, so all rows of their branch count alike.
        is_watched = all(each.module in samples.powers for each in layers)
        slope_powers = [samples.powers[each.module] if is_watched else 1.0 for each in layers]
        weights = WeightRows([each.weight for each in layers], slope_powers, scales, self._draws)
        return Product(weights, Directions(inputs, self._draws))

    def candidates(self, random: Bases, formats: Formats, block: int | None) -> dict[str, Bases]:
        """By name. The first ones leave the stream unrotated, and so the embeddings tied."""
        alone = Formats(formats.weights, None)
        passages = self.passages(random, alone, block)
        found = {"scales for weights": Bases(None, self.norms(None, alone), passages)}
        if formats.activations:
            passages = self.passages(random, formats, block)
            found["scales for activations"] = Bases(None, self.norms(None, formats), passages)
        if self._decoder.stream_turns:
            stream = self.stream(formats)
            found["learnt rotation"] = Bases(stream, self.norms(stream, formats), passages)
        return found

    def stream(self, formats: Formats) -> Tensor:
        """Each step draws one layer that reads and one that writes, by their importance."""
        readers = list(self._readers.items())
        reading = torch.tensor([each.inputs.importance for _, each in readers]).cumsum(0)
        writing = torch.tensor([each.slopes.importance for each in self._writers]).cumsum(0)
        writers_share = float(writing[-1] / reading[-1].clamp(min=1e-30))

        def objective(rotation: Tensor) -> Tensor:
            rotation = _allowed(self._decoder, rotation)
            number, reader = readers[int(self._draws.places(reading, 1))]
            weights, inputs = (mapped(rows, rotation) for rows in reader.draw())
            if self._has_scales(number):
                scales = balancing_scales(weights, inputs)
                weights = weights / scales
                inputs = inputs * scales
            writer = self._writers[int(self._draws.places(writing, 1))]
            written = writer.cost(rotation, formats.weights, self._draws)
            read = rounding_cost(weights, inputs, formats)
            return read.to(rotation) + writers_share * written.to(rotation)

        # A trained stream keeps its outliers on a few axes, where the norms' scales can shrink
        # them.
        table = self._decoder.table.weight
        start = torch.eye(table.shape[1], dtype=torch.float32, device=table.device)
        steps = self._bar(range(self._steps), "The stream")
        return _allowed(self._decoder, self._descend(start, objective, steps))

    def _has_scales(self, number: int) -> bool:
        norm = self._decoder.branches[number].norm
        return norm is not None and hasattr(norm.module, "weight")

    def norms(self, stream: Tensor | None, formats: Formats) -> dict[int, Tensor]:
        """The norms' new scales, under this rotation."""
        found = {}
        for number in self._bar(list(filter(self._has_scales, self._readers)), "The norms"):
            weights, inputs = self._readers[number].draw(2 * ROWS)
            found[number] = self._scales(mapped(weights, stream), mapped(inputs, stream), formats)
        return found

    def passages(self, starts: Bases, formats: Formats, block: int | None) -> dict[int, Tensor]:
        """`block` is the size of the Hadamard matrices that will follow the MLPs' units."""
        found = {}
        for number, product in self._bar(self._passages.items(), "The heads and the MLPs"):
            if number in starts.passages:
                found[number] = self._heads(number, starts.passages[number], formats)
            else:
                after = None if block is None else sylvester(block)[None]
                weights, inputs = product.draw(2 * ROWS)
                found[number] = self._scales(weights, inputs, formats, after)
        return found

    def _heads(self, number: int, start: Tensor, formats: Formats) -> Tensor:
        """Balancing leaves both sides the least power, and a rotation then spreads it evenly."""
        product = self._passages[number]
        passage = self._decoder.branches[number].passage
        assert passage is not None
        weights, inputs = product.draw(4 * ROWS)
        # The values' own weights are rounded in the new basis too, so they count as its inputs do.
        columns = passage.source.weight.data[passage.rows].T.float()
        columns = nn.functional.normalize(columns)
        balance = balancing_matrices([weights], [inputs, columns], *start.shape[:2])
        inverse = dual(balance)

        def objective(rotations: Tensor) -> Tensor:
            weights, inputs = product.draw()
            weights = mapped(weights, inverse.to(rotations) @ rotations)
            inputs = mapped(inputs, balance.to(rotations) @ rotations)
            return rounding_cost(weights, inputs, formats)

        return balance @ self._descend(start.to(inputs), objective, range(self._few_steps))

    def _scales(
        self, weights: Tensor, inputs: Tensor, formats: Formats, after: Tensor | None = None
    ) -> Tensor:
        """Balanced powers are the start. Descent then minds the largest entries too."""
        logarithms = nn.Parameter(balancing_scales(weights, inputs).log())
        optimizer = torch.optim.Adam([logarithms], SCALES_RATE, (0.7, 0.99), eps=1e-30)
        for step in range(self._few_steps):
            optimizer.param_groups[0]["lr"] = SCALES_RATE * (1 - step / self._few_steps)
            some = slice(step % 4, None, 4)
            with torch.enable_grad():
                scales = logarithms.exp()
                sides = mapped(weights[some] / scales, after), mapped(inputs[some] * scales, after)
                cost = rounding_cost(*sides, formats)
                (logarithms.grad,) = torch.autograd.grad(cost, logarithms)
            optimizer.step()
        return (logarithms.data - logarithms.data.mean()).exp()

    def _descend(self, start: Tensor, objective: Callable[[Tensor], Tensor], steps: Any) -> Tensor:
        """A rotation, or a stack of them, after Muon's steps at a rate that falls to zero."""
        rotation = nn.Parameter(start.clone())
        optimizer = Muon([rotation], RATE, MOMENTUM, shape=rotation.shape, seed=self._seed)
        for step in steps:
            optimizer.param_groups[0]["lr"] = RATE * (1 - step / len(steps))
            with torch.enable_grad():
                (rotation.grad,) = torch.autograd.grad(objective(rotation), rotation)
            optimizer.step()
        # One Newton–Schulz step, since the drift would reach the logits.
        found = rotation.detach().cpu().double()
        return 1.5 * found - 0.5 * found @ (found.mT @ found)

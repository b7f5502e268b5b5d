"""Checks of a fast backend against the reference, shared by the CPU and GPU tests."""

import math

import pytest
import torch
from torch.testing import assert_close

from geobis.kernels import reference
from geobis.kernels.operands import CellStep, MomentumUpdate, Scale
from geobis.kernels.pairs import pair_count, pair_rows

SHAPES = [(1, 2, 1), (1, 7, 7), (3, 33, 17), (2, 18, 131), (1, 67, 1030)]


class Twins:
    """Subclasses give the fixtures `kernels` and `like`, a tensor of the type and device."""

    level_tolerance = 1e-9

    @staticmethod
    def random(like, *shape):
        return torch.randn(shape, dtype=torch.float64).to(like)

    def scale(self, like, count, rows):
        return Scale(*(self.random(like, count, rows).abs() + 0.1 for _ in "12"), 0.01)

    def in_order(self, first, second, angles, rows):
        return first, second, angles

    def test_random_numbers(self, kernels, like):
        for key in (0, 12345, 2**63 - 1):
            assert torch.equal(
                kernels.random_bits(key, 301, like), reference.random_bits(key, 301, like)
            )
        assert torch.equal(
            kernels.random_orders(7, 3, 19, like), reference.random_orders(7, 3, 19, like)
        )

    @pytest.mark.parametrize("size", [1, 1e-25, 1e25])
    @pytest.mark.parametrize("shape", SHAPES[:4])
    def test_row_sizes(self, kernels, like, shape, size):
        matrices = self.random(like, *shape) * size
        assert_close(kernels.row_sizes(matrices), reference.row_sizes(matrices), atol=0, rtol=1e-6)

    @pytest.mark.parametrize("bad", [math.nan, math.inf, -math.inf])
    def test_row_sizes_expose_bad_entries(self, kernels, like, bad):
        matrices = self.random(like, 3, 1030)
        matrices[0, 3] = matrices[2, 1029] = bad
        assert kernels.row_sizes(matrices).isfinite().tolist() == [False, True, False]

    @pytest.mark.parametrize("shape", SHAPES)
    def test_transpose(self, kernels, like, shape):
        source = self.random(like, *shape)
        target = like.new_empty(source.mT.shape)
        kernels.transpose(source, target)
        assert torch.equal(target, source.mT)

    @pytest.mark.parametrize("shape", SHAPES)
    def test_scores(self, kernels, like, shape):
        count, rows, _ = shape
        product, scale = self.random(like, count, rows, rows), self.scale(like, count, rows)
        norms, sizes, _ = self.scale(like, count, rows)
        for name, source in (("pair_scores", product), ("proxy_scores", sizes)):
            ours, twin = (
                getattr(module, name)(source, scale, norms) for module in (kernels, reference)
            )
            assert_close(ours, twin)

    @pytest.mark.parametrize("shape", SHAPES)
    def test_products_and_rotations(self, kernels, like, shape):
        count, rows, columns = shape
        point, momentum = (self.random(like, *shape) / columns**0.5 for _ in "12")
        drawn = torch.randperm(count * pair_count(rows))[:90].to(like.device)
        first, second = pair_rows(drawn, rows)
        operands = momentum, point, first, second
        assert_close(kernels.pair_products(*operands), reference.pair_products(*operands))
        angles, twin = self.random(like, len(drawn)).clamp(-1.5, 1.5), point.clone()
        kernels.rotate_pairs(point, first, second, angles)
        reference.rotate_pairs(twin, *self.in_order(first, second, angles, rows))
        assert_close(point, twin)

    @pytest.mark.parametrize("shape", SHAPES)
    def test_momentum(self, kernels, like, shape):
        momentum, gradient = (self.random(like, *shape) for _ in "12")
        pace = torch.rand(shape[0]).to(like)
        followed = 0.75 * momentum + 0.5 * gradient
        stored = 1.25 * momentum + pace[:, None, None] * (followed - 1.25 * momentum)
        for module in (kernels, reference):
            own = momentum.clone()
            update = MomentumUpdate(gradient, 0.75, 0.5, pace, 1.25)
            assert_close((module.update_momentum(own, update, None), own), (followed, stored))

    @pytest.mark.parametrize("pace", [None, 1.0, 0.0, "each"])
    @pytest.mark.parametrize(("shape", "cells"), list(zip(SHAPES, [1, 4, 2, 1, 2], strict=True)))
    def test_cell_step(self, kernels, like, shape, cells, pace):
        count, rows, columns = shape
        point, momentum, gradient = (self.random(like, *shape) / columns**0.5 for _ in "123")
        order, scale = reference.random_orders(1, count, rows, like), self.scale(like, count, rows)
        pace = torch.rand(count).to(like) if pace == "each" else pace
        update = None if pace is None else MomentumUpdate(gradient, 0.75, 0.5, pace, 1.25)
        weights = torch.arange(1.0, count + 1, dtype=torch.float64, device=like.device)
        results = []
        for module in (kernels, reference):
            step = CellStep(point.clone(), momentum.clone(), scale, order, weights, 0.1, update)
            module.step_cells(step, cells, "cayley")
            results.append((step.point, step.momentum))
        assert_close(*results)
        assert not torch.equal(results[0][0], point)

    @pytest.mark.parametrize("floor", [0.0, 0.002])
    @pytest.mark.parametrize("budget", [11, 700, 4999])
    def test_water_level_and_draw(self, kernels, like, budget, floor):
        scores = (self.random(like, 3, 4999) * 3).exp()
        scores[1, 100:], scores[2] = 0, 1
        levels = [module.water_level(scores, budget, floor) for module in (kernels, reference)]
        filled = [reference.fill(scores, level[:, None], least[:, None]) for level, least in levels]
        assert_close(*filled, rtol=self.level_tolerance, atol=0)
        draws = [
            module.draw_independently(scores, *levels[1], 99) for module in (kernels, reference)
        ]
        assert torch.equal(*draws)

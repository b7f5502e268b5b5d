"""Checks of a fast backend against the reference, shared by the CPU and GPU tests."""

import math
from itertools import product

import pytest
import torch
from torch.testing import assert_close

from geobis.kernels import reference
from geobis.kernels.matrices import Matrices
from geobis.kernels.operands import CellStep, Direction, Mix, RowStep
from geobis.kernels.pairs import pair_count, pair_rows
from geobis.manifolds import MANIFOLDS
from tests import oracle
from tests.covering import in_turn, pairs

SHAPES = [(1, 2, 1), (1, 7, 7), (3, 33, 17), (2, 18, 131), (1, 35, 1030)]


CELLS = [*zip(SHAPES, [1, 4, 2, 1, 2], strict=True), ((1, 139, 20), 2)]
CELL_STEPS = [
    ("none", 0.1, False),
    ("usual", 1e-3, False),
    ("two", 3.0, False),
    ("each", 0.1, False),
    ("two", 0.1, True),
]


def apart(stack, transposed=False):
    """A copy in which each matrix has a tensor of its own."""
    stored = stack.mT if transposed else stack
    parts = [matrix.clone(memory_format=torch.contiguous_format) for matrix in stored]
    return Matrices(parts, stack.shape, transposed)


def halved(like, stack):
    """Gradients of half precision go with float32 alone."""
    return stack.bfloat16() if like.dtype is torch.float32 else stack


class Twins:
    """Subclasses give the fixtures `kernels` and `like`, a tensor of the type and device."""

    level_tolerance = 1e-9

    @staticmethod
    def random(like, *shape):
        return torch.randn(shape, dtype=torch.float64).to(like)

    def scales(self, like, count, rows):
        return self.random(like, count, rows).abs() + 0.1

    def in_order(self, first, second, angles, rows):
        return first, second, angles

    def test_random_numbers(self, kernels, like):
        for key in (0, 12345, 2**63 - 1):
            assert torch.equal(
                kernels.random_bits(key, 301, like), reference.random_bits(key, 301, like)
            )
        for rows, turn in ((19, None), (70, torch.tensor(5.0).to(like))):
            arguments = [7, 2**63 - 2], 3, rows, like, turn
            orders = kernels.random_orders(*arguments)
            assert torch.equal(orders, reference.random_orders(*arguments))
        assert torch.equal(orders[:3], reference.random_orders([7], 18, 70, like)[15:])

    @pytest.mark.parametrize("half", [torch.bfloat16, torch.float16])
    def test_a_master_adopts_only_what_was_written(self, kernels, like, half):
        masters = torch.randn(3, 1, 20_003, device=like.device)
        # Ties of each type go to the even neighbour, and the last carries into the exponent.
        masters[0, 0, :5] = masters.new_tensor([2**-8, 3 * 2**-8, 2**-11, 3 * 2**-11, -1e-6]) + 1
        halves = masters.to(half)
        halves[1, 0, -1], halves[2, 0, 5] = 7.0, 0.5
        expected = masters.clone()
        expected[1, 0, -1], expected[2, 0, 5] = 7.0, 0.5
        for module in (kernels, reference):
            changed = module.adopt(held := apart(masters), apart(halves))
            assert changed.any(1).tolist() == [False, True, True]
            assert torch.equal(held.read(), expected)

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
        kernels.transpose(apart(source), Matrices.of(target))
        assert torch.equal(target, source.mT)

    @pytest.mark.parametrize("shape", SHAPES)
    def test_scores(self, kernels, like, shape):
        count, rows, _ = shape
        product, scale = self.random(like, count, rows, rows), self.scales(like, count, rows)
        norms, sizes = (self.scales(like, count, rows) for _ in "12")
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

    @pytest.mark.parametrize("bad", [-7e9, math.nan, -math.nan, math.inf, -math.inf])
    def test_peaks(self, kernels, like, bad):
        tensors = [self.random(like, size) for size in (1, 40_000, 3, 2**14)]
        tensors[1][-1] = bad
        expected = [float(tensor.abs().max()) for tensor in tensors]
        for module in (kernels, reference):
            assert module.peaks(tensors).tolist() == pytest.approx(expected, 0, 0, nan_ok=True)

    @pairs(transposed=[False, True], count=[4, 12], shape=SHAPES)
    def test_probes(self, kernels, like, shape, count, transposed):
        point, vectors = (self.random(like, *shape) / shape[2] ** 0.25 for _ in "12")
        probes = self.random(like, count, shape[1] + 3)[:, 3:]
        # The longer case also has a half type, and two more shards that are each a copy of it.
        vectors, copies = (halved(like, vectors), 3) if count > 4 else (vectors, 1)
        axis = "over_columns" if transposed else "over_rows"
        sums = {axis: lambda own: copies * own} if copies > 1 else {}
        generator = vectors.double() @ point.double().mT - point.double() @ vectors.double().mT
        expected = (generator @ probes.double().T).square().mean(-1).sqrt().to(like)
        for module in (kernels, reference):
            stacks = apart(point, transposed), apart(vectors, transposed)
            assert_close(module.probe_generators(*stacks, probes, **sums) / copies, expected)
            assert module is reference or stacks[0].transposed == transposed

    def mixes(self, like, count, kind):
        usual, shares = Mix(0.75, 0.5), torch.rand(count).to(like)
        return {
            "none": (Mix(0.0, -0.5), Mix(1.0, 0.0)),
            "usual": (usual, usual),
            "two": (usual, Mix(1.25, -0.25)),
            "each": (Mix(0.25, 1.0, usual, shares), Mix(0.5, 0.0, Mix(1.0, 0.125), shares)),
        }[kind]

    @pytest.mark.parametrize("kind", ["usual", "two", "each"])
    @pytest.mark.parametrize("shape", [*SHAPES[1:], (2, 1, 40_001)])
    def test_mix(self, kernels, like, shape, kind):
        momentum, gradient, point = (self.random(like, *shape) for _ in "123")
        mixes, along = self.mixes(like, shape[0], kind), self.random(like, *shape[:2])
        normal = () if kind == "two" else (apart(point), along)
        new = gradient - along[..., None] * point if normal else gradient
        expected = [mix[0] * momentum + mix[1] * new for mix in mixes]
        if kind == "each":
            others = [mix.other[0] * momentum + mix.other[1] * new for mix in mixes]
            shares = mixes[0].shares[:, None, None]
            expected = [
                other.lerp(own, shares) for own, other in zip(expected, others, strict=True)
            ]
        for module in (kernels, reference):
            direction = Direction(apart(gradient), apart(momentum), *mixes)
            assert_close(
                [module.mix(direction, *normal).read(), direction.momentum.read()], expected
            )

    @in_turn(size=[each for each in CELLS for _ in "12"], transposed=[False, True], step=CELL_STEPS)
    def test_cell_step(self, kernels, like, size, step, transposed):
        (shape, cells), (kind, step_size, signed) = size, step
        count, rows, columns = shape
        stacks = [self.random(like, *shape) / columns**0.5 for _ in "123"]
        order, scales = (
            reference.random_orders([1], count, rows, like),
            self.scales(like, count, rows),
        )
        weights = torch.arange(1.0, count + 1, dtype=torch.float64, device=like.device)
        mixes, results, size = self.mixes(like, count, kind), [], -(-rows // cells)
        # The default's own mixes also meet a half type, and a hook that weights every product.
        hook = self.random(like, cells, size, size).mul if kind == "each" else None
        stacks[2] = halved(like, stacks[2]) if kind in ("none", "each") else stacks[2]
        for module in (kernels, reference):
            points, momentum, gradient = operands = [apart(stack, transposed) for stack in stacks]
            carried = {"none": [], "two": [momentum, gradient]}.get(kind, [momentum])
            direction = Direction(gradient, momentum if carried else None, *mixes, carried)
            drawn = order, cells, weights, step_size
            module.turn_cells(CellStep(points, direction, scales, *drawn, "cayley", signed, hook))
            if module is not reference:
                # Nothing was copied.
                assert gradient.parts[0].dtype is stacks[2].dtype
                assert points.transposed == gradient.transposed == transposed
            results.append([matrices.read() for matrices in operands])
        # A sign magnifies the rounding of its small singular values.
        roundings = 100 + signed * step_size * 3e4
        assert_close(*results, atol=roundings * torch.finfo(like.dtype).eps, rtol=0)
        assert not torch.equal(results[0][0], stacks[0])

    @pytest.mark.parametrize(
        ("shape", "cells", "size"),
        [*zip(SHAPES, [1, 4, 5, 1, 2], [1, 1, 1e25, 1e-25, 1], strict=True), (SHAPES[1], 2, 0)],
    )
    def test_signs_of_cells(self, kernels, like, shape, cells, size):
        vectors, (count, rows, _) = self.random(like, *shape) * size, shape
        order, expected = reference.random_orders([1], count, rows, like), torch.empty_like(vectors)
        for index, cell in product(range(count), range(cells)):
            chosen = order[index, cell * rows // cells : (cell + 1) * rows // cells]
            expected[index, chosen] = oracle.sign(vectors[index, chosen].double()).to(like)
        for module in (kernels, reference):
            module.sign_cells(signs := vectors.clone(), order, cells)
            assert_close(signs, expected, atol=1e3 * torch.finfo(like.dtype).eps, rtol=0)

    @pytest.mark.parametrize("shape", [*SHAPES[1:], (2, 2, 16_390)])
    @pytest.mark.parametrize("each_row", [False, True])
    def test_products_and_scales_of_rows(self, kernels, like, shape, each_row):
        left, right = (self.random(like, *shape) for _ in "12")
        factors = self.scales(like, shape[0], shape[1] if each_row else 1)
        for module in (kernels, reference):
            products = module.row_products(apart(left), apart(right))
            assert_close(products, (left.double() * right.double()).sum(2), atol=1e-12, rtol=0)
            module.combine(targets := apart(left), factors)
            assert torch.equal(targets.read(), left * factors[..., None])
            module.combine(targets := apart(left), factors, apart(right), 1 - factors)
            assert_close(targets.read(), right.lerp(left, factors[..., None]))

    @pairs(
        step=[("none", 0.1), ("usual", 1e-3), ("each", 0.5)],
        shape=[(1, 3, 2), (3, 33, 17), (2, 5, 64)],
        way=[
            ("lorentz", "exp"),
            ("poincare", "exp"),
            *(("sphere", r) for r in ("cayley", "exp", "qr")),
        ],
    )
    def test_row_step(self, monkeypatch, kernels, like, way, shape, step):
        (name, retraction), (kind, step_size) = way, step
        monkeypatch.setattr(reference, "CHUNK", 200)
        space, scales = MANIFOLDS[name](), self.scales(like, *shape[:2]) + 0.5
        stacks = [self.random(like, *shape) / (4 * shape[2]) ** 0.5 for _ in "123"]
        stacks[0] = space.project(stacks[0].tanh())
        stacks[1][:, 0] = stacks[2][:, 0] = 0
        # One row's gradient is mostly normal, which takes the kernels' careful sums.
        stacks[2][:, 1] += 9 * stacks[0][:, 1]
        if name == "lorentz":
            stacks[1][..., 0] = 0
            stacks[2][:, 1, 0] -= 18 * stacks[0][:, 1, 0]
        mixes, results = self.mixes(like, shape[0], kind), []
        radii = {"none": None, "usual": scales[:, :1], "each": scales}[kind]
        stacks[0] *= 1 if radii is None else radii[..., None]
        for module in (kernels, reference):
            points, momentum, gradient = (apart(stack) for stack in stacks)
            points = points.at(radii)
            direction = Direction(gradient, None if kind == "none" else momentum, *mixes)
            sizes = module.frame_sizes(space, points, gradient)
            settled = direction._replace(momentum=direction.momentum and apart(stacks[1]))
            mixed = [
                module.mix_in_frame(space, points, settled),
                (settled.momentum or points).read().clone(),
            ]
            module.move_rows(RowStep(space, points, direction, scales, step_size, retraction))
            results.append([points.read(), momentum.read(), sizes, *mixed])
            assert torch.equal(points.read()[:, 0], stacks[0][:, 0])
        assert_close(*results, atol=200 * torch.finfo(like.dtype).eps, rtol=0)

    @pytest.mark.parametrize(
        ("budget", "floor"), [(11, 0.002), (700, 0.0), (700, 0.002), (4999, 0.0)]
    )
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

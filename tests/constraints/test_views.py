"""The options `split` and `dim`: a run equals that of the matrices stored plainly."""

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import geobis
from tests.covering import pairs
from tests.support import after, orthogonality_error

RULES = [(geobis.SGD, {"momentum": 0.9}), (geobis.Adam, {}), (geobis.Muon, {})]


@pairs(
    rules=RULES,
    across=[False, True],
    cut=[(3, [8] * 3), ([2, 2], [12] * 2), ([4, 1, 1], [16, 4, 4]), ([8, 16], [8, 16])],
    view=[
        {},
        {"gain": True},
        {"manifold": "isospectral", "side": "both"},
        {"manifold": "sphere", "shape": (1, -1), "radius": "start"},
    ],
)
def test_split_steps_each_part_as_a_weight_of_its_own(view, cut, across, rules):
    (optimizer, rule), (split, rows) = rules, cut
    start, gradients = torch.randn(24, 8).double(), torch.randn(35, 24, 8).double()
    parts = {"split": split, "dim": 0 if across else None}
    if across:
        start, gradients = start.T.contiguous(), gradients.mT
    held = {key: value for key, value in view.items() if key != "side"}
    geobis.project_(start, **held, **parts)
    ours = after(start, gradients, optimizer, lr=0.01, **rule, **view, **parts)
    axis = -1 if across else -2
    alone = [
        after(first.contiguous(), own, optimizer, lr=0.01, **rule, **view)
        for first, own in zip(start.split(rows, axis), gradients.split(rows, axis), strict=True)
    ]
    assert_close(ours, torch.cat(alone, axis))
    assert geobis.constraint_error(ours, **held, **parts) < 1e-12


@pytest.mark.parametrize("options", [{"cell_size": 3}, {"budget": 0.5, "share_budget": True}])
def test_like_parts_draw_apart_and_stay_orthogonal(options):
    start = torch.eye(6).repeat(4, 1).double()
    start[12:] /= 2**0.5
    gradient = torch.randn(6, 6).double().repeat(4, 1)
    parts = after(start, [gradient], lr=0.1, split=[1, 1, 2], **options).split([6, 6, 12])
    assert not torch.allclose(parts[0], parts[1])
    assert max(map(orthogonality_error, parts)) < 1e-12


def test_the_error_sees_every_part():
    weight = geobis.project_(torch.randn(12, 4), split=[2, 1])
    weight[8:] *= 2
    assert geobis.constraint_error(weight, split=[2, 1]) == pytest.approx(3, abs=1e-5)


def test_fused_attention_weights_are_split_along_their_outputs():
    from transformers.pytorch_utils import Conv1D

    model = nn.ModuleList([nn.MultiheadAttention(8, 2), Conv1D(24, 8)])
    patterns = {"0.in_proj_weight": {"split": 3}, "1.weight": {"split": 3}}
    optimizer = geobis.Muon(geobis.param_groups(model, orthogonal=patterns))
    for parameter in model.parameters():
        parameter.grad = torch.randn_like(parameter)
    optimizer.step()
    for part in (*model[0].in_proj_weight.chunk(3), *model[1].weight.chunk(3, 1)):
        assert orthogonality_error(part) < 1e-6


@pytest.mark.parametrize(
    ("sizes", "shape"), [((3, 5, 7), (3, 1, -1)), ((15, 7), (3, -1)), ((15, 7), (3, 1, -1))]
)
def test_muon_finds_the_matrices_in_a_stack_of_fixed_norms(sizes, shape):
    start, gradients = torch.randn(3, 5, 7).double(), torch.randn(4, 3, 5, 7).double()
    options = {"optimizer": geobis.Muon, "manifold": "sphere", "radius": "start"}
    ours = after(start.view(sizes), gradients.view(4, *sizes), shape=shape, **options)
    alone = [after(start[i], gradients[:, i], shape=(1, -1), **options) for i in range(3)]
    assert_close(ours.view(3, 5, 7), torch.stack(alone))


@pytest.mark.parametrize("sparse", [False, True])
@pytest.mark.parametrize(("optimizer", "rule"), RULES[:2])
@pytest.mark.parametrize("manifold", ["sphere", "lorentz", "poincare"])
@pytest.mark.parametrize("sizes", [(5, 9), (5, 5)])
def test_dim_zero_makes_the_columns_the_points(sizes, manifold, optimizer, rule, sparse):
    start = geobis.project_(torch.randn(sizes).double() / 9, manifold, dim=0)
    gradients, options = torch.randn(6, *sizes).double(), {"lr": 0.01, "manifold": manifold, **rule}
    given = [gradient.to_sparse(1) if sparse else gradient for gradient in gradients]
    ours = after(start, given, optimizer, dim=0, **options)
    assert_close(ours.T, after(start.T.contiguous(), gradients.mT, optimizer, dim=-1, **options))
    assert geobis.constraint_error(ours.T, manifold) < 1e-12


@pytest.mark.parametrize(
    ("sizes", "options", "message"),
    [
        *(((6, 4), {"split": each}, "split=.*not valid") for each in (0, [], [2, 0], 1.5, True)),
        ((6, 4), {"split": "qkv"}, "split='qkv' is not valid"),
        ((6, 4), {"split": 4}, "does not divide 6 rows"),
        ((6, 4), {"split": [2, 1], "dim": 0}, "does not divide 4 columns"),
        ((6, 4), {"split": 4, "manifold": "sphere", "shape": (1, -1)}, "does not divide 6 rows"),
        ((6, 4), {"split": [2, 1], "shape": (2, 3, 4)}, "cuts a batch only"),
        ((6, 4), {"split": [2, 1], "shape": (3, 8)}, r"shape=\(6, -1\)"),
        ((6, 4), {"dim": 0}, "dim=0 is for a table"),
        ((6, 4), {"dim": 2, "manifold": "sphere"}, r"dim=2 is no axis.*\[0, 1\]"),
        ((2, 6, 4), {"dim": 0, "manifold": "sphere", "shape": (2, 6, 4)}, r"no axis.*\[1, 2\]"),
        ((6, 4), {"dim": 0, "manifold": "sphere", "shape": (1, -1)}, "vectors of one entry"),
    ],
    ids=str,
)
def test_a_view_that_does_not_fit_is_refused(sizes, options, message):
    weight = nn.Parameter(torch.ones(sizes))
    for call in (
        lambda: geobis.Adam([weight], **options),
        lambda: geobis.project_(weight, **options),
    ):
        with pytest.raises(ValueError, match=message):
            call()
    assert (weight == 1).all()

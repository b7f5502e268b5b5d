"""Embedding tables with sparse gradients."""

import pytest
import torch
from torch import nn
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode

import geobis

ROWWISE = ["sphere", "lorentz", "poincare"]


def table(manifold, sparse):
    torch.manual_seed(0)
    return nn.Embedding.from_pretrained(
        geobis.project_(torch.randn(30, 4) / 4, manifold), False, sparse=sparse
    )


def step(embedding, optimizer, rows):
    optimizer.zero_grad()
    (embedding(torch.tensor(rows, dtype=torch.long)) * torch.arange(4)).sum().backward()
    optimizer.step()


@pytest.mark.parametrize("optimizer", [geobis.SGD, geobis.Adam])
@pytest.mark.parametrize("manifold", [*ROWWISE, "orthogonal", "euclidean"])
def test_a_sparse_gradient_steps_as_the_dense_one(manifold, optimizer):
    tables = [table(manifold, sparse) for sparse in (True, False)]
    for embedding in tables:
        stepper = optimizer(
            embedding.parameters(),
            0.05,
            0.5 if optimizer is geobis.SGD else (0.5, 0.9),
            manifold=manifold,
        )
        for _ in range(3):
            step(embedding, stepper, [7, 2, 7, 11])
    assert_close(tables[0].weight, tables[1].weight)
    assert not torch.equal(tables[0].weight, table(manifold, True).weight)


@pytest.mark.parametrize(
    "options", [{}, {"design": "pivotal", "budget": 9}, {"budget": 1.0, "block_size": 2}], ids=str
)
@pytest.mark.parametrize("manifold", ROWWISE)
def test_untouched_rows_keep_their_bits_whatever_their_momentum(manifold, options):
    embedding = table(manifold, sparse=True)
    optimizer = geobis.Adam(embedding.parameters(), lr=0.05, manifold=manifold, **options)
    step(embedding, optimizer, [0, 1, 2])
    before = embedding.weight.detach().clone()
    step(embedding, optimizer, [])
    step(embedding, optimizer, [2, 5, 6])
    assert (embedding.weight != before).any(1).nonzero().flatten().tolist() == [2, 5, 6]
    assert geobis.constraint_error(embedding.weight, manifold) < 1e-6


@pytest.mark.usefixtures("each_backend")
@pytest.mark.parametrize("manifold", ["lorentz", "poincare"])
def test_in_float64_a_row_travels_past_where_float32_ends(manifold):
    weight = nn.Parameter(geobis.project_(torch.zeros(1, 3).double(), manifold))
    optimizer = geobis.Adam([weight], 3**-0.5, (0, 0), 1e-100, manifold=manifold)
    for _ in range(22):
        weight.grad = torch.tensor([[0, -1.0, 0]]).double()
        optimizer.step()
    distance = weight[0, 1].asinh() if manifold == "lorentz" else 2 * weight[0, 1].atanh()
    assert distance.item() == pytest.approx(22, abs=1e-4)


class LargestResult(TorchDispatchMode):
    """The most entries that an operation has written, other than by scattering some rows."""

    entries = 0

    def __torch_dispatch__(self, operation, types, arguments=(), keywords=None):
        result = operation(*arguments, **(keywords or {}))
        scatters = operation.__name__.startswith(("index_copy_", "index_put_", "index_fill_"))
        adds_rows = any(getattr(each, "is_sparse", False) for each in arguments)
        if not (operation.is_view or scatters or adds_rows):
            written = arguments[0] if operation.__name__.startswith("_foreach") else [result]
            sizes = [
                each.numel()
                for each in written
                if torch.is_tensor(each) and each.is_cpu and not each.is_sparse
            ]
            self.entries = max([self.entries, *sizes])
        return result


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(
    ("manifold", "optimizer"), [("sphere", geobis.Adam), ("euclidean", geobis.SGD)]
)
def test_a_step_and_a_reset_touch_only_their_rows(manifold, optimizer, dtype):
    start = geobis.project_(torch.randn(1000, 4), manifold).to(dtype)
    tables = [nn.Embedding.from_pretrained(start.clone(), False, sparse=s) for s in (True, False)]
    for embedding in tables:
        stepper = optimizer(embedding.parameters(), lr=0.01, manifold=manifold)
        step(embedding, stepper, [3, 5])
        with LargestResult() as largest:
            stepper.reset(embedding.weight, [5])
            step(embedding, stepper, [3, 5])
        # A number for each row is cheap.
        assert (largest.entries <= 1000) == embedding.sparse
    assert_close(*(embedding.weight for embedding in tables))
    assert not tables[0].weight.equal(start)

"""Whatever a tensor is, the step gives the right result or refuses it, and never crashes.

A crash would end the test run, so the fuzz starts this same file in a process of its own.
"""

import copy
import random
import subprocess
import sys
import warnings
from collections import Counter
from pathlib import Path
from unittest.mock import patch

import pytest
import torch
from torch import nn
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.testing import assert_close
from torch.testing._internal.two_tensor import TwoTensor

import geobis
from geobis.kernels import reference
from tests.support import after, assert_identical, build, loss_at, orthonormal, train


def without_memory(values):
    copied = values.clone()
    copied.untyped_storage().resize_(copied.itemsize)
    return copied


def in_inference_mode(values):
    with torch.inference_mode():
        return values.clone()


def unaligned(values):
    return torch.cat([values.flatten()[:1], values.flatten()])[1:].view_as(values)


# Each holds the same values in another way.
STORAGES = {
    "plain": torch.clone,
    "transposed": lambda values: values.T.contiguous().T,
    "with gaps": lambda values: values.repeat_interleave(2, 1)[:, ::2],
    "unaligned": unaligned,
    "negative bit": lambda values: torch._neg_view(-values),
    "conjugate bit": lambda values: values.conj().resolve_conj().conj(),
}
GRADIENTS = {
    **STORAGES,
    "sparse": lambda values: values.to_sparse(),
    "sparse rows": lambda values: values.to_sparse(1),
    "wrapper": lambda values: TwoTensor(values, values.clone()),
    "in the graph": lambda values: values.clone().requires_grad_() * 1,
    "inference": in_inference_mode,
    "wider": lambda values: values.to(torch.promote_types(values.dtype, torch.float64)),
}
# These hold other values, or none.
ODD_GRADIENTS = {
    "zero tensor": lambda values: torch._efficientzerotensor(values.shape, dtype=values.dtype),
    "expanded": lambda values: values[:1].expand_as(values),
    "masked": lambda values: (
        torch.masked.masked_tensor(values, values != 7)
        if values.dtype in (torch.float32, torch.float64)
        else values
    ),
    "freed": without_memory,
}
CHANGES = {
    "grown": lambda weight: torch.cat([weight, weight[:2]]),
    "shrunk": lambda weight: weight[:-1],
    "reshaped": lambda weight: weight.reshape(weight.shape[::-1]).clone(),
    "flattened": lambda weight: weight.flatten(),
    "expanded": lambda weight: weight[:1].expand_as(weight),
}
SETUPS = [
    {"manifold": "euclidean"},
    {"manifold": "sphere"},
    {},
    {"cell_size": 3},
    {"design": "uniform"},
    {"manifold": "isospectral", "side": "both", "cell_size": 3},
    {"manifold": "sphere", "radius": "start", "shape": (1, -1)},
    {"manifold": "sphere", "dim": 0, "gain": True},
    {"gain": True, "cell_size": 3},
]


def plain_values(gradient, kind, values):
    return {"zero tensor": 0 * values, "expanded": gradient}.get(kind, values).clone().contiguous()


def one_case(seed):
    """Three steps of an odd parameter beside an ordinary one. The twins step plain copies."""
    choose = random.Random(seed)
    torch.manual_seed(seed)
    options, shape = choose.choice(SETUPS), choose.choice([(6, 6), (19, 4), (5, 18)])
    manifold, types = options.get("manifold", "orthogonal"), [torch.float32, torch.float64]
    types += [torch.bfloat16] + [torch.complex128] * (
        manifold != "sphere" and "design" not in options
    )
    dtype, kind = (
        choose.choice(types),
        choose.choice([geobis.SGD, geobis.Adam] + [geobis.Muon] * ("design" not in options)),
    )
    options = {**options, **({"momentum": choose.choice([0, 0.9])} if kind is geobis.SGD else {})}
    starts = [geobis.project_(torch.randn(shape, dtype=dtype), manifold) for _ in "12"]
    stored = choose.choice(list(STORAGES.values()))
    weights = [nn.Parameter(starts[0].clone()), nn.Parameter(stored(starts[1]))]
    twins = [nn.Parameter(start.clone()) for start in starts]
    optimizer, expected = (
        kind(list(zip("ab", w, strict=True)), 0.01, **options) for w in (weights, twins)
    )
    weights[1].grad_dtype = None
    for _ in range(3):
        if choose.random() < 0.15:
            change = choose.choice(list(CHANGES.values()))
            if weights[1].ndim == 2:
                weights[1].data, twins[1].data = (
                    change(weights[1].data),
                    change(twins[1].data).clone(),
                )
        for weight, twin, odd in zip(weights, twins, (False, True), strict=True):
            if weight.grad is not None and (weight.ndim != 2 or choose.random() < 0.1):
                continue
            values = torch.randn_like(twin)
            name = (
                choose.choice([*GRADIENTS, *ODD_GRADIENTS]) if odd and values.ndim == 2 else "plain"
            )
            weight.grad = {**GRADIENTS, **ODD_GRADIENTS}[name](values)
            twin.grad = plain_values(weight.grad, name, values)
        before = copy.deepcopy(
            [[w.detach().clone() for w in weights], optimizer.state_dict()["state"]]
        )
        try:
            optimizer.step()
        except ValueError as error:
            message = str(error)
        else:
            with patch.object(geobis.kernels, "_select", lambda *_: reference):
                expected.step()
            tolerance = 4 * torch.finfo(dtype).eps if dtype is torch.bfloat16 else 1e-5
            assert_close(weights, twins, atol=tolerance, rtol=0)
            continue
        assert message.startswith(("b:", "b is")), message
        assert_identical([[w.detach() for w in weights], optimizer.state_dict()["state"]], before)
        return "refused"
    return "equal"


def test_a_fuzz_gives_the_twins_result_or_a_refusal():
    command = [sys.executable, "-X", "faulthandler", "-m", "tests.optim.test_tensors"]
    result = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr[-2500:]
    equal, refused = map(int, result.stdout.split())
    assert equal > refused > 30


@pytest.mark.parametrize("manifold", ["orthogonal", "sphere", "euclidean"])
def test_the_gradient_of_a_sign_is_zero(manifold):
    weight = nn.Parameter(torch.eye(200))
    optimizer = geobis.Adam([weight], manifold=manifold)
    torch.sgn(weight).sum().backward()
    optimizer.step()
    assert torch.equal(weight, torch.eye(200))


@pytest.mark.parametrize("manifold", ["orthogonal", "euclidean"])
@pytest.mark.parametrize("storage", GRADIENTS)
def test_a_gradient_is_followed_however_it_is_stored(storage, manifold):
    start, gradient = orthonormal(8, 8), torch.randn(8, 8).double()
    weight = nn.Parameter(start.clone())
    weight.grad = GRADIENTS[storage](gradient)
    geobis.SGD([weight], 0.1, manifold=manifold).step()
    assert_close(weight.detach(), after(start, [gradient], lr=0.1, manifold=manifold))


@pytest.mark.parametrize("manifold", ["sphere", "euclidean"])
def test_a_grown_embedding_is_refused_until_its_state_is_dropped(manifold):
    table = nn.Embedding(100, 64)
    optimizer = geobis.Adam(geobis.param_groups(table, **{manifold: "weight"}))

    def step():
        optimizer.zero_grad()
        table(torch.arange(len(table.weight))).sum().backward()
        optimizer.step()

    step()
    table.weight.data = torch.cat([table.weight.data, torch.eye(2, 64)])
    with pytest.raises(
        ValueError, match=r"^weight: .*\(102, 64\).*its \w+ has shape.*100.*optimizer.reset"
    ):
        step()
    optimizer.reset(table.weight)
    step()
    assert (table.weight[100:] != torch.eye(2, 64)).any(1).all()
    optimizer.load_state_dict(optimizer.state_dict())


def test_a_reshaped_weight_with_no_state_is_checked_anew():
    weight = nn.Parameter(orthonormal(8, 2))
    optimizer = geobis.SGD([("weight", weight)])
    weight.data = weight.data.view(4, 4)
    weight.grad = torch.ones_like(weight)
    with pytest.raises(ValueError, match="weight is not on"):
        optimizer.step()


def test_state_of_another_type_is_brought_back():
    runs = build(), build()
    for model, optimizer in runs:
        train(model, optimizer, range(2))
    for state in runs[0][1].state.values():
        key = "exp_avg_sq" if "exp_avg_sq" in state else "gradient_rms"
        state[key] = state[key].double()
    assert_identical(*(train(*run, [2]) for run in runs))


def test_fake_tensors_are_refused():
    model, optimizer = build()
    loss_at(model, 0).backward()
    with FakeTensorMode(allow_non_fake_inputs=True):
        fake = nn.Parameter(torch.eye(3))
        with pytest.raises(RuntimeError, match="outside FakeTensorMode"):
            optimizer.step()
        with pytest.raises(ValueError, match="fake: a FakeTensor has no entries"):
            geobis.Adam([("fake", fake)])
    assert not optimizer.state


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    outcomes = Counter()
    for case in range(int(sys.argv[1]) if sys.argv[1:] else 250):
        print(f"seed {case}", file=sys.stderr, flush=True)
        outcomes[one_case(case)] += 1
    print(outcomes["equal"], outcomes["refused"])

import pytest
import torch
from torch import nn
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode

import geobis
from tests.support import DESIGNS, PARTITIONS, SAMPLED, after, orthogonality_error, orthonormal


@pytest.mark.parametrize("design", DESIGNS)
@pytest.mark.parametrize(
    ("layer", "inputs", "pattern", "shape"),
    [
        (lambda: nn.Conv2d(3, 8, 3), (2, 3, 5, 5), "weight", (8, 27)),
        (
            lambda: nn.Conv2d(3, 8, 3).to(memory_format=torch.channels_last),
            (2, 3, 5, 5),
            "weight",
            (8, 27),
        ),
        (lambda: nn.Conv1d(2, 9, 2), (2, 2, 5), "weight", (9, 4)),
        (lambda: nn.GRU(4, 6), (3, 2, 4), "weight_hh_l0", (3, 6, 6)),
        (lambda: nn.LSTM(4, 6), (3, 2, 4), "weight_ih_l0", (4, 6, 4)),
        (lambda: nn.LSTMCell(4, 6), (2, 4), "weight_ih", (4, 6, 4)),
        (lambda: nn.Linear(1, 7), (2, 1), "weight", (7, 1)),
        (lambda: nn.Linear(7, 1), (2, 7), "weight", (1, 7)),
    ],
)
def test_layers_train_with_their_own_matrices_orthonormal(design, layer, inputs, pattern, shape):
    model, inputs = layer(), torch.randn(inputs)
    optimizer = geobis.Adam(
        geobis.param_groups(model, orthogonal=[pattern]), lr=0.01, design=design
    )
    weight = model.get_parameter(pattern)
    start, storage = weight.detach().clone(), (weight.data_ptr(), weight.stride())
    for _ in range(3):
        optimizer.zero_grad()
        model(inputs)[0].sum().backward()
        optimizer.step()
    assert orthogonality_error(weight.reshape(shape)) < 2e-6
    assert (weight.data_ptr(), weight.stride()) == storage
    assert not torch.equal(weight, start)


@pytest.mark.parametrize("design", DESIGNS)
@pytest.mark.parametrize("shape", [(20, 20), (21, 18), (18, 21)])
def test_how_a_weight_is_stored_changes_only_the_order_of_sums(design, shape):
    start, gradients = orthonormal(*shape).float(), torch.randn(3, *shape)
    expected = after(start, gradients, geobis.Adam, design=design)
    for stored in (start.T.contiguous().T, start.repeat_interleave(2, 1)[:, ::2]):
        weight = nn.Parameter(stored)
        optimizer = geobis.Adam([weight], design=design)
        for gradient in gradients:
            weight.grad = gradient.T.contiguous().T
            optimizer.step()
        assert_close(stored, expected, atol=3e-7 * (shape[0] < shape[1]), rtol=0)


@pytest.mark.parametrize("design", DESIGNS)
def test_a_1_by_1_matrix_stays_put(design):
    assert after(-torch.ones(1, 1), torch.randn(3, 1, 1), geobis.Adam, design=design).item() == -1


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("design", [*DESIGNS, "euclidean"])
def test_half_weights_follow_a_float32_master_through_steps_too_small_for_them(design, dtype):
    options = {"manifold": design} if design == "euclidean" else {"design": design}
    start, gradients = torch.eye(8, 6), torch.randn(8, 6).to(dtype).expand(20, -1, -1)
    expected = after(start, gradients.float(), geobis.Adam, lr=2e-4, **options)
    weight = nn.Parameter(start.to(dtype))
    optimizer = geobis.Adam([weight], lr=2e-4, **options)
    for gradient in gradients:
        weight.grad = gradient
        optimizer.step()
    assert torch.equal(optimizer.state[weight]["master"], expected)
    assert torch.equal(weight, expected.to(dtype))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_the_master_of_a_rounded_start_is_orthogonal(dtype):
    weight = nn.Parameter(orthonormal(30, 30).to(dtype))
    optimizer = geobis.SGD([weight])
    weight.grad = torch.randn_like(weight)
    optimizer.step()
    assert orthogonality_error(optimizer.state[weight]["master"]) < 1e-6


@pytest.mark.parametrize("design", ["dense", "partition"])
@pytest.mark.parametrize("shape", [(7, 7), (3, 7)])
def test_unitary_matrices_learn(design, shape):
    weight = nn.Parameter(orthonormal(*shape, dtype=torch.complex64))
    target = geobis.project_(weight.detach() + 0.2 * torch.randn_like(weight))
    optimizer = geobis.Adam([weight], lr=0.02, design=design, statistics=True)
    for _ in range(300):
        optimizer.zero_grad()
        (weight - target).abs().square().sum().backward()
        optimizer.step()
    assert_close(weight.detach(), target, atol=1e-3, rtol=0)
    assert orthogonality_error(weight) < 2e-6


class LargestTensor(TorchDispatchMode):
    entries = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        if isinstance(result, torch.Tensor):
            self.entries = max(self.entries, result.numel())
        return result


@pytest.mark.parametrize("optimizer", [geobis.SGD, geobis.Adam])
@pytest.mark.parametrize("shape", [(4096, 8), (8, 4096)])
@pytest.mark.parametrize(
    "options",
    [
        *({"design": design} for design in ["auto", *SAMPLED, *PARTITIONS[::2]]),
        *({"retraction": retraction} for retraction in ("exp", "qr", "polar")),
        {"design": "uniform", "blocks": "givens", "budget": 5000},
        {"design": "pivotal", "block_size": 4},
    ],
    ids=str,
)
def test_a_thin_matrix_makes_no_square_array(options, shape, optimizer):
    if options.get("design") == "dpp":
        options = {**options, "budget": 8}
    start = orthonormal(*shape).float()
    with LargestTensor() as largest:
        after(start, [torch.randn(shape)], optimizer, **options)
    assert start.numel() <= largest.entries <= 32 * start.numel()

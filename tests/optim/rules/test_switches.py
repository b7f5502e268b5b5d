"""`nesterov` and `maximize`."""

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import geobis
from tests.support import after, build


@pytest.mark.usefixtures("each_backend")
@pytest.mark.parametrize(
    ("optimizer", "rule"),
    [
        (geobis.SGD, {}),
        (geobis.SGD, {"momentum": 0.9, "nesterov": True}),
        (geobis.Adam, {"betas": (0.5, 0.99)}),
    ],
)
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"cell_size": 3},
        {"design": "uniform"},
        {"manifold": "isospectral", "side": "both"},
        {"manifold": "grassmann"},
        {"manifold": "poincare"},
    ],
    ids=str,
)
def test_to_maximize_is_to_minimize_the_negative(options, optimizer, rule):
    start = geobis.project_(torch.randn(8, 5).double() / 5, options.get("manifold", "orthogonal"))
    gradients, common = torch.randn(20, 8, 5).double(), {"lr": 0.01, **rule, **options}
    climbed = after(start, gradients, optimizer, maximize=True, **common)
    assert_close(climbed, after(start, -gradients, optimizer, **common), atol=1e-14, rtol=0)


def test_in_a_plane_nesterovs_angle_is_torchs():
    plane, angle = nn.Parameter(torch.eye(2).double()), nn.Parameter(torch.zeros(()).double())
    rule, turn = {"lr": 0.1, "momentum": 0.8, "nesterov": True}, torch.tensor([[0, 1], [-1, 0]])
    optimizers = geobis.SGD([plane], retraction="exp", **rule), torch.optim.SGD([angle], **rule)
    for slope in torch.randn(10).double():
        plane.grad, angle.grad = slope * turn.double() @ plane.detach(), slope
        for optimizer in optimizers:
            optimizer.step()
    assert_close(plane, (turn * angle).matrix_exp())


def test_each_group_has_its_own_switch():
    weights = [nn.Parameter(torch.eye(2)) for _ in "12"]
    groups = [{"params": weights[:1]}, {"params": weights[1:], "maximize": False}]
    optimizer = geobis.SGD(groups, 0.1, maximize=True)
    for weight in weights:
        weight[0, 1].backward()
    optimizer.step()
    assert weights[0][0, 1] > 0 > weights[1][0, 1]


def test_nesterov_without_momentum_is_refused():
    with pytest.raises(ValueError, match=r"nesterov=True.*momentum=0.9"):
        geobis.SGD([nn.Parameter(torch.eye(2))], nesterov=True)


@pytest.mark.parametrize("optimizer", [geobis.SGD, geobis.Adam])
def test_a_switch_that_is_off_adds_no_key_that_a_distributed_checkpoint_would_lack(optimizer):
    for group in build(optimizer, maximize=False)[1].state_dict()["param_groups"]:
        assert not {"maximize", "nesterov"} & group.keys()

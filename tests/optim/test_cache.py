"""A step's checks and buckets are cached, and whatever the user changes is noticed at once.

The oracle is a second optimizer, which is made to build its cache anew at every step.
"""

import copy
import gc
import weakref

import pytest
import torch
from torch import nn

import geobis
from geobis.optim import optimizer as interface
from tests.covering import in_turn
from tests.support import DESIGNS, assert_identical, orthonormal

SETUPS = [
    (geobis.Adam, {"cell_size": 4}),
    (geobis.SGD, {"momentum": 0.9, "manifold": "sphere", "radius": "start"}),
    (geobis.Muon, {"manifold": "fixed-norm", "cell_size": 3}),
]


def build(kind, options, shape=(6, 10)):
    torch.manual_seed(0)
    weights = [nn.Parameter(orthonormal(*shape).float()) for _ in range(4)]
    groups = [{"params": weights[:3], **options}, {"params": weights[3:], "manifold": "euclidean"}]
    return weights, kind(groups, 0.01)


def give_gradients(weights, step):
    torch.manual_seed(step)
    for weight in weights:
        weight.grad = torch.randn(weight.shape).to(weight.dtype)


@pytest.fixture
def caches(monkeypatch):
    made, make = [], interface.StepCache
    monkeypatch.setattr(interface, "StepCache", lambda *all: made.append(1) or make(*all))
    return made


def transposed(tensor):
    return tensor.detach().T.contiguous().T


def transposed_in_place(tensor):
    """The same values at the same address, laid out by columns."""
    values = tensor.clone()
    return tensor.view(tensor.shape[::-1]).T.copy_(values)


def assign(holders, attribute, change):
    for holder in holders:
        setattr(holder, attribute, change(getattr(holder, attribute)))


def change_state(optimizer, change):
    for state in optimizer.state.values():
        state.update({k: change(v) for k, v in state.items() if torch.is_tensor(v) and v.ndim})


def cast(weights, dtype):
    for weight in weights:
        weight.data = weight.data.to(dtype)
        weight.grad_dtype = None
        weight.grad = weight.grad.to(dtype)


def add_a_weight(weights, optimizer):
    weights.append(nn.Parameter(torch.eye(6, 10)))
    weights[-1].grad = weights[0].grad.clone()
    optimizer.add_param_group({"params": weights[-1:]})


def replace_a_weight(weights, optimizer):
    del optimizer.state[weights[1]]
    gradient, weights[1] = weights[1].grad, nn.Parameter(-weights[1].detach())
    weights[1].grad, optimizer.param_groups[0]["params"][1] = gradient, weights[1]


def set_option(**options):
    return lambda _, optimizer: optimizer.param_groups[0].update(options)


CHANGES = {
    "weights moved": lambda weights, _: assign(weights, "data", torch.clone),
    "weights transposed": lambda weights, _: assign(weights[1::2], "data", transposed),
    "weights laid out anew": lambda weights, _: assign(weights[1::2], "data", transposed_in_place),
    "weights negated by a bit": lambda weights, _: assign(weights, "data", torch._neg_view),
    "weights tied": lambda weights, _: setattr(weights[1], "data", weights[0].data),
    "weights written": lambda weights, _: weights[0].detach().neg_(),
    "cast up": lambda weights, _: cast(weights, torch.float64),
    "cast down": lambda weights, _: cast(weights, torch.bfloat16),
    "a weight added": add_a_weight,
    "a weight replaced": replace_a_weight,
    "weights reordered": lambda _, optimizer: optimizer.param_groups[0]["params"].reverse(),
    "groups reordered": lambda _, optimizer: optimizer.param_groups.reverse(),
    "a gradient missing": lambda weights, _: setattr(weights[1], "grad", None),
    "gradients transposed": lambda weights, _: assign(weights[1::2], "grad", transposed),
    "gradients negated by a bit": lambda weights, _: assign(weights, "grad", torch._neg_view),
    "gradients sparse": lambda weights, _: assign(weights[1::2], "grad", lambda g: g.to_sparse(1)),
    "gradients expanded": lambda weights, _: assign(weights, "grad", lambda g: g[0].expand_as(g)),
    "gradients with no memory": lambda weights, _: assign(
        weights, "grad", lambda g: torch._efficientzerotensor(g.shape)
    ),
    "state moved": lambda _, optimizer: change_state(optimizer, lambda held: 2 * held),
    "state cast": lambda _, optimizer: change_state(optimizer, lambda held: 2 * held.double()),
    "state transposed": lambda _, optimizer: change_state(
        optimizer, lambda held: transposed(held) if held.ndim == 2 else held
    ),
    "state cleared": lambda _, optimizer: optimizer.state.clear(),
    "state reset": lambda weights, optimizer: optimizer.reset(weights[1], [2]),
    "a step count": lambda weights, optimizer: optimizer.state[weights[1]].update(step=15),
    "lr": set_option(lr=0.1),
    "lr to zero": set_option(lr=0.0),
    "momentum": set_option(momentum=0.5, betas=(0.5, 0.6)),
    "maximize": set_option(maximize=True),
    "seed": set_option(seed=5),
    "design": set_option(design="dense", cell_size=None),
    "retraction": set_option(retraction="exp"),
}


@pytest.mark.parametrize(
    ("kind", "options"), SETUPS, ids=lambda each: getattr(each, "__name__", "")
)
@pytest.mark.parametrize("change", CHANGES)
def test_a_change_counts_from_the_next_step(change, kind, options):
    def run(cached):
        weights, optimizer = build(kind, options)
        for step in range(6):
            give_gradients(weights, step)
            if step == 3:
                CHANGES[change](weights, optimizer)
            if not cached:
                optimizer._drop_cache()
            optimizer.step()
        return [weight.detach() for weight in weights], optimizer.state_dict()["state"]

    assert_identical(run(cached=True), run(cached=False))


REFUSED = {
    "not on manifold": lambda weights, _: weights[1].detach().add_(1),
    "its gradient has no memory": lambda w, _: w[1].grad.untyped_storage().resize_(8),
    "it has no memory": lambda w, _: w[1].untyped_storage().resize_(0),
    "its momentum has no memory": lambda w, o: (
        o.state[w[1]]["momentum"].untyped_storage().resize_(4)
    ),
    r"shape \(10, 6\)": lambda weights, _: assign(weights[1:2], "data", lambda w: w.view(10, 6)),
    r"its gradient \(3, 10\)": lambda w, _: setattr(w[1].grad, "data", w[1].grad[:3]),
    "its pace has shape": lambda w, o: o.state[w[1]].update(pace=torch.ones(2)),
    "entries that share memory": lambda w, _: assign(w[3:], "data", lambda x: x[0].expand_as(x)),
    "cell_size=99": set_option(cell_size=99),
    "manifold cannot change": set_option(manifold="isospectral"),
    "betas=2": set_option(betas=(2, 2)),
    "lr=-1": set_option(lr=-1.0),
}


@pytest.mark.parametrize("message", REFUSED)
def test_a_bad_change_is_refused_before_anything_is_written(message):
    weights, optimizer = build(*SETUPS[0])
    for step in range(4):
        give_gradients(weights, step)
        if step < 3:
            optimizer.step()
    before = copy.deepcopy([weights[0].detach(), optimizer.state[weights[0]]])
    REFUSED[message](weights, optimizer)
    for _ in "12":
        with pytest.raises(ValueError, match=message):
            optimizer.step()
    assert_identical([weights[0].detach(), optimizer.state[weights[0]]], before)


@in_turn(
    design=DESIGNS, dtype=[torch.float32, torch.bfloat16], kind=[geobis.Adam] * 2 + [geobis.SGD]
)
def test_new_gradients_and_a_schedule_need_no_new_cache(caches, design, dtype, kind):
    weights, optimizer = build(kind, {"design": design})
    cast_weights = [weight.data.to(dtype) for weight in weights]
    for weight, data in zip(weights, cast_weights, strict=True):
        weight.data = data
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.01, 40)
    for step in range(20):
        give_gradients(weights, step)
        optimizer.step()
        schedule.step()
    assert len(caches) == 1


def test_a_cache_keeps_no_memory_from_being_freed():
    weights, optimizer = build(*SETUPS[0])
    for step in range(3):
        give_gradients(weights, step)
        optimizer.step()
    tensors = [w.grad for w in weights] + [optimizer.state[w]["momentum"] for w in weights[:3]]
    watched = [weakref.ref(each.untyped_storage()) for each in (*tensors, *weights)]
    assert all(each() is not None for each in watched)
    del tensors
    optimizer.zero_grad()
    # As code that offloads a model and its optimizer does.
    assign(weights, "data", torch.clone)
    change_state(optimizer, torch.clone)
    gc.collect()
    assert not any(each() is not None for each in watched)
